"""Hashes. Those of turns are table format 1 and must never change."""

import hashlib
import zlib
from collections.abc import Iterable

from .messages import (
    FILE_TAGS,
    Message,
    address_of,
    is_tool_images,
    media_of,
    name_and_arguments,
    text_of,
)


def as_bytes(texts: Iterable[str]) -> bytes:
    """UTF-8 has no byte 0xFF, so different lists give different bytes."""
    return b"\xff".join([text.encode("utf-8", "surrogatepass") for text in texts])


def digest(*texts: str) -> str:
    return hashlib.sha256(as_bytes(texts)).hexdigest()


def ref_of(*texts: str) -> str:
    """The name that recall knows a text by. Digits cost fewer tokens than hex does."""
    return f"r{int(digest(*texts), 16) % 10**12:012}"


def format_1_digest(texts: Iterable[str]) -> str:
    """Long texts enter by their checksum."""
    data = as_bytes(texts)
    if len(data) > 4096:
        data = b"\xfe%d:%d" % (len(data), zlib.crc32(data))
    return hashlib.sha256(data).hexdigest()


def turn_key(question: Message, replies: list[Message]) -> str:
    """Covers what was said and done, not what the host adds in some requests only."""
    texts = [FILE_TAGS.sub("", text_of(question)), *map(address_of, media_of(question))]
    for message in replies:
        if message["role"] != "user" or not is_tool_images(message):
            texts.append(text_of(message))
            for call in message.get("tool_calls") or ():
                texts += name_and_arguments(call)
    return format_1_digest(texts)


def prefixes_of(keys: Iterable[str], wish: str = "") -> tuple[str, ...]:
    """At index n, the hash of the first n turns. A summary that was made without a user's
    wish may have lost what it asks for, so a wish has hashes of its own."""
    prefixes = [wish and digest(wish)]
    for key in keys:
        prefixes.append(format_1_digest((prefixes[-1], key)))
    return tuple(prefixes)
