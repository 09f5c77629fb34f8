"""The claim of the documents. Those that do not fit keep the passages that best answer
the running question."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ..chat.documents import Source
from ..chat.messages import Message
from ..chat.tables import table_of
from ..recall.index import Index, question_keywords, ranked, spans_of
from ..render.text import fair_cap
from ..select.selection import Selection, Span

PASSAGE_CHARACTERS = 500
GAP_TOKENS, NOTICE_TOKENS, TABLE_PASSAGES = 10, 70, 12
GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly, however many are taken
Passage = tuple[Source, Span]


def document_messages(chosen: Selection) -> list[Message]:
    return [{"content": source.text} for source in chosen.chat.documents]


def shrink_documents(chosen: Selection, grant: int) -> Selection:
    ruler, spans = chosen.settings.ruler, dict[Source, list[Span]]()
    grant -= NOTICE_TOKENS
    for source, (start, end) in dict.fromkeys(wanted_passages(chosen, grant)):
        own = spans.get(source, [])
        if any(a <= start and end <= b for a, b in own[:1]):
            continue
        frame = 0 if source in spans else ruler.count(source.opening) + 4 * GAP_TOKENS
        grant -= ruler.count(source.body[start:end]) + GAP_TOKENS + frame
        if grant < 0:
            break
        spans[source] = [*own, (start, end)]
    return replace(chosen, passages=spans)


def wanted_passages(chosen: Selection, grant: int) -> Iterator[Passage]:
    """Each file's own share, then the matches, then an even sample, which is all there is
    for a question with no keywords. A table gets little more than its matches."""
    sources = chosen.chat.documents
    yield from openings(sources, grant // 2, chosen)
    passages = [
        (s, span) for s in sources for span in spans_of(s.body, PASSAGE_CHARACTERS)
    ]
    places, tables = range(len(passages)), set(filter(table_of, sources))
    sample = sorted(
        places, key=lambda place: (place + 1) % len(places) * GOLDEN_RATIO % 1
    )
    ending = [place for place in reversed(places) if not passages[place][0].opening]
    order = [*ending[: grant // 300], *matching(passages, chosen), *ending, *sample]
    taken = Counter[Source]()
    for source, span in map(passages.__getitem__, dict.fromkeys(order)):
        taken[source] += 1
        if source not in tables or taken[source] <= TABLE_PASSAGES:
            yield source, span


def openings(
    sources: list[Source], tokens: int, chosen: Selection
) -> Iterator[Passage]:
    """A file whose equal share holds it is whole. Of another, its start or its header."""
    ruler = chosen.settings.ruler
    sizes = [ruler.count(source.text, tokens) + 5 * GAP_TOKENS for source in sources]
    share = fair_cap(sizes, tokens)
    for source, size in zip(sources, sizes) if share > 3 * GAP_TOKENS else ():
        table = table_of(source)
        start = ruler.start_of(source.body[:PASSAGE_CHARACTERS], share - 7 * GAP_TOKENS)
        end = table.header_end if table else len(start)
        yield source, (0, len(source.body) if size <= share else end)


def matching(passages: list[Passage], chosen: Selection) -> list[int]:
    """The question before counts too, since this one may follow it up."""
    if chosen.settings.is_oversize:
        return []
    index = Index(source.body[start:end] for source, (start, end) in passages)
    before = (question_keywords(turn.words) for turn in chosen.chat.finished[:-4:-1])
    earlier = index.scores(next(filter(None, before), []))
    now = index.scores(question_keywords(chosen.chat.asked))
    scores = {n: now.get(n, 0) + earlier.get(n, 0) / 2 for n in now | earlier}
    return ranked(scores, range(len(passages)).__contains__)
