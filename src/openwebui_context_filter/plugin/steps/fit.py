"""Fit: what stays of a request that would not fit the model's window. System text and
the running message are never cut; `CLAIMS` lists the rest, the most needed first."""

from dataclasses import replace

from ..chat.messages import flat, media_of, text_of
from ..settings.settings import Settings
from .history import smaller_histories
from .lead import write_lead
from .loop import cut_loop
from .matches import room_for_matches
from .newest import last_exchange, newest_messages, shrink_newest
from .notes import write_notes
from .pins import calls_within, pin_candidates
from .records import MARKER_TOKENS, with_images_within
from .retain import keeping
from .room import Room, everything, fits_easily, fixed_messages, room_of
from .view import Event, View

LEAD_TOKENS = 60  # the leading record, when it only says that turns are left out
# Of the room, for the ends of what could never be whole. Later rounds then need no new cut.
OUTSIZED_SHARE = 0.46


def keep_newest(view: View, room: Room, settings: Settings) -> View:
    """Whole if they can be, beside a little room for pinned results and the user's words."""
    ruler, most = settings.ruler, room.most
    pins = flat(call.messages for call in pin_candidates(view, settings))
    words = [{"content": text_of(turn.question)} for turn in view.finished[:-1][:100]]
    limit = most - min(ruler.size(pins, most), most // 5)
    limit -= min(2 * ruler.size(words, most), most // 16)
    if len(view.finished) > 1 or room.older:
        limit -= LEAD_TOKENS
    needed = ruler.size(newest_messages(view), most)
    if needed <= limit:
        return view
    return shrink_newest(view, limit, 1 if needed <= most else OUTSIZED_SHARE, settings)


def keep_pinned(view: View, room: Room, settings: Settings) -> View:
    free = room.most - settings.ruler.size(newest_messages(view))
    if Event.TEXTS_SHORTENED in view.events:
        free = min(free, room.most // 5)
    pinned = tuple(calls_within(view.pinned, free, settings))
    return write_lead(replace(view, pinned=pinned), settings) if view.pinned else view


def keep_history(view: View, room: Room, settings: Settings) -> View:
    """The user's earlier words, the summary and recent replies. They yield to the
    running turn's rounds, down to a share that is worth more than old results are."""
    ruler = settings.ruler
    pins = flat(call.messages for call in view.pinned)
    free = max(0, room.usual - ruler.size(newest_messages(view) + pins))
    least = min(settings.window.tokens // 3, room.usual // 2)
    share = min(free, max(least, free - room.older))
    share -= room_for_matches(settings, share // 3)
    share -= share % max(1, room.usual // 32)
    granted = last_exchange(view) + flat(round_.messages for round_ in view.lead.rounds)
    limit = share + ruler.size(granted)
    for smaller in smaller_histories(view, share, settings):
        if ruler.within(smaller.past, limit):
            break
    lost = len(flat(map(media_of, view.past))) - len(flat(map(media_of, smaller.past)))
    return smaller.told(
        Event.OLD_IMAGES_LEFT_OUT, view.events.get(Event.OLD_IMAGES_LEFT_OUT, 0) + lost
    )


def keep_older_rounds(view: View, room: Room, settings: Settings) -> View:
    ruler, rest = settings.ruler, [
        *view.past,
        *view.found,
        {"content": view.postscript},
    ]
    limit = room.usual - ruler.size(rest)
    if not room.older or ruler.within(view.rounds[-1].messages, limit - room.older):
        return view
    return cut_loop(view, limit, settings, is_window=True)


CLAIMS = (keep_newest, keep_pinned, keep_history, keep_older_rounds)


def with_images_that_fit(view: View, settings: Settings) -> View:
    """A running message whose images pass the window by themselves keeps the newest."""
    images, ruler = media_of(view.question), settings.lenient_ruler
    fixed = fixed_messages(view, settings)
    if len(images) < 2 or ruler.within(fixed, settings.window.tokens):
        return view
    wordy = replace(view, question={"content": text_of(view.question)})
    free = max(room_of(wordy, settings).usual * 3 // 4, ruler.image(images[-1]))
    question = with_images_within(view.question, free, settings)
    lost = len(images) - len(media_of(question))
    return replace(view, question=question).also(Event.IMAGES_LEFT_OUT, lost)


def without_old_calls(view: View, settings: Settings) -> View:
    """They have the last claim of all. The pinned among them move to the lead."""
    if not view.kept:
        return view
    noted = write_notes(keeping(view, frozenset(), settings), settings)
    return write_lead(noted, settings)


def has_room(view: View, room: Room, settings: Settings) -> bool:
    newest = view.rounds[-1].messages if view.rounds else []
    free = room.most - room.older
    return free > 0 and settings.ruler.within(view.past + view.found + newest, free)


def if_it_helps(cut: View, whole: View, settings: Settings) -> View:
    """A cut must end within the window, and save more than its markers cost."""
    ruler, window = settings.lenient_ruler, settings.window.tokens
    after = ruler.size(everything(cut, settings), window)
    if ruler.within(everything(whole, settings), min(window, after + MARKER_TOKENS)):
        return whole
    return (
        cut.told(Event.CUT_TO_FIT) if after <= window else whole.told(Event.TOO_LARGE)
    )


def fit(view: View, settings: Settings) -> View:
    if fits_easily(view, settings):
        return view
    view = with_images_that_fit(view, settings)
    room = room_of(view, settings)
    if has_room(view, room, settings):
        return view
    cut = without_old_calls(view, settings)
    if not has_room(cut, room, settings):
        for keep in CLAIMS:
            cut = keep(cut, room, settings)
    return if_it_helps(cut, view, settings)
