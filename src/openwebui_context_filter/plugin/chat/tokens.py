"""Sizes in tokens, in two ways: counted, or scaled up from a counted sample."""

import base64
import contextlib
import io
import math
import re
import string
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate

import tiktoken

from .cache import Recent
from .messages import (
    REASONING_KEYS,
    Message,
    address_of,
    leaves,
    media_of,
    name_and_arguments,
    reasoning_of,
    text_of,
)

MESSAGE_TOKENS, CALL_TOKENS = 4, 12
LEAST_IMAGE_TOKENS, USUAL_IMAGE_TOKENS = 300, 1600
# Encrypted reasoning is billed as the text that it stands for, at this many bytes a token.
ENCRYPTED_KEYS, ENCRYPTED_BYTES = (".data", ".signature", ".encrypted_content"), 4.9
SLICE = 2000  # tiktoken 0.12 is quadratic in the length of one unbroken word
PIECE = 8 * SLICE  # what is counted and remembered at once
READ_AT_ONCE = 32  # messages
SPOT, LEAST_SPOTS, MOST_SPOTS = 64, 3, 24
DIGIT_GROUP = re.compile(r"[0-9]{2,3}")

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
    "E": range(0xE0, 0x100),  # emoji, symbols, rare scripts
    "I": (0xD4, 0xD5, 0xD6, 0xE0),  # Armenian, Indic, Thai, Tibetan
    "H": (*range(0xE3, 0xEA), *range(0xEB, 0xEE), 0xEF),  # kana, Han, Hangul
}
KIND_OF = {byte: ord(kind) for kind, group in BYTE_KINDS.items() for byte in group}
KIND_TABLE = bytes(KIND_OF[byte] for byte in range(256))
# Tokens per byte of a kind, and per run of kinds, fitted to err high against cl100k.
KIND_COSTS = [
    *zip(map(str.encode, "aqA0 n."), (0.21, 2.08, 0.56, 0.4, 0.1, 0.56, 0.52)),
    *zip(map(str.encode, "LGCIHE"), (1.8, 1.11, 0.6, 2.1, 1.4, 3)),
    *zip((b"a0", b"A0", b" 0", b".0", b"n0"), (1.1, 2.77, 1.5, 1.1, 1.1)),
    *zip((b".a", b"a" * 15), (0.28, 4.5)),
]
GENE_PAIRS, GENE_PAIR_COST = ("cg", "gc", "gt", "tg"), 1.3  # rare in words


def estimate(text: str) -> int:
    """Stands in for the tokenizer while its vocabulary is missing."""
    kinds = text.encode(errors="replace").translate(KIND_TABLE)
    genes = sum(map(text.count, GENE_PAIRS)) * GENE_PAIR_COST
    return math.ceil(
        genes + sum([kinds.count(kind) * cost for kind, cost in KIND_COSTS])
    )


class Vocabulary:
    """Loads in the background: tiktoken may download, and does so with no timeout."""

    def __init__(self) -> None:
        self.encoding: tiktoken.Encoding | None = None
        self.loader: threading.Thread | None = None
        # Keyed by hash, so that no chat text stays in memory.
        self.counts: Recent[int, tuple[int, int]] = Recent(30_000)

    def load(self) -> threading.Thread:
        if self.loader is None:
            self.loader = threading.Thread(target=self._load, daemon=True)
            self.loader.start()
        return self.loader

    def _load(self) -> None:
        with contextlib.suppress(Exception):
            self.encoding = tiktoken.get_encoding("cl100k_base")

    def tokens(self, piece: str) -> tuple[int, int]:
        """By cl100k, and by a tokenizer like it that spends a token on each digit."""
        encoding = self.encoding
        key = hash(piece) + (encoding is None)
        if not (found := self.counts.get(key)):
            plain = sum(
                len(encoding.encode_ordinary(part)) if encoding else estimate(part)
                for part in (piece[n : n + SLICE] for n in range(0, len(piece), SLICE))
            )
            groups = DIGIT_GROUP.findall(piece)
            found = self.counts[key] = plain, plain + len("".join(groups)) - len(groups)
        return found


VOCABULARY = Vocabulary()


PIXELS: Recent[int, int] = Recent(1024)  # by hash


def pixels_of(url: str) -> int:
    """0 for a link, or for data that cannot be read."""
    if hash(url) not in PIXELS:
        PIXELS[hash(url)] = 0
        with contextlib.suppress(Exception):
            from PIL import Image

            data = io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))
            with Image.open(data, formats=("PNG", "JPEG", "GIF", "WEBP")) as picture:
                PIXELS[hash(url)] = picture.width * picture.height
    return PIXELS.get(hash(url), 0)


