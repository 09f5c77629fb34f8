"""The original texts of one branch, by ref, and cut into passages for search."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from ..chat.calls import Call
from ..chat.identity import ref_of
from ..chat.messages import (
    DATA_URL,
    address_of,
    flat,
    leaves,
    media_of,
    sendable,
    text_of,
)
from ..chat.packing import blobs_in
from ..chat.turns import Turn
from ..render.text import quoted
from .index import Index, spans_of

CHUNK_CHARACTERS = 1200
JSON_ESCAPE = r"\\u[0-9a-fA-F]{4}"
SPEAKERS = ("user", "assistant")


class Item(NamedTuple):
    label: str
    text: str
    searchable: bool = True


class Chunk(NamedTuple):
    item: Item
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.item.text[self.start : self.end]

    @property
    def is_short_message(self) -> bool:
        return self.item.label in SPEAKERS and len(self.item.text) <= CHUNK_CHARACTERS


def decoded_arguments(call: Call) -> str:
    """As the tool got them, so that they can be found and copied."""
    pairs = leaves(call.parsed) if isinstance(call.parsed, dict) else []
    lines = "\n".join(f"{key}: {value}" for key, value in pairs)
    return sendable(lines) or call.arguments


def readable(text: str) -> str:
    """JSON often spells Russian or Chinese as \\u escapes, which no query would match."""
    if not re.search(JSON_ESCAPE * 2, text):
        return text
    runs = re.compile(f"(?:{JSON_ESCAPE})+")
    return sendable(runs.sub(lambda run: json.loads(f'"{run[0]}"'), text))


def parts_of_turn(turn: Turn) -> Iterator[Item]:
    yield Item("user", turn.words)
    for call in turn.calls:
        name = f"{quoted(call.name, 64)}({quoted(call.subject, 60)})"
        yield Item(f"arguments of {name}", decoded_arguments(call))
        yield Item(f"result of {name}", call.result)
    yield from (Item("user", text_of(r.remark)) for r in turn.rounds if r.remark)
    yield Item("assistant", turn.answer)
    for message in turn.messages:
        yield from (Item("image", address_of(p), False) for p in media_of(message))


def chunks_of(items: Iterable[Item]) -> list[Chunk]:
    return [
        Chunk(i, *span) for i in items for span in spans_of(i.text, CHUNK_CHARACTERS)
    ]


class Archive:
    """Grows with the running turn. Its caller keeps it to one thread at a time."""

    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self.turns: dict[str, list[Item]] = {}
        self.refs: dict[int, str] = {0: ""}  # of the turns, by their numbers
        self.places: dict[str, set[int]] = {}  # the turns in which each text stands
        self.unindexed: list[Item] = []
        self.chunks: list[Chunk] = []

    @cached_property
    def index(self) -> Index:
        return Index()

    def add(self, item: Item, turn: int = 0) -> None:
        """Also keeps the forms of it that markers and search results point to."""
        self.places.setdefault(item.text, set()).add(turn)
        if not item.text or (ref := ref_of(item.text)) in self.items:
            return
        self.items[ref] = item
        if item.label == "image":
            return
        for url in DATA_URL.findall(item.text):
            self.add(Item("image", url, False))
        plain = DATA_URL.sub(lambda url: f"(image ref={ref_of(url[0])})", item.text)
        for blob in blobs_in(plain):
            self.items[ref_of(blob)] = Item("base64", blob, searchable=False)
            plain = plain.replace(blob, f"(base64 ref={ref_of(blob)})")
        plain = readable(plain)
        if plain != item.text:
            self.add(item._replace(text=plain), turn)
        elif item.searchable:
            self.unindexed.append(item)

    def turns_of(self, item: Item) -> frozenset[int]:
        """Only 0 for a text that belongs to no turn."""
        return frozenset(self.places.get(item.text, set()) - {0} or {0})

    def add_turn(self, ref: str, number: int, turn: Turn) -> None:
        self.turns[ref] = [part for part in parts_of_turn(turn) if part.text]
        self.refs[number] = ref
        for part in self.turns[ref]:
            self.add(part, number)
        # The forms that are sent, which Fit's markers point into.
        for message in (turn.question, *flat(r.messages for r in turn.rounds)):
            self.add(Item(message["role"], text_of(message), searchable=False))

    def read(self, ref: str) -> Item | None:
        """A text, or a whole turn behind a list of its parts."""
        if ref not in self.turns:
            return self.items.get(ref)
        parts = self.turns[ref]
        lines = [f"{ref_of(p.text)} {p.label}, {len(p.text)} characters" for p in parts]
        lines += [f"\n[{p.label}]\n{p.text}" for p in parts if p.label != "image"]
        return Item("a turn: its parts by ref, then in full", "\n".join(lines))

    def searchable(self, ref: str) -> tuple[list[Chunk], Index]:
        """All of it, or only what `ref` names."""
        if ref in self.turns or ref in self.items:
            parts = self.turns.get(ref) or [self.items[ref]]
            chunks = chunks_of(
                p._replace(text=readable(p.text)) for p in parts if p.label != "image"
            )
            return chunks, Index(chunk.text for chunk in chunks)
        new, self.unindexed = chunks_of(self.unindexed), []
        self.chunks += new
        self.index.add(chunk.text for chunk in new)
        return self.chunks, self.index
