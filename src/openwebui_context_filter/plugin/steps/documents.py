"""Documents that do not fit keep the passages that best answer the running question."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from ..chat.identity import ref_of
from ..recall.index import Index, question_keywords, ranked, spans_of
from ..settings.settings import Settings
from .newest import newest_messages
from .room import comfortable, fits_easily, fixed_messages
from .sources import Source, sources_of, typed_question, with_sources
from .view import Event, Excerpts, View
from .words import words_of

PASSAGE_CHARACTERS = 500
GAP_TOKENS, NOTICE_TOKENS = 10, 70
GOLDEN_RATIO = 0.6180339887


class Passage(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.body[self.start : self.end]


def excerpt_documents(view: View, settings: Settings) -> View:
    """An assumed window may be far too small, so it cuts no document."""
    if (
        not view.excerpts
        and settings.window.is_known
        and not fits_easily(view, settings)
    ):
        if (sources := sources_of(view, settings)) and (
            room := document_room(view, settings)
        ) > 0:
            view = replace(
                view, excerpts=chosen_excerpts(view, sources, room, settings)
            )
    if not view.excerpts:
        return view
    texts, percent = view.excerpts
    # The host repeats a document in each text part of a message. Once is enough.
    unused = dict(texts)

    def excerpt(source: Source) -> str:
        return unused.pop(source.text, "") if source.text in texts else source.text

    return with_sources(view, excerpt, settings).told(
        Event.DOCUMENT_PERCENT_SHOWN, percent
    )


def document_room(view: View, settings: Settings) -> int:
    """The tokens to cut the documents to, or 0 if they can stay whole."""
    ruler, limit = settings.ruler, comfortable(settings)
    bare = with_sources(view, lambda source: "", settings)
    free = limit - ruler.size(
        fixed_messages(bare, settings) + [bare.last_remark or {}], limit
    )
    others = ruler.size(bare.past + bare.loop, free)
    newest = min(ruler.size(newest_messages(bare), free), free // 3)
    whole = fixed_messages(view, settings) + [view.last_remark or {}]
    if ruler.within(whole, limit - min(others, newest + free // 8)):
        return 0
    # Where even the rest passes the margin, a little of the documents is still shown.
    least = (settings.window.tokens - limit + free) // 4
    return max(
        least if free < least else 0,
        free - min(others, free // 3) - settings.has_tools * free // 6,
    )


def wanted_order(view: View, passages: list[Passage], settings: Settings) -> list[int]:
    """Mostly matches for the question; some for the one before, which it may follow up;
    and an even sample, which is all there is for a question with no keywords."""
    count = len(passages)
    spread = sorted(
        range(count), key=lambda n: (n * GOLDEN_RATIO % 1) * (n < count - 1)
    )
    if not passages[0].source.opening:  # a thread, whose end matters most
        orders = [(list(reversed(range(count))), 12)]
    else:
        orders = [(spread, 1)]
    if not settings.is_oversize:
        index = Index(passage.text for passage in passages)
        earlier = map(question_keywords, map(words_of, reversed(view.finished[-3:])))
        asked = question_keywords(typed_question(view, settings))
        for terms, weight in ((asked, 12), (next(filter(None, earlier), []), 2)):
            orders.append(
                (ranked(index.scores(terms), lambda n: 0 <= n < count), weight)
            )
    places = (
        (place / weight, -weight, n)
        for order, weight in orders
        for place, n in enumerate(order, 1)
    )
    return list(dict.fromkeys(n for _, _, n in sorted(places)))


def chosen_excerpts(
    view: View, sources: list[Source], room: int, settings: Settings
) -> Excerpts:
    ruler = settings.ruler
    passages = [
        Passage(s, *span)
        for s in sources
        for span in spans_of(s.body, PASSAGE_CHARACTERS)
    ]
    chosen: dict[Source, list[Passage]] = defaultdict(list)
    room -= NOTICE_TOKENS
    for position in wanted_order(view, passages, settings) if passages else ():
        passage = passages[position]
        room -= ruler.count(passage.text) + GAP_TOKENS
        if passage.source not in chosen:
            room -= ruler.count(passage.source.opening) + 2 * GAP_TOKENS
        if room < 0:
            break
        chosen[passage.source].append(passage)
    shown = sum(p.end - p.start for own in chosen.values() for p in own)
    percent = max(1, 100 * shown // max(1, sum(len(source.body) for source in sources)))
    excerpts = {
        s.text: excerpt_of(s, sorted(chosen[s], key=lambda p: p.start), settings)
        for s in sources
    }
    rest = " recall_context searches and reads the rest." * settings.has_recall_tool
    notice = (
        f"[This text is too long for the context, so only about {percent}% of it is shown,"
        f" in passages. Say so if the answer may lie elsewhere.{rest}]\n"
    )
    excerpts[sources[0].text] = notice + excerpts[sources[0].text]
    return Excerpts(excerpts, percent)


def excerpt_of(source: Source, passages: list[Passage], settings: Settings) -> str:
    """The tags stay whole, so that citations work."""
    if not passages:
        return ""
    pieces, position = [source.opening], 0
    ref = f" ref={ref_of(source.body)}" if settings.has_recall_tool else ""
    for passage in [*passages, Passage(source, len(source.body), len(source.body))]:
        if passage.start > position:
            offset = f" offset={position}" * settings.has_recall_tool
            pieces.append(f"\n[…{ref}{offset}]\n")
            ref = ""
        pieces.append(passage.text)
        position = passage.end
    return "".join([*pieces, source.closing])
