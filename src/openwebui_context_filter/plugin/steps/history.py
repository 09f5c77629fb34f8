"""Ever smaller forms of the history, in the order in which its parts are given up."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from ..settings.settings import Settings
from .lead import write_lead
from .notes import write_notes
from .records import clipped, shortened, with_images_within
from .view import Event, Exchange, Memory, View
from .words import SHORT_TOKENS, Bounds


def falling(start: int, least: int) -> Iterator[int]:
    while start > least:
        yield start
        start = start * 2 // 3
    yield least


def with_questions_within(view: View, longest: int, settings: Settings) -> View:
    """The last question keeps its text, which outranks the rest of the history."""

    def within(each: Exchange) -> Exchange:
        question = with_images_within(each.question, longest, settings)
        if each is not view.exchanges[-1]:
            question = shortened(question, longest, settings)
        return each._replace(question=question)

    view = replace(view, exchanges=tuple(map(within, view.exchanges)))
    return write_lead(view, settings, Bounds(longest))


def without_outsized_replies(view: View, share: int, settings: Settings) -> View:
    """One reply that would not fit by itself must not take all before it with it."""
    cap = min(settings.window.tokens // 6, share // 2)

    def within(each: Exchange) -> Exchange:
        if each is view.exchanges[-1] or settings.ruler.within(each.replies, share):
            return each
        return each._replace(
            replies=[shortened(m, cap, settings) for m in each.replies]
        )

    return replace(view, exchanges=tuple(map(within, view.exchanges)))


def cut_points(view: View, share: int, settings: Settings) -> list[int]:
    """How many turns may go. They lie on a coarse grid, so that a cut holds for long."""
    third = settings.window.tokens // 3
    step = third if share > third else third // 2
    turns = ([e.turn.question, {"content": e.turn.answer}] for e in view.exchanges[:-1])
    weights = (min(settings.ruler.rough(turn), third) for turn in turns)
    cells = [total // step for total in accumulate(weights, initial=0)]
    edges = [n for n, (a, b) in enumerate(pairwise(cells), 1) if a != b]
    return sorted({*edges, len(cells) - 1} - {0})


def smaller_histories(view: View, share: int, settings: Settings) -> Iterator[View]:
    """`share` is the room for all but the last exchange and the pinned results."""
    yield view
    view = without_outsized_replies(view, share, settings)
    # Long old messages and images, since they rank below the replies.
    long = max(SHORT_TOKENS, share // 8)
    for longest in falling(share, long):
        yield with_questions_within(view, longest, settings)
    # Old turns. Their questions move to the leading record.
    shown = view
    for gone in cut_points(shown, share, settings):
        start, exchanges = shown.start + gone, shown.exchanges[gone:]
        view = write_notes(replace(shown, start=start, exchanges=exchanges), settings)
        yield with_questions_within(view, long, settings)
    for longest in falling(long, SHORT_TOKENS):
        yield (short := with_questions_within(view, longest, settings))
    # The middle of the summary, and the user's short messages.
    text = view.summary.text
    summary = view.summary._replace(text=clipped(text, share // 3, settings))
    view = replace(short, summary=summary, names=())
    for most in falling(share, 0):
        yield write_lead(view, settings, Bounds(SHORT_TOKENS, most))
    exchanges = tuple(each._replace(note="") for each in view.exchanges)
    bare = replace(view, summary=Memory(), exchanges=exchanges)
    yield write_lead(bare, settings, Bounds(0, 0)).told(Event.NO_ROOM_FOR_SUMMARY)
