"""One message in OpenAI's format: its text, images and calls, and who wrote it."""

from typing import Any

Message = dict[str, Any]

TOOL_IMAGES = "Here are the images from the tool results above."


def parts_of(message: Message) -> list[Message]:
    content = message.get("content")
    if isinstance(content, list):
        return [p if isinstance(p, dict) else text_part(str(p)) for p in content]
    return [text_part(str(content))] if content else []


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "\n".join([part["text"] for part in parts_of(message) if part.get("text")])


def media_of(message: Message) -> list[Message]:
    content = message.get("content")
    if not isinstance(content, list):
        return []
    return [part for part in content if isinstance(part, dict) and "text" not in part]


def images_of(message: Message) -> list[str]:
    """Its media as text: an image's address or data, else the whole part."""
    named = []
    for part in media_of(message):
        image = part.get("image_url")
        named.append(str(image.get("url") if isinstance(image, dict) else part))
    return named


def blank(text: str) -> bool:
    return not text or text.isspace()


def sendable(text: str) -> str:
    """Decoded JSON can hold half a surrogate pair, which providers and databases refuse."""
    return text.encode(errors="replace").decode()


def with_text(message: Message, text: str) -> Message:
    """A copy that says `text` and keeps its images."""
    media = media_of(message)
    return message | {"content": [text_part(text), *media] if media else text}


def framed(message: Message, before: str = "", after: str = "") -> Message:
    """A copy with text added around what it says."""
    if not before and not after:
        return message
    content = message.get("content")
    if isinstance(content, list):
        parts = [text_part(before), *parts_of(message), text_part(after)]
        return message | {"content": [p for p in parts if p.get("text") != ""]}
    texts = filter(None, (before, text_of(message), after))
    return message | {"content": "\n\n".join(texts)}


def is_tool_images(message: Message) -> bool:
    """Whether the host, not the user, wrote this user message."""
    listed = isinstance(message.get("content"), list) and message.get("role") == "user"
    return listed and text_of(message).startswith(TOOL_IMAGES)


def is_question(message: Message) -> bool:
    """Whether a turn starts here."""
    return message.get("role") == "user" and not is_tool_images(message)


def signature(call: Message) -> tuple[str, str]:
    function = call.get("function") or {}
    return str(function.get("name") or "tool"), str(function.get("arguments") or "")
