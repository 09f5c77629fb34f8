"""Up to 0.11.4 the host tags uploads after `inlet`, pairing user messages with the saved
ones by position. Once a message is dropped or added, each would get another's tags."""

from types import SimpleNamespace
from typing import Any

from ..chat.messages import (
    FILE_TAGS,
    Message,
    framed,
    is_question,
    is_tool_images,
    text_of,
)
from .caller import Caller
from .version import internal


class Tagged(dict[str, Any]):
    """A user message that already has its own file tags, and ignores the host's."""

    def __setitem__(self, key: str, value: Any) -> None:
        old, added = self.get(key), ""
        if isinstance(value, list) and value[1:] == old:
            added = text_of({"content": value[:1]})
        elif isinstance(value, str) and isinstance(old, str) and value.endswith(old):
            added = value.removesuffix(old)
        if not FILE_TAGS.fullmatch(added):
            super().__setitem__(key, value)


async def with_file_tags(caller: Caller, messages: list[Message]) -> list[Message]:
    """The same list if no question has any."""
    questions = [n for n, message in enumerate(messages) if is_question(message)]
    stubs = [{"role": "user", "content": ""} for _ in questions]
    add = internal("utils.middleware", "add_file_context")
    await add(stubs, caller.chat_id, SimpleNamespace(id=caller.user_id))
    tags = {n: stub["content"].strip() for n, stub in zip(questions, stubs)}
    if not any(tags.values()):
        return messages
    return [framed(message, tags.get(n, "")) for n, message in enumerate(messages)]


def refusing_tags(messages: list[Message]) -> list[Message]:
    return [Tagged(m) if m["role"] == "user" else m for m in messages]


def without_answered_images(messages: list[Message]) -> list[Message]:
    """For a host with the `request` hook, which takes tool images for questions."""
    asked = max((n for n, m in enumerate(messages) if is_question(m)), default=0)
    replies = (n for n in range(asked) if messages[n].get("role") == "assistant")
    end = max(replies, default=0)
    return [m for m in messages[:end] if not is_tool_images(m)] + messages[end:]
