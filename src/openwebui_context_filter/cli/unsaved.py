"""Stands in for what every request began with and no chat saves: the tools' specs and the
model's own system prompt."""

from ..plugin.chat.messages import Message, flat
from ..plugin.chat.tokens import CL100K
from .hooks import asking
from .saved import SavedChat
from .site import Site

BUILTIN_TOOL_TOKENS = 5000  # as Open WebUI 0.12 sends them
LEAST_TOKENS = 1000  # less may be only another tokenizer's count of the saved text
MOST_TOKENS = 50_000  # more is the work of an agent behind the model


def unsaved_tokens(chat: SavedChat, site: Site) -> int:
    """What the first reply's usage shows beyond the saved text. A later reply's request
    may have been filtered."""
    if not chat.turns:
        return 0
    first = chat.turns[0]
    if not first.usage:
        return BUILTIN_TOOL_TOKENS * site.has_builtin_tools(first.model)
    opening = {"messages": [*chat.head, first.question]}
    saved = asking(opening, first.asked(len(first.tool_rounds)))["messages"]
    return first.usage.last - CL100K.size(saved + flat(first.tool_rounds))


def tools_of(chat: SavedChat, site: Site) -> list[Message]:
    """Those that the chat used, by name only, and one of the unsaved size."""
    specs = [{"name": name} for name in chat.tool_names]
    if LEAST_TOKENS <= (tokens := unsaved_tokens(chat, site)) <= MOST_TOKENS:
        specs.append({"name": "unsaved", "description": " word" * tokens})
    return [{"type": "function", "function": spec} for spec in specs]
