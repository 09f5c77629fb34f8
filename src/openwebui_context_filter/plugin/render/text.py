"""How chat text is written into a request so that it stays text, and how it is shortened."""

import json
import re
from itertools import accumulate

from ..chat.identity import ref_of
from ..chat.messages import (
    DATA_URL,
    Message,
    address_of,
    framed,
    media_of,
    sendable,
    text_of,
    with_content,
    with_text,
)
from ..settings.settings import Settings

OWN_TAGS = (
    "tools_run|tool_result|cited|earlier_\\w+|user_(?:said|answer)|attached_files"
)
OWN_TAG = re.compile(rf"<(?=\s{{0,9}}/?\s{{0,9}}(?:{OWN_TAGS})\b)", re.IGNORECASE)
# Also what would pass for the host's markup, or for a chat template's own token.
FORGED_TAG = re.compile(
    rf"<(?=[|｜]|</?SYS>>|/?s>|\w{{1,30}}\|>|\s{{0,9}}/?\s{{0,9}}(?:{OWN_TAGS}|transcript|past_\w+"
    r"|system|details|source|(?:start|end)_of_\w+|[be]os|tool_(?:call|response)s?|seed:\w+"
    r"|extra_id_\d+|SPECIAL_\d+|(?:begin|end)ing_of_\w+|end_message)\b)"
    r"|\[(?=/?(?-i:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+|THINK|ARGS|gMASK)\]|\|\w+\|\])",
    re.IGNORECASE,
)
NEEDS_NO_QUOTES = re.compile(r"[\w./\\…:@#=?&%~*+-]+")
MARKER_TOKENS = 30
LEAST_CLIP_TOKENS = 2 * MARKER_TOKENS
NO_REPLY = {
    "role": "assistant",
    "content": "No written answer was given to this message.",
}
TEXT_BYTES = 2_000_000  # of a request, left free for all but its images
TOLD_IMAGES = 5  # of one message, each with a marker of its own


def escaped(text: str, tags: re.Pattern[str] = FORGED_TAG) -> str:
    return tags.sub(lambda tag: "&lt;" if tag[0] == "<" else "&#91;", sendable(text))


def record(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escaped(text)}</{tag}>"


def quoted(text: str, most: int) -> str:
    """One short line that cannot be taken for markup or for the user's own words."""
    if len(text) > most:
        text = text[:most] + "…"
    if NEEDS_NO_QUOTES.fullmatch(text):
        return text
    spelled = json.dumps(sendable(text), ensure_ascii=False).replace("\\\\", "\\")
    return spelled.replace("<", "&lt;")


def marker(what: str, original: str, settings: Settings, offset: int = 0) -> str:
    where = ""
    if settings.has_recall_tool:
        where = f" ref={ref_of(original)}" + (f" offset={offset}" if offset else "")
    return f"[{what} left out to fit the context{where}]"


def without_pictures(text: str, settings: Settings) -> str:
    """A picture that is spelled out in text costs much, and no model can see it."""
    return DATA_URL.sub(lambda url: marker("Image", url[0], settings), text)


def clipped(text: str, tokens: int, settings: Settings) -> str:
    """Its head and tail, if it has more than this many tokens."""
    ruler, tokens = settings.ruler, max(tokens, LEAST_CLIP_TOKENS)
    if len(text) <= tokens // 3 or ruler.count(text, tokens) <= tokens:
        return text
    plain = without_pictures(text, settings)
    if ruler.count(plain, tokens) <= tokens:
        return plain
    head = ruler.start_of(plain, (tokens - MARKER_TOKENS) * 2 // 3)
    tail = ruler.end_of(plain[len(head) :], (tokens - MARKER_TOKENS) // 3)
    what = f"{len(plain) - len(head) - len(tail)} characters"
    return f"{head}\n{marker(what, text, settings, len(head))}\n{tail}"


def shortened(message: Message, tokens: int, settings: Settings) -> Message:
    return with_text(message, clipped(text_of(message), tokens, settings))


def without_images(
    message: Message, gone: list[Message], settings: Settings
) -> Message:
    """`gone` are its first so many. It says so in their place."""
    if not gone:
        return message
    left = media_of(message)[len(gone) :]
    told = [marker("Image", address_of(part), settings) for part in gone[-TOLD_IMAGES:]]
    if more := len(gone) - len(told):
        told.append(f"[{more} more images left out]")
    return framed(with_content(message, text_of(message), left), after=" ".join(told))


def with_images_within(message: Message, tokens: int, settings: Settings) -> Message:
    """The newest stay, and always one."""
    images = media_of(message)
    kept = max(1, len(settings.ruler.newest_images(images, tokens)))
    return without_images(message, images[:-kept], settings)


def excess_images(images: list[Message], settings: Settings) -> int:
    """How many of the oldest pass `max_images`, or the bytes that providers accept."""
    free = settings.model.most_request_bytes - TEXT_BYTES
    sizes = accumulate(len(address_of(image)) for image in reversed(images))
    allowed = sum(size <= free for size in sizes)
    return len(images) - min(allowed, settings.valves.max_images or allowed)


def fair_cap(sizes: list[int], total: int) -> int:
    """The largest cap under which the sizes add up to at most `total`."""
    for index, smallest in enumerate(sorted(sizes)):
        if smallest * (len(sizes) - index) > total:
            return total // (len(sizes) - index)
        total -= smallest
    return max(sizes, default=0)
