"""What stands in for the running turn's rounds once they are cut."""

from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import Message, framed, reasoning_of, text_of
from ..chat.rounds import Round
from ..settings.settings import Settings
from .listing import tool_note
from .names import Names
from .records import MARKER_TOKENS, clipped, marker
from .view import NO_REPLY, RUNNING_REF, View

OUTLINE_ROUNDS, STUB_CHARACTERS = 40, 100
CALLS_LEFT_OUT = "Earlier calls of this turn are left out to fit the context."


def cleared(round_: Round, settings: Settings) -> Round:
    """The calls without their results: the form that models do not imitate."""

    def stub(call: Call) -> Call:
        if call.outcome:
            text = clipped(call.result, 0, settings)
        elif len(call.result) > STUB_CHARACTERS or round_.images:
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
        if rounds[index].calls and limit >= MARKER_TOKENS:
            round_ = cleared(rounds[index], settings)
            if (cost := settings.ruler.size(round_.messages, limit)) <= limit:
                kept[index] = round_
                limit -= cost
    return kept


def is_standing(call: Call, view: View) -> bool:
    return call in view.pinned or bool(call.users_answer)


def standing_rounds(view: View, tokens: int, settings: Settings) -> dict[int, Round]:
    """By position, what outlasts a cut: pinned results, and the user's own words. Of
    those between results, the running message and the first `tokens` stay."""
    standing, seen = {}, set()
    for index, round_ in enumerate(view.rounds[:-1]):
        remark = round_.remark
        if remark and remark is not view.last_remark:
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


def loop_note(calls: list[Call], tokens: int, settings: Settings) -> str:
    """The fullest that is within `tokens`."""
    for room in (2 * tokens, tokens // 2, 0):
        note = (
            f"{CALLS_LEFT_OUT} {tool_note(calls, Names(), RUNNING_REF, settings, room)}"
        )
        if settings.ruler.count(note) <= tokens:
            return note
    return CALLS_LEFT_OUT


def with_loop_note(view: View, note: str) -> View:
    """On the first result, which later rounds repeat."""
    first, *rest = view.rounds
    if not first.calls:
        return replace(view, postscript=f"{note}\n{view.postscript}".strip())

    def noted(message: Message) -> Message:
        return framed(message, note) if message is first.calls[0].answer else message

    return replace(view, rounds=[first.edited(noted), *rest])
