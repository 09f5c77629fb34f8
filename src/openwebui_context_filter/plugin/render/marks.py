"""Anthropic's cache marks. Claude caches only up to a mark, and takes at most four."""

from ..chat.messages import Message, blank, is_tool_images, parts_of, text_of, text_part
from ..settings.models import Model
from .view import View

MOST_MARKS = 4
MARK = {"cache_control": {"type": "ephemeral"}}


def marks_in(holders: list[Message]) -> list[Message]:
    parts = [part for holder in holders for part in (holder, *parts_of(holder))]
    return [part["cache_control"] for part in parts if part.get("cache_control")]


def free_marks(body: Message, head: int) -> int:
    later = marks_in([body, *body["messages"][head:]])
    # A one-hour mark may not follow a five-minute one.
    if any(mark.get("ttl") == "1h" for mark in later):
        return 0
    tools = body.get("tools") or []
    functions = [tool.get("function") or {} for tool in tools]
    earlier = marks_in([*body["messages"][:head], *tools, *functions])
    return MOST_MARKS - len(earlier) - len(later)


def lead_marked(message: Message, lead: str) -> Message:
    parts = parts_of(message)[1:]
    if isinstance(message["content"], str):
        rest = text_of(message).removeprefix(lead).removeprefix("\n\n")
        parts = [text_part(rest)] * bool(rest)
    return message | {"content": [text_part(lead) | MARK, *parts]}


def end_marked(message: Message) -> Message:
    parts = parts_of(message)
    if not parts or blank(str(parts[-1].get("text", ""))):
        return message
    return message | {"content": [*parts[:-1], MARK | parts[-1]]}


def loop_marked(body: Message, model: Model) -> Message:
    """Marks the newest tool result, which the next round repeats. The host drops a mark
    from a result's parts, and each gateway takes only one of the other two forms."""
    messages = list(body["messages"])
    # The host moves a turn's images to the end in each round, so they are not repeated.
    at = -2 if is_tool_images(messages[-1]) else -1
    if messages[at]["role"] != "tool":
        return body
    if model.is_behind_openrouter and at == -1:
        return body | MARK
    if model.is_behind_litellm:
        messages[at] = MARK | messages[at]
    return body | {"messages": messages}


def with_marks(body: Message, view: View) -> Message:
    """On the leading record, the end of the history and the newest result."""
    settings, history = view.chosen.settings, view.history
    choice, head = settings.valves.cache_control, len(view.head)
    if choice == "never" or (choice == "auto" and not settings.model.is_claude):
        return body
    free, messages = free_marks(body, head), list(body["messages"])
    if history.record and free > 0:
        messages[head], free = lead_marked(messages[head], history.record), free - 1
    if history.messages and free > 0:
        end = head + len(history.messages) - 1
        messages[end], free = end_marked(messages[end]), free - 1
    body = body | {"messages": messages}
    return (
        loop_marked(body, settings.model) if view.chosen.rounds and free > 0 else body
    )
