"""The original texts of one branch by ref, and a full-text index over them."""

import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .messages import sendable, text_of
from .notes import quoted, subject
from .scrub import scrub
from .turns import Turn, calls_of, ref_of

RECALL_TOOL = "recall_context"
CHUNK = 1200
MOST_TERMS, MOST_HITS = 32, 300
# How much of a hit's score goes to the texts one, two and three places away: an answer
# often shares no word with the question that it follows.
NEIGHBOURS = (0.5, 0.3, 0.15)
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"  # Thai, kana, Han
UNSPACED_RUN = re.compile(f"([{UNSPACED}]+)")
JSON_ESCAPE = r"\\u[0-9a-fA-F]{4}"
QUERY_WORD = re.compile(r"[^\W_]+(?:[_./:-]+[^\W_]+)*")
RUSSIAN_ENDING = re.compile(
    "(?<=[а-я]{3})(?:(?:[аеияы]|ова)(?:ть|ла?|л[ио]|ет|ют|ем)|ит|ат|ят|ут|и?[яа](?:ми|х|м)"
    "|[иы](?:ми|х|м|й|е)|[ое](?:го|му|й|м|в|е|ю)|[аяи]я|[уюиь]ю|ии|[аеиоуыэюяьй])(?:ся|сь)?$"
)
STOP_WORDS = frozenset(
    """a about an and any are as at be been but by can could did do does for from had has
    have he her him his how i if in is it its me my of on or our s she so t than that the
    their them there they this to us was we were what when where which who why will with
    would you your а без бы был была были было в во вы где да для до же за и из или к как
    какая какие какой когда кто ли мы на не но о об он она они от по про с со то ты у что
    это я""".split()  # noqa: SIM905
)


class Item(NamedTuple):
    label: str
    text: str
    ref: str
    searchable: bool = True


class Chunk(NamedTuple):
    item: Item
    start: int
    end: int


def items_of(turn: Turn, status: re.Pattern[str]) -> Iterator[Item]:
    def item(label: str, text: str, searchable: bool = True) -> Item:
        return Item(label, text, ref_of(text), searchable)

    yield item("user", text_of(turn.question))
    for round_ in turn.rounds:
        text = text_of(round_[0])
        prose, blocks = scrub(text, status) if text else ("", [])
        for call in [block.call for block in blocks] + calls_of(round_):
            name = f"{quoted(call.name, 64)}({quoted(subject(call), 60)})"
            # Recall's own answers repeat the originals and would crowd them out.
            original = call.name != RECALL_TOOL
            yield item(f"arguments of {name}", call.arguments, original)
            yield item(f"result of {name}", call.result, original)
        yield item("assistant", prose)


def readable(item: Item) -> Item:
    """JSON often spells Russian or Chinese as \\u escapes, which no query would match."""
    if not re.search(JSON_ESCAPE * 2, item.text):
        return item
    text = re.sub(
        f"(?:{JSON_ESCAPE})+", lambda run: json.loads(f'"{run[0]}"'), item.text
    )
    text = sendable(text)
    return Item(f"{item.label}, unescaped", text, ref_of(text))


def indexable(text: str) -> str:
    """Scripts without spaces are indexed by character and found by pairs of them."""
    text = text.replace("\\n", " ")
    if text.isascii():
        return text
    pieces = UNSPACED_RUN.split(sendable(text))
    pieces[1::2] = map(" ".join, pieces[1::2])
    return " ".join(pieces).replace("ё", "е").replace("Ё", "Е")


def search_terms(query: str) -> list[str]:
    """The query as quoted FTS5 phrases, so that nothing in it is an operator."""
    terms = []
    pieces = UNSPACED_RUN.split(query.lower().replace("ё", "е"))
    for run in pieces[1::2]:
        pairs = [run[i : i + 2] for i in range(max(1, len(run) - 1))]
        terms += [f'"{" ".join(pair)}"' for pair in [run, *pairs]]
    words = QUERY_WORD.findall(" ".join(pieces[::2]))
    for word in [word for word in words if word not in STOP_WORDS] or words:
        if re.fullmatch("[а-я]{3,}|[\uac00-\ud7a3]+", word):
            terms.append(f'"{RUSSIAN_ENDING.sub("", word)}"*')
        else:
            terms += [f'"{part}"' for part in [word, *re.findall(r"[^\W_]{3,}", word)]]
    return list(dict.fromkeys(terms))[:MOST_TERMS]


