"""Which of the running turn's older rounds stay. Every cut follows from the rounds and
the limit alone, so later requests repeat it and the provider's cache holds."""

from dataclasses import replace

from ..chat.messages import Message, flat
from ..chat.rounds import Round
from ..settings.settings import Settings
from .outline import is_standing, loop_note, outline, standing_rounds, with_loop_note
from .records import shortened
from .view import Event, View

OUTLINE_TOKENS = 2000


def hold_loop(view: View, settings: Settings) -> View:
    """Keeps to `loop_budget`."""
    budget = settings.valves.loop_budget
    if not budget or settings.ruler.within(view.loop, budget):
        return view
    return cut_loop(view, budget, settings, is_window=False)


def cut_loop(view: View, limit: int, settings: Settings, is_window: bool) -> View:
    """The newest rounds whole, behind an outline of those before them. A limit that is
    not the window's may be passed by the newest round and that outline."""
    ruler, standing = settings.ruler, standing_rounds(view, limit // 8, settings)
    limit -= ruler.size(flat(round_.messages for round_ in standing.values()))
    outline_room = min(limit // 6, OUTLINE_TOKENS)
    whole = whole_rounds(view.rounds, limit - outline_room, settings, is_window)
    if not (older := view.rounds[: -len(whole)]):
        changed = sum(a is not b for a, b in zip(whole, view.rounds))
        return replace(view, rounds=whole).also(Event.TEXTS_SHORTENED, changed)
    if is_window:
        used = ruler.size(flat(round_.messages for round_ in whole))
        outline_room = min(outline_room, limit - used)
    gone = [c for round_ in older for c in round_.calls if not is_standing(c, view)]
    note = loop_note(gone, outline_room, settings) if gone else ""
    shown = outline(older, outline_room - ruler.count(note), settings) | standing
    rounds = [shown[index] for index in sorted(shown) if index < len(older)] + whole
    view = with_loop_note(replace(view, rounds=rounds), note)
    return view.also(Event.LOOP_RESULTS_LEFT_OUT, len(gone))


def whole_rounds(
    rounds: list[Round], limit: int, settings: Settings, is_window: bool
) -> list[Round]:
    """The newest always. A result that the window could never hold stays for a while
    as its head and tail."""
    # A turn that has overflowed is a long one, and each round pays for all that stays.
    most = min(limit * 9 // 10, settings.window.tokens // 2)
    outsized = {r for r in rounds[:-1] if is_window and r.weight > limit}
    weights = [most // 2 if r in outsized else r.weight for r in rounds]
    kept = [
        (
            with_results_within(round_, most // 2, settings)
            if round_ in outsized
            else round_
        )
        for round_ in rounds[first_whole_round(weights, most) :]
    ]
    # The weights are rough, and may have been too low.
    sizes = [settings.ruler.size(round_.messages, limit) for round_ in kept]
    while len(sizes) > 1 and sum(sizes) > limit:
        del sizes[0]
    return kept[-len(sizes) :]


def first_whole_round(weights: list[int], most: int) -> int:
    """Rounds pile up to `most`, and then most of them go at once."""
    start = total = 0
    for newest, weight in enumerate(weights):
        total += weight
        if total > most:
            while start < newest and total > most // 6:
                start, total = start + 1, total - weights[start]
    return start


def with_results_within(round_: Round, tokens: int, settings: Settings) -> Round:
    def edit(message: Message) -> Message:
        if message["role"] != "tool":
            return message
        return shortened(message, tokens // len(round_.calls), settings)

    return round_.edited(edit)
