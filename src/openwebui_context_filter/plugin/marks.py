"""Puts the summary in front of the history, and Anthropic's cache marks where due."""

from .chat import carrier
from .messages import Message, blank, framed, is_tool_images, parts_of, text_part
from .turns import flat

MOST_MARKS = 4
MARK = {"cache_control": {"type": "ephemeral"}}


def marks_in(holders: list[Message]) -> list[Message]:
    parts = [part for holder in holders for part in (holder, *parts_of(holder))]
    return [part["cache_control"] for part in parts if part.get("cache_control")]


def free_marks(body: Message, head: list[Message], rest: list[Message]) -> int:
    later = marks_in([body, *rest])
    # A one-hour mark may not follow a five-minute one.
    if any(mark.get("ttl") == "1h" for mark in later):
        return 0
    tools = body.get("tools") or []
    earlier = marks_in([*head, *tools, *(tool.get("function") or {} for tool in tools)])
    return MOST_MARKS - len(earlier) - len(later)


def led(turns: list[list[Message]], lead: str, mark: bool) -> list[Message]:
    """The lead joins the first kept question: a message of its own breaks strict role
    orders, and the running question is the host's prompt."""
    messages = flat(turns)
    if not lead:
        return messages
    first, *rest = messages or carrier({"role": "user", "content": ""})
    if mark:
        return [first | {"content": [text_part(lead) | MARK, *parts_of(first)]}, *rest]
    return [framed(first, lead), *rest]


def end_marked(messages: list[Message]) -> list[Message]:
    """Claude caches only up to a mark, and all of the history is stable."""
    parts = parts_of(messages[-1]) if messages else []
    if not parts or blank(parts[-1].get("text", "")):
        return messages
    return [*messages[:-1], messages[-1] | {"content": [*parts[:-1], MARK | parts[-1]]}]


def loop_marked(body: Message, relay: str) -> Message:
    """Marks the newest tool result, which the next round repeats. The host drops a mark
    from a result's parts, and each gateway takes only one of the other two forms."""
    messages = list(body["messages"])
    # The host moves a turn's images to the end in each round, so they are not repeated.
    at = -2 if is_tool_images(messages[-1]) else -1
    if relay == "openrouter" and at == -1:
        return body | MARK
    if relay == "litellm" and messages[at]["role"] == "tool":
        messages[at] = MARK | messages[at]
    return body | {"messages": messages}