def chunks_of(item: Item) -> Iterator[Chunk]:
    """Ends chunks between lines or words where it can."""
    text, start = item.text, 0
    while start < len(text):
        end = min(start + CHUNK, len(text))
        if end < len(text):
            edges = (text.rfind(edge, end - CHUNK // 3, end) for edge in "\n。 ,")
            end = next((edge + 1 for edge in edges if edge > 0), end)
        yield Chunk(item, start, end)
        start = end


class Archive:
    """Grows with the running turn. Its caller keeps it to one thread at a time."""

    def __init__(self, status: re.Pattern[str]) -> None:
        self.status = status
        self.items: dict[str, Item] = {}
        self.turns: dict[str, list[Item]] = {}
        self.chunks: list[Chunk] = []
        self.indexed = 0
        self.index: sqlite3.Connection | None = None

    def add(self, turn: Turn) -> None:
        items = [item for item in items_of(turn, self.status) if item.text]
        self.turns[ref_of(turn.key)] = items
        for item in items:
            if item.ref not in self.items and item.searchable:
                twin = readable(item)
                self.items[twin.ref] = twin
                self.chunks += chunks_of(twin)
            self.items.setdefault(item.ref, item)

    def text(self, ref: str) -> Item | None:
        """A text, or a whole turn behind a list of its parts."""
        if ref not in self.turns:
            return self.items.get(ref)
        items = self.turns[ref]
        lines = [f"{i.ref} {i.label}, {len(i.text)} characters" for i in items]
        lines += [f"\n[{item.label}]\n{item.text}" for item in items]
        return Item("a turn: its parts by ref, then in full", "\n".join(lines), ref)

    def search(self, query: str) -> list[int]:
        """Positions in `chunks`, the best first."""
        if self.index is None:
            self.index = sqlite3.connect(":memory:", check_same_thread=False)
            self.index.execute(
                "CREATE VIRTUAL TABLE chunk USING fts5"
                "(text, content='', tokenize='porter unicode61 remove_diacritics 2')"
            )
            # Merging segments would make indexing grow faster than the text.
            self.index.execute("INSERT INTO chunk(chunk, rank) VALUES ('automerge', 0)")
            self.index.execute(
                "INSERT INTO chunk(chunk, rank) VALUES ('crisismerge', 1000)"
            )
        new = enumerate(self.chunks[self.indexed :], self.indexed)
        rows = ((n, indexable(item.text[start:end])) for n, (item, start, end) in new)
        with self.index:
            self.index.executemany("INSERT INTO chunk(rowid, text) VALUES (?, ?)", rows)
        self.indexed = len(self.chunks)
        hits = self.index.execute(
            "SELECT rowid, -bm25(chunk) FROM chunk WHERE chunk MATCH ?"
            " ORDER BY 2 DESC LIMIT ?",
            (" OR ".join(search_terms(query)) or '""', MOST_HITS),
        ).fetchall()
        scores: dict[int, float] = defaultdict(float)
        for position, rank in hits or self.literal(query):
            score = rank**2  # so that a run of weak hits does not outweigh a strong one
            scores[position] += score
            for distance, share in enumerate(NEIGHBOURS, 1):
                for near in (position - distance, position + distance):
                    if self.is_dialogue(position) and self.is_dialogue(near):
                        scores[near] += score * share
        return sorted(scores, key=lambda position: -scores[position])

    def is_dialogue(self, position: int) -> bool:
        if not 0 <= position < len(self.chunks):
            return False
        item = self.chunks[position].item
        return item.label in ("user", "assistant") and len(item.text) <= CHUNK

    def literal(self, query: str) -> list[tuple[int, float]]:
        """Finds what is no word to the index: part of an identifier, or symbols."""
        needle = query.strip("\"'` ") or query
        found = (
            position
            for position, (item, start, end) in enumerate(self.chunks)
            if item.text.find(needle, start, end + len(needle) - 1) >= 0
        )
        return [(position, 1.0) for position, _ in zip(found, range(MOST_HITS))]
