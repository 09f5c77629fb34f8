"""One message in OpenAI's format: its text, images and calls, and who wrote it."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from .cache import Value

Message = dict[str, Any]

DATA_URL = re.compile(r"data:image/[\w.+-]{1,30};base64,[A-Za-z0-9+/=]{200,}+")
TOOL_IMAGES = "Here are the images from the tool results above."
FILE_TAGS = re.compile(r"\A<attached_files>\n.*?</attached_files>\s*", re.DOTALL)
SYSTEM_ROLES = ("system", "developer")
UNDERSTOOD = {"role": "assistant", "content": "Understood."}
REASONING_KEYS = {"reasoning_content", "reasoning_details", "reasoning", "thinking"}


def flat(groups: Iterable[Iterable[Value]]) -> list[Value]:
    return list(chain.from_iterable(groups))


def dig(data: Any, path: str) -> Any:
    """The value at a dotted path, through the first item of any list; else None."""
    for key in path.split("."):
        if isinstance(data, list) and data:
            data = data[0]
        data = data.get(key) if isinstance(data, dict) else None
    return data


def leaves(data: object) -> Iterator[tuple[str, object]]:
    """The plain values in nested JSON, the outer first, each with its dotted path."""
    queue = [("", data)]
    for path, value in queue:
        if isinstance(value, dict):
            outer = path and f"{path[-200:]}."
            for key, item in value.items():
                queue.append((outer + key, item))
        elif isinstance(value, list):
            queue += [(path, item) for item in value]
        else:
            yield path, value


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def parts_of(message: Message) -> list[Message]:
    content = message.get("content")
    if isinstance(content, list):
        return [p if isinstance(p, dict) else text_part(str(p)) for p in content]
    return [text_part(str(content))] if content else []


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "\n".join([str(p["text"]) for p in parts_of(message) if p.get("text")])


def media_of(message: Message) -> list[Message]:
    content = message.get("content")
    if not isinstance(content, list):
        return []
    return [part for part in content if isinstance(part, dict) and "text" not in part]


def address_of(part: Message) -> str:
    """An image's address or data. Other media are spelled out whole."""
    image = part.get("image_url")
    return str(image.get("url") if isinstance(image, dict) else part)


def reasoning_of(message: Message) -> Message:
    return {key: message[key] for key in message if key in REASONING_KEYS}


def blank(text: str) -> bool:
    return not text or text.isspace()


def is_empty(message: Message) -> bool:
    return blank(text_of(message)) and not media_of(message)


def sendable(text: str) -> str:
    """Decoded JSON can hold half a surrogate pair, which providers and databases refuse."""
    return text.encode(errors="replace").decode()


def with_content(message: Message, text: str, media: list[Message]) -> Message:
    parts = [text_part(text)] * bool(text) + media
    return message | {"content": parts if media else text}


def with_text(message: Message, text: str) -> Message:
    """A copy that says `text` and keeps its images."""
    if text == text_of(message):
        return message
    return with_content(message, text, media_of(message))


def framed(message: Message, before: str = "", after: str = "") -> Message:
    """A copy with text added around what it says."""
    if not before and not after:
        return message
    if isinstance(message.get("content"), list):
        parts = [text_part(before), *parts_of(message), text_part(after)]
        return message | {"content": [p for p in parts if p.get("text") != ""]}
    texts = filter(None, (before, text_of(message), after))
    return message | {"content": "\n\n".join(texts)}


def joined(messages: list[Message]) -> Message:
    """One message that holds the texts, then the media, of all."""
    if len(messages) == 1:
        return messages[0]
    texts = (text for text in map(text_of, messages) if not blank(text))
    fields = dict(flat(message.items() for message in messages))
    return with_content(fields, "\n\n".join(texts), flat(map(media_of, messages)))


def is_tool_images(message: Message) -> bool:
    """Whether the host, not the user, wrote this user message."""
    listed = isinstance(message.get("content"), list) and message.get("role") == "user"
    return listed and text_of(message).startswith(TOOL_IMAGES)


def is_question(message: Message) -> bool:
    return message.get("role") == "user" and not is_tool_images(message)


def tool_name(tool: Message) -> str:
    return str((tool.get("function") or tool).get("name"))


def name_and_arguments(call: Message) -> tuple[str, str]:
    function = call.get("function") or {}
    return str(function.get("name") or "tool"), str(function.get("arguments") or "")


def without_signatures(message: Message) -> Message:
    """Claude's thinking is signed over all earlier messages, so any edit voids it."""
    signed = ("reasoning_details", "thinking_blocks")
    details = message.get("reasoning_details") or []
    others = [d for d in details if not str(dig(d, "format")).startswith("anthropic")]
    rest = {key: value for key, value in message.items() if key not in signed}
    if any("thinking" in str(part.get("type")) for part in media_of(message)):
        parts = parts_of(message)
        rest["content"] = [p for p in parts if "thinking" not in str(p.get("type"))]
    return rest | {"reasoning_details": others} if others else rest
