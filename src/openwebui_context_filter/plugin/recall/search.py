"""The answer to a search: the best matches that the request does not show."""

import re
from collections.abc import Iterator
from itertools import islice

from ..chat.identity import ref_of
from ..chat.messages import flat
from ..chat.tokens import CL100K
from .archive import Chunk
from .index import MOST_HITS, Index, keywords, ranked

SEARCH_TOKENS, HEADER_TOKENS = 2000, 30
EXCERPT_CHARACTERS, NEAR_CHARACTERS = 900, 150
ALIKE = 0.9  # the share of two texts' words that both have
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


def densest_place(text: str, query: str) -> int:
    """Where the query's rarer words stand closest together."""
    stems = [term.rstrip("*")[: max(5, len(term) - 3)] for term in keywords(query)]
    needles = map(re.escape, [query.lower(), *stems])
    places = [[m.start() for m in re.finditer(n, text.lower())][:20] for n in needles]

    def weight(middle: int) -> float:
        near = range(middle - EXCERPT_CHARACTERS // 4, middle + EXCERPT_CHARACTERS // 4)
        return sum(1 / len(own) for own in places if any(p in near for p in own))

    return max(flat(places), key=weight, default=len(text) // 2)


def centred(chunk: Chunk, query: str) -> Chunk:
    """An excerpt around the match, of whole lines where their ends are near."""
    text = chunk.item.text
    if len(chunk.text) == len(text):
        return chunk
    start = chunk.start + densest_place(chunk.text, query) - EXCERPT_CHARACTERS // 2
    start = max(0, min(start, len(text) - EXCERPT_CHARACTERS))
    end = min(len(text), start + EXCERPT_CHARACTERS)
    line_start = text.rfind("\n", max(0, start - NEAR_CHARACTERS), start) + 1
    line_end = text.find("\n", end, end + NEAR_CHARACTERS)
    return Chunk(chunk.item, line_start or start, max(line_end, end))


def are_alike(words: set[str], other: set[str]) -> bool:
    fewer, more = sorted((len(words), len(other)))
    if fewer <= ALIKE * more:
        return False
    common = len(words & other)
    return common > ALIKE * (fewer + more - common)


def news(chunks: list[Chunk], order: list[int], shown: str) -> Iterator[int]:
    """Leaves out what the model has already, and what nearly repeats a better match."""
    better: list[set[str]] = []
    for position in order[:MOST_COMPARED]:
        text = chunks[position].text
        words = set(text.split())
        repeats = (are_alike(words, other) for other in better[:40])
        if text not in shown and not any(repeats):
            better.append(words)
            yield position
    yield from order[MOST_COMPARED:]


def hit(chunks: list[Chunk]) -> str:
    """One excerpt, or short messages that follow each other."""
    item, start, end = chunks[0]
    if len(chunks) > 1:
        lines = (f"{chunk.item.label}: {chunk.text}\n" for chunk in chunks)
        return f"[ref={item.turn}]\n{''.join(lines)}"
    where = f" offset={start}" if end - start < len(item.text) else ""
    return f"[{item.label}; ref={ref_of(item.text)}{where}]\n{chunks[0].text}\n"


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
    rest = f"; for more, repeat the query with offset={end}" if fresh[end:] else ""
    header = f"[Matches {offset + 1}-{end} of {len(fresh)}, best first{rest}]\n"
    return header + CL100K.start_of("".join(hits_of(taken)), budget + 5)
