"""Fit: what stays of a request that would not fit the model's window. System text and
the running message are never cut; `CLAIMS` lists the rest, the most needed first."""

from dataclasses import replace

from ..chat.messages import flat, media_of, text_of
from ..settings.settings import Settings
from .history import smaller_histories
from .loop import cut_loop
from .matches import room_for_matches
from .newest import last_exchange, newest_messages, shrink_newest
from .notes import write_notes
from .pins import calls_within, pin_candidates
from .records import with_images_within
from .retain import keeping
from .room import Room, everything, fits_easily, fixed_messages, room_of
from .view import Event, View
from .words import write_lead

LEAD_TOKENS = 60  # the leading record, when it only says that turns are left out


def keep_newest(view: View, room: Room, settings: Settings) -> View:
    """Whole if they can be. If they never could, half the room is enough to show their
    head and tail, and later rounds need no new cut."""
    ruler = settings.ruler
    pins = flat(call.messages for call in pin_candidates(view, settings))
    words = [{"content": text_of(turn.question)} for turn in view.finished[:-1][:100]]
    others = min(ruler.size(pins, room.most), room.most // 5)
    others += min(2 * ruler.size(words, room.most), room.most // 16)
    limit = (
        room.most
        - others
        - LEAD_TOKENS * (len(view.finished) > 1 or len(view.rounds) > 1)
    )
    needed = ruler.size(newest_messages(view), room.most)
    if needed <= limit:
        return view
    return shrink_newest(view, limit, 1 if needed <= room.most else 0.46, settings)


def keep_pinned(view: View, room: Room, settings: Settings) -> View:
    free = room.most - settings.ruler.size(newest_messages(view))
    if Event.TEXTS_SHORTENED in view.events:
        free = min(free, room.most // 5)
    pinned = tuple(calls_within(view.pinned, free, settings))
    return (
        view
        if pinned == view.pinned
        else write_lead(replace(view, pinned=pinned), settings)
    )


def keep_history(view: View, room: Room, settings: Settings) -> View:
    """The user's earlier words, the summary and recent replies. They yield to the
    running turn's rounds, down to a share that is worth more than old results are."""
    ruler = settings.ruler
    pins = flat(call.messages for call in view.pinned)
    free = max(0, room.usual - ruler.size(newest_messages(view) + pins))
    older = ruler.size(flat(round_.messages for round_ in view.rounds[:-1]), free)
    share = min(
        free, max(min(settings.window.tokens // 3, room.usual // 2), free - older)
    )
    share -= room_for_matches(settings, share // 3)
    share -= share % max(1, room.usual // 32)
    granted = last_exchange(view) + flat(round_.messages for round_ in view.lead.rounds)
    limit = share + ruler.size(granted)
    for smaller in smaller_histories(view, share, settings):
        if ruler.within(smaller.past, limit):
            break
    lost = len(flat(map(media_of, view.past))) - len(flat(map(media_of, smaller.past)))
    before = view.events.get(Event.OLD_IMAGES_LEFT_OUT, 0)
    return smaller.told(Event.OLD_IMAGES_LEFT_OUT, before + lost)


def keep_older_rounds(view: View, room: Room, settings: Settings) -> View:
    limit = room.usual - settings.ruler.size(
        [*view.past, *view.found, {"content": view.postscript}]
    )
    if len(view.rounds) < 2 or settings.ruler.within(view.loop, limit):
        return view
    return cut_loop(view, limit, settings)


CLAIMS = (keep_newest, keep_pinned, keep_history, keep_older_rounds)


def with_images_that_fit(view: View, settings: Settings) -> View:
    """A running message whose images pass the window by themselves keeps the newest."""
    images, ruler = media_of(view.question), settings.lenient_ruler
    if len(images) < 2 or ruler.within(
        fixed_messages(view, settings), settings.window.tokens
    ):
        return view
    wordy = replace(view, question={"content": text_of(view.question)})
    free = max(room_of(wordy, settings).usual * 3 // 4, ruler.image(images[-1]))
    question = with_images_within(view.question, free, settings)
    lost = (
        len(images)
        - len(media_of(question))
        + view.events.get(Event.IMAGES_LEFT_OUT, 0)
    )
    return replace(view, question=question).told(Event.IMAGES_LEFT_OUT, lost)


def without_old_calls(view: View, settings: Settings) -> View:
    """They have the last claim of all. The pinned among them move to the lead."""
    if not view.kept:
        return view
    return write_lead(
        write_notes(keeping(view, frozenset(), settings), settings), settings
    )


def fit(view: View, settings: Settings) -> View:
    if fits_easily(view, settings):
        return view
    view = with_images_that_fit(view, settings)
    room, window = room_of(view, settings), settings.window.tokens

    def has_room(candidate: View) -> bool:
        return settings.ruler.within(
            candidate.past + candidate.found + candidate.loop, room.most
        )

    if room.most and has_room(view):
        return view
    cut = without_old_calls(view, settings)
    if not has_room(cut):
        for keep in CLAIMS:
            cut = keep(cut, room, settings)
    # A cut is made only if it helps: it must save something, and end within the window.
    after = settings.lenient_ruler.size(everything(cut, settings), window)
    if after > window:
        return (
            view
            if settings.lenient_ruler.within(everything(view, settings), window)
            else view.told(Event.TOO_LARGE)
        )
    return (
        view
        if settings.lenient_ruler.within(everything(view, settings), after)
        else cut.told(Event.CUT_TO_FIT)
    )
