"""What stays of the running turn's older rounds. Every cut follows from the rounds and
the limit alone, so later requests repeat it and the provider's cache holds."""

from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import Message, flat, framed, reasoning_of, text_of, with_text
from ..chat.rounds import Round
from ..settings.settings import Settings
from .notes import ID_CHARACTERS, Names, tool_note
from .records import MARKER_TOKENS, clipped, marker
from .view import NO_REPLY, RUNNING_REF, Event, View

OUTLINE_TOKENS, OUTLINE_ROUNDS = 2000, 40
TERSE_CHARACTERS = 100


def hold_loop(view: View, settings: Settings) -> View:
    """Keeps to `loop_budget`."""
    budget = settings.valves.loop_budget
    if not budget or settings.ruler.within(view.loop, budget):
        return view
    return cut_loop(view, budget, settings, is_strict=False)


def cut_loop(
    view: View, limit: int, settings: Settings, is_strict: bool = True
) -> View:
    """The newest rounds whole, behind an outline of those before them. Unless the limit
    `is_strict`, a newest round that fills it does not crowd out the outline."""
    ruler, rounds = settings.ruler, list(view.rounds)
    standing = standing_rounds(view, limit // 8, settings)
    limit -= ruler.size(flat(round_.messages for round_ in standing.values()))
    outline_limit = min(limit // 6, OUTLINE_TOKENS)
    # A turn that has overflowed is a long one, and each round pays for all that stays.
    most = min((limit - outline_limit) * 9 // 10, settings.window.tokens // 2)
    weights = [round_.weight for round_ in rounds]
    # A result that could never be whole stays for a while as its head and tail.
    outsized = [
        n for n, weight in enumerate(weights[:-1]) if is_strict and weight > limit
    ]
    for index in outsized:
        weights[index] = most // 2
    start = first_whole_round(weights, most)
    for index in outsized:
        if index >= start:
            rounds[index] = with_results_within(rounds[index], most // 2, settings)
    sizes = [ruler.size(round_.messages, limit) for round_ in rounds[start:]]
    # The rough sizes may have been too low.
    while len(sizes) > 1 and sum(sizes) > limit - outline_limit:
        start, sizes = start + 1, sizes[1:]
    if not start:
        return replace(view, rounds=rounds).also(Event.TEXTS_SHORTENED, len(outsized))
    older = rounds[:start]
    spare = min(outline_limit, limit - sum(sizes)) if is_strict else outline_limit
    gone = [
        call for call in flat(r.calls for r in older) if not is_standing(call, view)
    ]
    note = loop_note(gone, spare, settings) if gone else ""
    shown = outline(older, spare - ruler.count(note), settings) | standing
    left = [shown[index] for index in sorted(shown) if index < start] + rounds[start:]
    view = with_loop_note(replace(view, rounds=left), note)
    return view.also(Event.LOOP_RESULTS_LEFT_OUT, len(gone))


def with_results_within(round_: Round, tokens: int, settings: Settings) -> Round:
    def shortened(message: Message) -> Message:
        if message["role"] != "tool":
            return message
        return with_text(
            message, clipped(text_of(message), tokens // len(round_.calls), settings)
        )

    return round_.edited(shortened)


def loop_note(calls: list[Call], tokens: int, settings: Settings) -> str:
    told = "Earlier calls of this turn are left out to fit the context."
    for characters in (5 * tokens // 2 - ID_CHARACTERS, tokens // 2, -ID_CHARACTERS):
        note = f"{told} {tool_note(calls, Names(), RUNNING_REF, settings, characters)}"
        if settings.ruler.count(note) <= tokens:
            return note
    return told


def first_whole_round(weights: list[int], most: int) -> int:
    """Rounds pile up to `most`, and then most of them go at once."""
    start = total = 0
    for newest, weight in enumerate(weights):
        total += weight
        if total > most:
            while start < newest and total > most // 6:
                start, total = start + 1, total - weights[start]
    return start


def is_standing(call: Call, view: View) -> bool:
    return call in view.pinned or bool(call.users_answer)


def standing_rounds(view: View, tokens: int, settings: Settings) -> dict[int, Round]:
    """By position, what outlasts a cut: pinned results, and the user's own words. Of
    those between results, the running message and the first `tokens` stay."""
    standing, seen, last = {}, set(), view.last_remark
    for index, round_ in enumerate(view.rounds[:-1]):
        remark = round_.remark
        if remark and remark is not last:
            cost = settings.ruler.size([remark], tokens)
            if text_of(remark) in seen or cost > tokens:
                remark = None
            else:
                seen.add(text_of(remark))
                tokens -= cost
        if calls := [call for call in round_.calls if is_standing(call, view)]:
            standing[index] = replace(round_.with_calls(calls), remark=remark)
        elif remark:
            brief = cleared(round_, settings)
            if not settings.ruler.within(brief.messages, 5 * MARKER_TOKENS):
                brief = Round(NO_REPLY)
            standing[index] = replace(brief, remark=remark)
    return standing


def cleared(round_: Round, settings: Settings) -> Round:
    """The calls without their results: the form that models do not imitate."""

    def stub(call: Call) -> Call:
        if call.outcome:
            text = clipped(call.result, 0, settings)
        elif len(call.result) > TERSE_CHARACTERS or round_.images:
            text = marker("Result", call.result, settings)
        else:
            return call
        return replace(call, answer=(call.answer or {}) | {"content": text})

    return Round(round_.opener, tuple(map(stub, round_.calls)))


def outline(rounds: list[Round], limit: int, settings: Settings) -> dict[int, Round]:
    """By position, the newest rounds, cleared, that are within `limit`. An opening round
    with reasoning comes first, since providers look for it there."""
    order = list(reversed(range(len(rounds))))[:OUTLINE_ROUNDS]
    opening = [0] if reasoning_of(rounds[0].opener) else []
    kept = {}
    for index in dict.fromkeys(opening + order):
        if limit < MARKER_TOKENS:
            break
        if rounds[index].calls:
            round_ = cleared(rounds[index], settings)
            if (cost := settings.ruler.size(round_.messages, limit)) <= limit:
                kept[index] = round_
                limit -= cost
    return kept


def with_loop_note(view: View, note: str) -> View:
    """On the first result, which later rounds repeat."""
    first, *rest = view.rounds
    if not first.calls:
        return replace(
            view, postscript="\n".join(filter(None, (note, view.postscript)))
        )

    def noted(message: Message) -> Message:
        return framed(message, note) if message is first.calls[0].answer else message

    return replace(view, rounds=[first.edited(noted), *rest])
