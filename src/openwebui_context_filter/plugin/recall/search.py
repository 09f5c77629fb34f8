"""The answer to a search: the best matches that the request does not show."""

import re
from collections.abc import Iterator
from itertools import islice

from ..chat.identity import ref_of
from ..chat.tokens import CL100K
from .archive import Chunk
from .index import MOST_HITS, Index, keywords, ranked

SEARCH_TOKENS, HEADER_TOKENS = 2000, 30
EXCERPT_CHARACTERS = 900
MOST_COMPARED = 300  # matches that are checked against the request and each other


def literal_scores(chunks: list[Chunk], query: str) -> dict[int, float]:
    """Finds what is no word to the index: part of an identifier, or symbols."""
    needle = query.strip("\"'` ") or query
    found = (
        position
        for position, (item, start, end) in enumerate(chunks)
        if item.text.find(needle, start, end + len(needle) - 1) >= 0
    )
    return dict.fromkeys(islice(found, MOST_HITS), 1.0)


def centred(chunk: Chunk, query: str) -> Chunk:
    """Around the place where the query's rarer words stand closest together."""
    item, start, end = chunk
    if end - start == len(item.text):
        return chunk
    text, half = chunk.text.lower(), EXCERPT_CHARACTERS // 2
    stems = [t.rstrip("*")[: max(5, len(t) - 3)] for t in keywords(query)]
    places = [
        [m.start() for m in re.finditer(re.escape(s), text)][:20]
        for s in [query.lower(), *stems]
    ]

    def weight(middle: int) -> float:
        return sum(
            1 / len(own)
            for own in places
            if any(abs(p - middle) < half // 2 for p in own)
        )

    middle = start + max((p for own in places for p in own), key=weight, default=half)
    start = max(0, min(middle - half, len(item.text) - EXCERPT_CHARACTERS))
    line = item.text.rfind("\n", max(0, start - 150), start)
    line_end = item.text.find(
        "\n", start + EXCERPT_CHARACTERS, start + EXCERPT_CHARACTERS + 150
    )
    end = line_end if line_end > 0 else min(len(item.text), start + EXCERPT_CHARACTERS)
    return Chunk(item, line + 1 if line >= 0 else start, end)


def news(chunks: list[Chunk], order: list[int], shown: str) -> Iterator[int]:
    """Leaves out what the model has already, and what nearly repeats a better match."""
    better: list[set[str]] = []
    for position in order[:MOST_COMPARED]:
        text = chunks[position].text
        words = set(text.split())
        if text not in shown and not any(
            10 * len(words & o) > 9 * len(words | o) for o in better[:40]
        ):
            better.append(words)
            yield position
    yield from order[MOST_COMPARED:]


def hit(chunks: list[Chunk]) -> str:
    """One excerpt, or short messages that follow each other."""
    item, start, end = chunks[0]
    if len(chunks) == 1:
        where = f" offset={start}" * (end - start < len(item.text))
        return f"[{item.label}; ref={ref_of(item.text)}{where}]\n{chunks[0].text}\n"
    return f"[ref={item.turn}]\n" + "".join(
        f"{c.item.label}: {c.text}\n" for c in chunks
    )


def hits_of(taken: dict[int, Chunk]) -> list[str]:
    """In the order of `taken`, which is the best first."""
    groups: list[list[int]] = []
    for position in sorted(taken):
        before = taken.get(position - 1)
        if before and before.is_short_message and taken[position].is_short_message:
            groups[-1].append(position)
        else:
            groups.append([position])
    places = {position: place for place, position in enumerate(taken)}
    groups.sort(key=lambda group: min(map(places.__getitem__, group)))
    return [hit([taken[position] for position in group]) for group in groups]


def overlaps(chunk: Chunk, other: Chunk) -> bool:
    return (
        chunk.item is other.item
        and abs(chunk.start - other.start) < EXCERPT_CHARACTERS // 3
    )


def search(
    chunks: list[Chunk], index: Index, query: str, offset: int, shown: str
) -> str:
    """Empty if nothing matches."""
    if not (scores := index.scores(keywords(query)) or literal_scores(chunks, query)):
        return ""
    short = {n for n, chunk in enumerate(chunks) if chunk.is_short_message}
    if not (fresh := list(news(chunks, ranked(scores, short.__contains__), shown))):
        return "Every match is already in the chat above. Try other keywords."
    if offset >= len(fresh):
        return "No more matches. Try other keywords."
    taken: dict[int, Chunk] = {}
    end, budget = offset, SEARCH_TOKENS - HEADER_TOKENS
    for position in fresh[offset:]:
        chunk = centred(chunks[position], query)
        if not any(overlaps(chunk, other) for other in taken.values()):
            if (
                taken
                and sum(map(CL100K.count, hits_of(taken | {position: chunk}))) > budget
            ):
                break
            taken[position] = chunk
        end += 1
    rest = f"; for more, repeat the query with offset={end}" * (end < len(fresh))
    header = f"[Matches {offset + 1}-{end} of {len(fresh)}, best first{rest}]\n"
    return header + CL100K.start_of("".join(hits_of(taken)), budget + 5)
