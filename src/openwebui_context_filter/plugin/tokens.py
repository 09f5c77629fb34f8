"""Token counts: tiktoken where its vocabulary is at hand, a calibrated estimate otherwise."""

import contextlib
import math
import string
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import tiktoken

from .messages import Message, is_tool_images, media_of, signature, text_of

Key = TypeVar("Key")
Value = TypeVar("Value")
MESSAGE_TOKENS = 4
CALL_TOKENS = 12
IMAGE_TOKENS = 1600
REASONING_KEYS = {"reasoning_content", "reasoning_details", "reasoning", "thinking"}
SLICE = 2000  # tiktoken 0.12 is quadratic in the length of one unbroken word
BLOCK = 16 * SLICE

# UTF-8 bytes by kind. A lead byte tells the script.
BYTE_KINDS: dict[str, Iterable[int]] = {
    ".": range(128),
    "a": string.ascii_lowercase.encode(),
    "q": b"jkqxz",  # rare in words, common in random text
    "A": string.ascii_uppercase.encode(),
    "0": string.digits.encode(),
    " ": b" \t",
    "n": b"\r\n",
    "_": range(0x80, 0xC2),
    "L": range(0xC2, 0xCE),  # accented Latin
    "G": range(0xCE, 0xE0),  # Greek, Hebrew, Arabic
    "C": (0xD0, 0xD1),  # Cyrillic
    "I": range(0xE0, 0xF0),  # Indic, Thai, symbols, kana
    "H": range(0xE4, 0xEE),  # Han, Hangul
    "E": (0xE1, *range(0xF0, 0x100)),  # emoji, rare scripts
}
KIND_OF = {byte: ord(kind) for kind, group in BYTE_KINDS.items() for byte in group}
KIND_TABLE = bytes(KIND_OF[byte] for byte in range(256))
# Tokens per byte of a kind, and per pair of kinds, fitted to err high against cl100k.
KIND_COSTS = [
    *zip(map(str.encode, "aqA0 n."), (0.21, 2.08, 0.56, 0.72, 0.1, 0.56, 0.52)),
    *zip(map(str.encode, "LGCIHE"), (1.8, 1.11, 0.6, 1.22, 1.4, 2.3)),
    *zip((b"a0", b"A0", b" 0", b".a"), (0.41, 2.77, 0.77, 0.18)),
]


def estimate(text: str) -> int:
    kinds = text.encode(errors="replace").translate(KIND_TABLE)
    return math.ceil(sum([kinds.count(kind) * cost for kind, cost in KIND_COSTS]))


def sampled(text: str) -> int:
    """Tokens from evenly spread samples, for text that is not worth reading whole."""
    if len(text) <= 1024:
        return estimate(text)
    spots = 4 if len(text) < BLOCK else 32
    middles = (len(text) * (2 * spot + 1) // (2 * spots) for spot in range(spots))
    sample = "".join([text[middle - 64 : middle + 64] for middle in middles])
    return estimate(sample) * len(text) // len(sample)


class Vocabulary:
    """Loads in the background: tiktoken may download, and does so with no timeout."""

    def __init__(self) -> None:
        self.encoding: tiktoken.Encoding | None = None
        self.loader: threading.Thread | None = None
        # Keyed by hash, so that no chat text stays in memory.
        self.counts: dict[int, int] = {}
        self.weights: dict[int, int] = {}

    def load(self) -> threading.Thread:
        if self.loader is None:
            self.loader = threading.Thread(target=self._load, daemon=True)
            self.loader.start()
        return self.loader

    def _load(self) -> None:
        with contextlib.suppress(Exception):
            self.encoding = tiktoken.get_encoding("cl100k_base")
            self.counts = {}

    def tokens(self, text: str) -> int:
        if self.encoding is None:
            return estimate(text)
        slices = (text[i : i + SLICE] for i in range(0, len(text), SLICE))
        return sum(len(self.encoding.encode_ordinary(piece)) for piece in slices)


VOCABULARY = Vocabulary()


def memoized(
    memo: dict[int, Value], compute: Callable[[Key], Value], key: Key
) -> Value:
    found = memo.get(hash(key))
    if found is None:
        if len(memo) > 30_000:
            memo.clear()
        found = memo[hash(key)] = compute(key)
    return found


def count(text: str, limit: float = math.inf) -> int:
    """Stops counting once past `limit`."""
    if len(text) <= BLOCK:
        return memoized(VOCABULARY.counts, VOCABULARY.tokens, text)
    total = 0
    for start in range(0, len(text), BLOCK):
        total += count(text[start : start + BLOCK])
        if total > limit:
            break
    return total


def contents(messages: list[Message]) -> tuple[list[str], list[str], int]:
    """What was said and done; the other texts that a provider reads; and the tokens of
    all that is not text."""
    said: list[str] = []
    aside: list[str] = []
    fixed = MESSAGE_TOKENS * len(messages)
    for message in messages:
        if isinstance(content := message.get("content") or "", str):
            said.append(content)
        else:
            fixed += IMAGE_TOKENS * len(media_of(message))
            (aside if is_tool_images(message) else said).append(text_of(message))
        if (content and len(message) == 2) or message.get("role") == "tool":
            continue  # most messages hold nothing else
        for call in message.get("tool_calls") or ():
            said += signature(call)
            fixed += CALL_TOKENS
        if has_reasoning(message):
            aside += reasoning_of(message)
    return said, aside, fixed


def billable(messages: list[Message]) -> tuple[list[str], int]:
    said, aside, fixed = contents(messages)
    return said + aside, fixed


def has_reasoning(message: Message) -> bool:
    return not REASONING_KEYS.isdisjoint(message)


def reasoning_of(message: Message) -> list[str]:
    """Every text in it, since each provider nests them in its own way."""
    texts, values = [], list(filter(None, map(message.get, REASONING_KEYS)))
    for value in values:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
    return texts


def batches(messages: list[Message]) -> Iterator[tuple[list[str], int]]:
    """What is billable, a little at a time from the newest, for those that stop early."""
    for end in range(len(messages), 0, -32):
        yield billable(messages[max(0, end - 32) : end])


def size(messages: list[Message], limit: float = math.inf) -> int:
    """Exact up to `limit`."""
    total = 0
    for texts, fixed in batches(messages):
        total += fixed
        for text in reversed(texts):
            if total > limit:
                return total
            total += count(text, limit - total) if text else 0
    return total


def surely_within(messages: list[Message], limit: int) -> bool:
    """A token is at least one byte, so most requests need no counting at all."""
    for texts, fixed in batches(messages):
        limit -= fixed + sum(map(len, texts))
        if limit < 0:
            return False
        wide = (text for text in texts if not text.isascii())
        limit -= sum(len(text.encode(errors="replace")) - len(text) for text in wide)
    return limit >= 0


def exceeds(messages: list[Message], limit: int) -> bool:
    return not surely_within(messages, limit) and size(messages, limit) > limit


def weight(messages: list[Message]) -> int:
    """A quick size that is the same in every request, to place cuts by."""
    texts, total = billable(messages)
    for text in texts:
        if len(text) < 100:
            total += len(text) // 3
        else:
            total += memoized(VOCABULARY.weights, sampled, text)
    return total


def fitting(text: str, tokens: int, from_end: bool = False) -> str:
    """A start (or end) of `text` that has nearly, and at most, this many tokens."""
    length = min(len(text), max(0, tokens) * 6)
    while length:
        piece = text[-length:] if from_end else text[:length]
        used = count(piece)
        if used <= tokens:
            return piece
        length = int(length * 0.98 * tokens / used)
    return ""
