"""The answer to a search: the best matches that the request does not show."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from ..chat.identity import ref_of
from ..chat.tokens import CL100K
from .archive import Archive, Chunk
from .index import MOST_HITS, keywords, ranked

SEARCH_TOKENS, HEADER_TOKENS = 2000, 35
ALIKE = 0.8  # the share of two texts' words that both have
MOST_COMPARED = 300  # matches that are checked against the request and each other
MOST_PLACES = 8


class Hit(NamedTuple):
    """`turns` are all those in which it, or a text much like it, stands."""

    position: int
    chunk: Chunk
    turns: frozenset[int]


class Found(NamedTuple):
    text: str
    matches: int = 0


def literal_scores(chunks: list[Chunk], query: str) -> dict[int, float]:
    """Finds what is no word to the index: part of an identifier, or symbols."""
    needle = query.strip("\"'` ") or query
    found = (
        position
        for position, (item, start, end) in enumerate(chunks)
        if item.text.find(needle, start, end + len(needle) - 1) >= 0
    )
    return dict.fromkeys(islice(found, MOST_HITS), 1.0)


def distinct_hits(hits: list[Hit]) -> list[Hit]:
    """Of versions of one text, the newest stands for all."""
    kept: list[tuple[Hit, set[str]]] = []
    for hit in hits:
        words = set(hit.chunk.text.split())
        for place, (other, its) in enumerate(kept[:40]):
            if len(words & its) > ALIKE * len(words | its) and hit.turns != other.turns:
                newer = max(other, hit, key=lambda each: max(each.turns))
                kept[place] = newer._replace(turns=hit.turns | other.turns), its
                break
        else:
            kept.append((hit, words))
    return [hit for hit, _ in kept]


def turn_words(turns: frozenset[int] | set[int]) -> str:
    numbers = sorted(turns, reverse=True)[:MOST_PLACES]
    return f"turn{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def written(hits: list[Hit]) -> Iterator[str]:
    """The newest turn first, and each turn's hits in their order."""
    ordered = sorted(hits, key=lambda hit: (-max(hit.turns), hit.position))
    for turn, group in groupby(ordered, lambda hit: max(hit.turns)):
        yield f"[turn {turn}]\n" if turn else ""
        for _, chunk, turns in group:
            (item, start, end), where = chunk, chunk.item.label
            if others := turns - {turn}:
                where += f"; also in {turn_words(others)}"
            if not chunk.is_short_message:
                where += f"; ref={ref_of(item.text)}"
                where += f" offset={start}" if end - start < len(item.text) else ""
            yield f"{where}: {chunk.text}\n"


def search(archive: Archive, ref: str, query: str, offset: int, shown: str) -> Found:
    """With no text if nothing matches."""
    chunks, index = archive.searchable(ref)
    if not (scores := index.scores(keywords(query)) or literal_scores(chunks, query)):
        return Found("")
    short = {n for n, chunk in enumerate(chunks) if chunk.is_short_message}
    order = ranked(scores, short.__contains__)[: offset + MOST_COMPARED]
    hits = [Hit(n, chunks[n], archive.turns_of(chunks[n].item)) for n in order]
    fresh = [hit for hit in hits if hit.chunk.text not in shown]
    if not any(hit.position in scores for hit in fresh):
        turns = {turn for hit in hits if hit.position in scores for turn in hit.turns}
        where = f", in {turn_words(turns)}" if max(turns) else ""
        whole = f" To read that whole turn, give ref={archive.refs[max(turns)]}."
        return Found(
            f"Every match is in the chat above{where}.{whole if where else ''}"
        )
    fresh = distinct_hits(fresh)
    if offset >= len(fresh):
        return Found("No more matches. Try other keywords.")
    end, budget = offset + 1, SEARCH_TOKENS - HEADER_TOKENS
    while (
        fresh[end:]
        and sum(map(CL100K.count, written(fresh[offset : end + 1]))) <= budget
    ):
        end += 1
    rest = f"; for more, repeat the query with offset={end}" if fresh[end:] else ""
    header = f"[Matches {offset + 1}-{end} of {len(fresh)}, the newest first{rest}]\n"
    text = CL100K.start_of("".join(written(fresh[offset:end])), budget + 5)
    return Found(header + text, end - offset)
