"""Which calls of finished turns are worth `keep_tool_tokens`, judged by their shape."""

from collections.abc import Container, Iterable

from ..chat.calls import Call
from ..chat.messages import Message, flat, reasoning_of
from ..chat.tokens import CL100K
from ..chat.turns import Turn

Costs = dict[Call, int]
BRIEF_TURN_CALLS, MOST_WRITINGS = 3, 8
MOST_CHARACTERS_A_TOKEN = 6  # so that what is plainly too large is not measured


def useful_calls(turns: list[Turn], budget: int, pinned: Container[Call]) -> list[Call]:
    """All, until a chat passes the budget. From then on, brief turns add their small
    calls, which a follow-up may point to. A turn of much work, or a full budget, leaves
    only the model's newest writing."""
    if not budget:
        return []
    native = [[c for c in turn.calls if c.answer and c not in pinned] for turn in turns]
    characters = sum(len(call.result) for call in flat(native))
    may_fit = characters <= 2 * budget * MOST_CHARACTERS_A_TOKEN
    if may_fit and CL100K.within(flat(map(traffic_of, turns, native)), budget):
        return flat(native)
    kept: Costs = {}
    full = budget * 9 // 10  # since the costs are rough
    for turn, calls in zip(turns, native):
        small = small_calls(turn, calls, budget // 3)
        if small is None:
            writing = list(filter(is_authored, calls))[-MOST_WRITINGS:]
            kept = newest_writing(kept | costs_of(turn, writing), budget)
        elif sum(kept.values()) + sum(small.values()) > full:
            kept = newest_writing(kept, budget) | small
        else:
            kept |= small
    return list(kept)


def traffic_of(turn: Turn, calls: list[Call]) -> list[Message]:
    """All that keeping these calls adds to a request."""
    messages, wanted = flat(call.messages for call in calls), set(calls)
    for round_ in turn.rounds:
        if not wanted.isdisjoint(round_.calls):
            if thought := reasoning_of(round_.opener):
                messages.append(thought | {"role": "assistant"})
            if round_.images:
                messages.append(round_.images)
    return messages


def costs_of(turn: Turn, calls: Iterable[Call]) -> Costs:
    return {call: CL100K.rough(traffic_of(turn, [call])) for call in calls}


def small_calls(turn: Turn, calls: list[Call], most: int) -> Costs | None:
    """Of a brief turn, all but its outsized calls. None for a turn of much work."""
    lengths = {call: len(call.arguments) + len(call.result) for call in calls}
    longest = most * MOST_CHARACTERS_A_TOKEN
    if len(calls) > BRIEF_TURN_CALLS and sum(lengths.values()) > longest:
        return None
    costs = costs_of(turn, (call for call in calls if lengths[call] <= longest))
    small = {call: cost for call, cost in costs.items() if cost <= most}
    is_brief = len(calls) <= max(BRIEF_TURN_CALLS, len(small))
    return small if is_brief and sum(small.values()) <= most else None


def is_authored(call: Call) -> bool:
    """Whether the model wrote lines into something. Its later edits quote them."""
    wrote = "\\n" in call.arguments and 2 * len(call.arguments) > len(call.result)
    return wrote and bool(call.targets) and not call.outcome


def newest_writing(costs: Costs, budget: int) -> Costs:
    """More of it would cost more than the look-ups that it saves."""
    taken: Costs = {}
    for call, cost in reversed(costs.items()):
        most = budget // 5 if taken else budget // 3
        if is_authored(call) and sum(taken.values()) + cost <= most:
            taken[call] = cost
    return dict(reversed(taken.items()))
