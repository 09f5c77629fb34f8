"""Tells a provider what to cache. Claude caches only up to a mark, and GPT from 5.6 only
up to a breakpoint or the request's end. Each takes four."""

from ..chat.messages import (
    Message,
    blank,
    is_question,
    is_tool_images,
    parts_of,
    text_of,
    text_part,
)
from ..settings.models import Model
from .view import View

MOST_MARKS = 4
MARK = {"cache_control": {"type": "ephemeral"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def marks_in(holders: list[Message]) -> list[Message]:
    parts = [part for holder in holders for part in (holder, *parts_of(holder))]
    return [part[key] for part in parts for key in MARK | BREAKPOINT if part.get(key)]


def free_marks(body: Message, head: int) -> int:
    later = marks_in([body, *body["messages"][head:]])
    # A one-hour mark may not follow a five-minute one.
    if any(mark.get("ttl") == "1h" for mark in later):
        return 0
    tools = body.get("tools") or []
    functions = [tool.get("function") or {} for tool in tools]
    earlier = marks_in([*body["messages"][:head], *tools, *functions])
    return MOST_MARKS - len(earlier) - len(later)


def marked(message: Message, opening: str, mark: Message) -> Message:
    """At the end of the text that it opens with or, with no such text, at its own end."""
    parts = parts_of(message)
    if opening and isinstance(message["content"], str):
        rest = text_of(message).removeprefix(opening).removeprefix("\n\n")
        parts = [text_part(opening), *([text_part(rest)] if rest else [])]
    at = 0 if opening else len(parts) - 1
    if not parts or blank(str(parts[at].get("text", ""))):
        return message
    return message | {"content": [*parts[:at], mark | parts[at], *parts[at + 1 :]]}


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


def mark_for(model: Model, choice: str) -> Message:
    """Nothing where a provider might refuse it. OpenRouter turns marks into breakpoints."""
    if model.needs_breakpoints and not model.is_behind_openrouter:
        return BREAKPOINT if choice == "always" or model.takes_breakpoints else {}
    is_needed = choice == "always" or model.is_claude or model.needs_breakpoints
    return MARK if is_needed else {}


def marked_places(view: View) -> list[tuple[int, str]]:
    """Each message's index, and the text in it that is marked if that is not all of it."""
    history, start = view.history.messages, len(view.head) + len(view.front)
    lasting = [(len(view.head), "")] if view.front else []
    lasting += [(start, view.history.record)] if view.history.record else []
    later = [n for n, message in enumerate(history) if n and is_question(message)]
    ends = [(start + n - 1, "") for n in (len(history), *later[-1:]) if n]
    # GPT finds the last request's prefix only at a breakpoint. Claude looks back for it.
    if view.chosen.settings.model.needs_breakpoints:
        return ends + lasting
    return lasting + ends[:1]


def with_marks(body: Message, view: View) -> Message:
    """On the documents, the leading record, the end of the history and the newest result."""
    settings, messages = view.chosen.settings, list(body["messages"])
    model, choice = settings.model, settings.valves.cache_control
    if choice == "never":
        return body
    if model.is_behind_openrouter and "prompt_cache_key" not in body:
        # It would pick a provider by the first messages, which a summary rewrites.
        body = {"session_id": settings.cache_id} | body
    if not (mark := mark_for(model, choice)):
        return body
    # GPT's own breakpoint, at the request's end, counts too.
    free = max(0, free_marks(body, len(view.head)) - model.needs_breakpoints)
    for at, opening in (places := marked_places(view))[:free]:
        messages[at] = marked(messages[at], opening, mark)
    body = body | {"messages": messages}
    if view.chosen.rounds and free > len(places) and not model.needs_breakpoints:
        return loop_marked(body, model)
    return body
