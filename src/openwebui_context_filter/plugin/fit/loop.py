"""The claim of the running turn's older rounds. Every cut follows from the rounds and the
limit alone, so later requests repeat it and the provider's cache holds."""

from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import Message, flat, joined, reasoning_of
from ..chat.rounds import Round
from ..render.text import NO_REPLY, marker, shortened
from ..select.selection import Selection
from .newest import newest_round

PILE_SHARE = 1 / 2  # of the window: each round of a long turn pays for all that stays
KEPT_TOKENS = 8000  # of the pile, and half of it at most: rare cuts keep the cache
REMARKS_SHARE = 1 / 8  # of the limit, for what the user said between the cut rounds


def last_remark(chosen: Selection) -> Message | None:
    """The running message, if it came after a result."""
    rounds = reversed(chosen.chat.running.rounds)
    return next((round_.remark for round_ in rounds if round_.remark), None)


def older_size(chosen: Selection) -> int:
    """Without the pinned results and the running message, which rank higher."""
    held = {id(last_remark(chosen)), *(id(call.answer) for call in chosen.pins)}
    messages = [m for r in chosen.rounds[:-1] for m in r.messages if id(m) not in held]
    return chosen.settings.ruler.size(messages, chosen.settings.window.tokens)


def hold_loop(chosen: Selection) -> Selection:
    """Keeps to `loop_budget`, which only the newest round may pass."""
    budget, ruler = chosen.settings.valves.loop_budget, chosen.settings.ruler
    if not budget or ruler.within(flat(r.messages for r in chosen.rounds), budget):
        return chosen
    return shrink_older(chosen, budget - ruler.size(newest_round(chosen)))


def shrink_older(chosen: Selection, grant: int) -> Selection:
    """The newest rounds stay whole, behind what must stand of the others."""
    settings, rounds, ruler = chosen.settings, chosen.rounds, chosen.settings.ruler
    newest = ruler.size(newest_round(chosen))
    limit = grant + newest - settings.note_characters // 2
    most = min(limit * 9 // 10, int(settings.window.tokens * PILE_SHARE))
    weights = [most // 2 if r.weight > limit else r.weight for r in rounds[:-1]]
    start = first_whole_round([*weights, rounds[-1].weight], most)
    whole = [
        with_ends_only(r, most // 2, chosen) if r.weight > limit else r
        for r in rounds[start:-1]
    ]
    while True:  # the weights are rough, and may have been too low
        cut = len(rounds) - 1 - len(whole)
        standing = standing_rounds(chosen, cut, int(limit * REMARKS_SHARE))
        form = replace(chosen, rounds=[*standing, *whole, rounds[-1]])
        if not whole or older_size(form) <= limit - newest:
            break
        del whole[0]
    gone = [call for r in rounds[:cut] for call in r.calls if call not in chosen.pins]
    texts = chosen.shortened_texts + sum(round_ not in rounds for round_ in whole)
    return replace(form, cut_calls=(*chosen.cut_calls, *gone), shortened_texts=texts)


def first_whole_round(weights: list[int], most: int) -> int:
    """Rounds pile up to `most`, and then most of them go at once."""
    start = total = 0
    for newest, weight in enumerate(weights):
        total += weight
        if total > most:
            while start < newest and total > min(most // 2, KEPT_TOKENS):
                start, total = start + 1, total - weights[start]
    return start


def with_ends_only(round_: Round, tokens: int, chosen: Selection) -> Round:
    """A result that the window could never hold stays for a while as its head and tail."""
    each = tokens // max(1, len(round_.calls))
    return round_.edited(lambda message: shortened(message, each, chosen.settings))


def standing_remarks(chosen: Selection, cut: int, tokens: int) -> dict[int, Message]:
    """By round, the newest of what the user said, each once and within `tokens`."""
    remarks: dict[int, Message] = {}
    for index in reversed(range(cut)):
        if (remark := chosen.rounds[index].remark) and remark not in remarks.values():
            if remark is not last_remark(chosen):
                tokens -= chosen.settings.ruler.size([remark], tokens)
            if tokens < 0:
                break
            remarks[index] = remark
    return remarks


def standing_rounds(chosen: Selection, cut: int, tokens: int) -> list[Round]:
    """Of the first `cut` rounds: pinned results, the user's words, and the opening round
    without its results if it has reasoning, since providers look for that there."""
    standing, remarks = list[Round](), standing_remarks(chosen, cut, tokens)

    def cleared(call: Call) -> Call:
        text = marker("Result", call.result, chosen.settings)
        return replace(call, answer=(call.answer or {}) | {"content": text})

    for index, round_ in enumerate(chosen.rounds[:cut]):
        opener, said = round_.opener, [remarks[index]] if index in remarks else []
        if pinned := [call for call in round_.calls if call in chosen.pins]:
            standing.append(Round(opener, round_.calls).with_calls(pinned))
        elif not index and reasoning_of(opener):
            if chosen.settings.ruler.within([opener], tokens):
                standing.append(Round(opener, tuple(map(cleared, round_.calls))))
        if said:
            last = standing.pop() if standing else Round(NO_REPLY)
            said = [last.remark, *said] if last.remark else said
            standing.append(replace(last, remark=joined(said)))
    return standing
