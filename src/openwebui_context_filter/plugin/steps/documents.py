"""Documents that do not fit keep the passages that best answer the running question."""

from dataclasses import replace
from typing import NamedTuple

from ..chat.identity import ref_of
from ..chat.messages import text_of
from ..recall.index import Index, question_keywords, ranked, spans_of
from ..settings.settings import Settings
from .newest import newest_messages
from .room import comfortable, fits_easily, never_cut
from .sources import holders_of, sources_of, typed_question, with_sources
from .view import Event, Excerpts, Source, View

PASSAGE_CHARACTERS = 500
GAP_TOKENS, NOTICE_TOKENS = 10, 70
GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly, however many are taken
# Of each 15 passages: for the question, for the one before it, and from anywhere.
FOR_QUESTION, FOR_EARLIER, FOR_SAMPLE = 12, 2, 1


class Passage(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.body[self.start : self.end]


def excerpt_documents(view: View, settings: Settings) -> View:
    excerpts = view.excerpts or excerpts_to_fit(view, settings)
    if not excerpts:
        return view
    # The host repeats a document in each text part of a message. Once is enough.
    unused, notice = dict(excerpts.texts), notice_of(excerpts, settings)
    is_told = any(notice in text_of(message) for message in holders_of(view))

    def excerpt(source: Source) -> str:
        if source not in excerpts.texts:
            return source.text
        is_first = len(unused) == len(excerpts.texts) and not is_told
        return (notice if is_first else "") + unused.pop(source, "")

    view = with_sources(replace(view, excerpts=excerpts), excerpt, settings)
    return view.told(Event.DOCUMENT_PERCENT_SHOWN, excerpts.percent_shown)


def notice_of(excerpts: Excerpts, settings: Settings) -> str:
    rest = " recall_context searches and reads the rest."
    return (
        f"[This text is too long for the context, so only about {excerpts.percent_shown}%"
        " of it is shown, in passages. Say so if the answer may lie elsewhere."
        f"{rest if settings.has_recall_tool else ''}]\n"
    )


def excerpts_to_fit(view: View, settings: Settings) -> Excerpts | None:
    """An assumed window may be far too small, so it cuts no document."""
    sources = sources_of(view, settings) if settings.window.cuts_documents else []
    if not sources or fits_easily(view, settings):
        return None
    if (room := document_room(view, settings)) <= 0:
        return None
    chosen: dict[Source, list[Passage]] = {source: [] for source in sources}
    room -= NOTICE_TOKENS
    for passage in wanted_passages(view, sources, settings):
        room -= settings.ruler.count(passage.text) + GAP_TOKENS
        if not chosen[passage.source]:
            room -= settings.ruler.count(passage.source.opening) + 2 * GAP_TOKENS
        if room < 0:
            break
        chosen[passage.source].append(passage)
    shown = sum(len(passage.text) for own in chosen.values() for passage in own)
    percent = 100 * shown // sum(len(source.body) for source in sources)
    texts = {source: excerpt_of(own, settings) for source, own in chosen.items()}
    return Excerpts(texts, max(1, percent))


def document_room(view: View, settings: Settings) -> int:
    """The tokens to cut the documents to, or 0 if they can stay whole."""
    ruler, limit = settings.ruler, comfortable(settings)
    bare = with_sources(view, lambda source: "", settings)
    free = limit - ruler.size(never_cut(bare, settings), limit)
    others = ruler.size(bare.past + bare.loop, free)
    newest = min(ruler.size(newest_messages(bare), free), free // 3)
    if ruler.within(never_cut(view, settings), limit - min(others, newest + free // 8)):
        return 0
    for_tools = free // 6 if settings.has_tools else 0
    # Where even the rest passes the margin, a little of the documents is still shown.
    least = (settings.window.tokens - limit + free) // 4
    return max(least, free - min(others, free // 3) - for_tools)


def wanted_passages(
    view: View, sources: list[Source], settings: Settings
) -> list[Passage]:
    """Mostly matches for the question; some for the one before, which it may follow up;
    and an even sample, which is all there is for a question with no keywords."""
    spans = ((s, spans_of(s.body, PASSAGE_CHARACTERS)) for s in sources)
    passages = [Passage(source, *span) for source, own in spans for span in own]
    places = range(len(passages))
    if sources[0].opening:
        sample = sorted(places[:-1], key=lambda place: place * GOLDEN_RATIO % 1)
        orders = [([*sample[:1], places[-1], *sample[1:]], FOR_SAMPLE)]
    else:  # a thread, whose end matters most
        orders = [(list(reversed(places)), FOR_QUESTION)]
    if not settings.is_oversize:
        index = Index(passage.text for passage in passages)
        asked = question_keywords(typed_question(view, settings))
        before = (question_keywords(turn.words) for turn in view.finished[:-4:-1])
        earlier = next(filter(None, before), [])
        for terms, share in ((asked, FOR_QUESTION), (earlier, FOR_EARLIER)):
            orders.append((ranked(index.scores(terms), places.__contains__), share))
    merged = sorted(
        (rank / share, place)
        for order, share in orders
        for rank, place in enumerate(order, 1)
    )
    return [passages[place] for place in dict.fromkeys(place for _, place in merged)]


def excerpt_of(passages: list[Passage], settings: Settings) -> str:
    """In the document's order. The tags stay whole, so that citations work."""
    if not passages:
        return ""
    source, position = passages[0].source, 0
    pieces, ref = [source.opening], f" ref={ref_of(source.body)}"
    end = Passage(source, len(source.body), len(source.body))
    for passage in [*sorted(passages, key=lambda each: each.start), end]:
        if passage.start > position:
            where = f"{ref} offset={position}" if settings.has_recall_tool else ""
            pieces.append(f"\n[…{where}]\n")
            ref = ""
        pieces.append(passage.text)
        position = passage.end
    return "".join([*pieces, source.closing])