def sample_of(texts: list[str]) -> str:
    """Evenly spread spots of the texts."""
    starts = list(accumulate(map(len, texts), initial=0))
    spots = min(MOST_SPOTS, max(LEAST_SPOTS, starts[-1] // 1500))
    if starts[-1] <= spots * SPOT:
        return "".join(texts)
    found = []
    for spot in range(spots):
        place = starts[-1] * (2 * spot + 1) // (2 * spots)
        index = bisect_right(starts, place) - 1
        place = max(0, place - starts[index] - SPOT // 2)
        found.append(texts[index][place : place + SPOT])
    return "".join(found)


@dataclass(frozen=True)
class Ruler:
    """Measures as one family of models does."""

    splits_digits: bool = False
    pixels_per_token: int = 750
    most_image_tokens: int = USUAL_IMAGE_TOKENS

    def count(self, text: str, limit: float = math.inf) -> int:
        """Stops counting once past `limit`."""
        total = 0
        for start in range(0, len(text), PIECE):
            total += VOCABULARY.tokens(text[start : start + PIECE])[self.splits_digits]
            if total > limit:
                break
        return total

    def image(self, part: Message) -> int:
        if not (pixels := pixels_of(address_of(part))):
            return USUAL_IMAGE_TOKENS
        tokens = max(LEAST_IMAGE_TOKENS, pixels // self.pixels_per_token)
        return min(tokens, self.most_image_tokens)

    def newest_images(self, images: list[Message], tokens: int) -> list[Message]:
        """As many as are within `tokens`."""
        sizes = accumulate(map(self.image, reversed(images)))
        return images[len(images) - sum(size <= tokens for size in sizes) :]

    def contents(self, messages: Iterable[Message]) -> tuple[list[str], int]:
        """Every text that a provider reads, and the tokens of all that is not text."""
        texts, fixed = [], 0
        for message in messages:
            fixed += MESSAGE_TOKENS
            if isinstance(content := message.get("content"), str):
                texts.append(content)
            else:
                texts.append(text_of(message))
                fixed += sum(map(self.image, media_of(message)))
            if message.get("role") == "assistant":
                for call in message.get("tool_calls") or ():
                    texts += name_and_arguments(call)
                    fixed += CALL_TOKENS
                if not REASONING_KEYS.isdisjoint(message):
                    for path, value in leaves(reasoning_of(message)):
                        if path.endswith(ENCRYPTED_KEYS):
                            fixed += int(len(str(value)) / ENCRYPTED_BYTES)
                        elif isinstance(value, str):
                            texts.append(value)
        return texts, fixed

    def size(self, messages: list[Message], limit: float = math.inf) -> int:
        """Stops counting once past `limit`."""
        return self._total(messages, limit, self.count)

    def within(self, messages: list[Message], limit: int) -> bool:
        """A token is at least one byte, so most requests need no counting at all."""
        in_bytes = self._total(
            messages, limit, lambda t, _: len(t) * (1 if t.isascii() else 3)
        )
        return in_bytes <= limit or self.size(messages, limit) <= limit

    def _total(
        self, messages: list[Message], limit: float, count: Callable[[str, float], int]
    ) -> int:
        total = 0
        for end in range(len(messages), 0, -READ_AT_ONCE):
            texts, fixed = self.contents(messages[max(0, end - READ_AT_ONCE) : end])
            total += fixed
            for text in filter(None, reversed(texts)):
                if total > limit:
                    return total
                total += count(text, limit - total)
        return total

    def rough(self, messages: Iterable[Message]) -> int:
        """For text that is not worth reading whole."""
        texts, fixed = self.contents(messages)
        sample, length = sample_of(texts), sum(map(len, texts))
        # Each spot begins and ends inside a word, which costs about a token.
        tokens = self.count(sample) - (
            len(sample) // SPOT if len(sample) < length else 0
        )
        return fixed + max(0, tokens) * length // max(1, len(sample))

    def start_of(self, text: str, tokens: int) -> str:
        """A start of `text` that has nearly, and at most, this many tokens."""
        return text[: self._reach(text, tokens, backwards=False)]

    def end_of(self, text: str, tokens: int) -> str:
        return text[len(text) - self._reach(text, tokens, backwards=True) :]

    def _reach(self, text: str, tokens: int, backwards: bool) -> int:
        reach, step = 0, SLICE
        while step >= 8 and reach < len(text):
            start = max(0, len(text) - reach - step) if backwards else reach
            piece = text[start : len(text) - reach if backwards else reach + step]
            if (used := self.count(piece)) <= tokens:
                reach, tokens = reach + len(piece), tokens - used
            else:
                step = min(step, len(piece)) // 2
        return reach


CL100K, DIGIT_SPLITTING = Ruler(), Ruler(splits_digits=True)
