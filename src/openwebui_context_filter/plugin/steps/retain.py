"""Which calls of the finished turns stay with their results. The rest are stripped."""

from collections.abc import Container, Iterable
from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import (
    Message,
    flat,
    is_empty,
    media_of,
    reasoning_of,
    text_of,
    with_content,
    with_text,
    without_signatures,
)
from ..chat.rounds import mended
from ..chat.tokens import CL100K
from ..chat.turns import Turn
from ..settings.settings import Settings
from .pins import calls_within, pin_candidates
from .records import without_pictures
from .view import NO_REPLY, Event, Exchange, View, asked

BRIEF_TURN_CALLS, MOST_WRITINGS = 3, 8
MOST_CHARACTERS_A_TOKEN = 6  # so that what is plainly too large is not measured


def retain(view: View, settings: Settings) -> View:
    turns = view.finished[view.start :]
    pinned = calls_within(
        pin_candidates(view, settings), settings.window.tokens // 6, settings
    )
    whole = first_whole_turn(turns, settings)
    budget = settings.valves.keep_tool_tokens * settings.has_tools
    kept = [
        *pinned,
        *flat(turn.calls for turn in turns[whole:]),
        *useful_calls(turns[:whole], budget, set(pinned)),
    ]
    exchanges = tuple(Exchange(turn, asked(turn), []) for turn in turns)
    view = replace(view, exchanges=exchanges, pinned=tuple(pinned))
    return keeping(view, frozenset(kept), settings)


def keeping(view: View, kept: frozenset[Call], settings: Settings) -> View:
    exchanges = tuple(
        each._replace(replies=replies_of(each.turn, kept, settings))
        for each in view.exchanges
    )
    stripped = sum(call not in kept for each in exchanges for call in each.turn.calls)
    view = replace(view, exchanges=exchanges, kept=kept)
    return view.told(Event.OLD_RESULTS_LEFT_OUT, stripped)


def replies_of(turn: Turn, kept: Container[Call], settings: Settings) -> list[Message]:
    """Its prose as one reply, unless it keeps calls. Then it keeps its reasoning too,
    which DeepSeek demands back."""
    if any(call in kept and call.is_replayable for call in turn.calls):
        rounds = mended(
            (round_ if any(c in kept for c in round_.calls) else terse).only(kept)
            for (round_, _), terse in zip(turn.scrubbed, turn.terse)
        )
        replies = flat(round_.messages for round_ in rounds)
    else:
        openers = [r.opener for r, _ in turn.scrubbed if media_of(r.opener)]
        media = flat(media_of(without_signatures(opener)) for opener in openers)
        replies = [with_content({"role": "assistant"}, turn.gist, media)]
    if is_empty(replies[-1]) and replies[-1]["role"] == "assistant":
        replies.pop()
    if not replies or replies[-1]["role"] != "assistant":
        thought = (
            {"reasoning_content": ""}
            if replies and "reasoning_content" in replies[0]
            else {}
        )
        replies.append(NO_REPLY | thought)
    return [with_text(m, without_pictures(text_of(m), settings)) for m in replies]


def first_whole_turn(turns: list[Turn], settings: Settings) -> int:
    """Stripping a turn makes the provider read the later ones again. So turns go past
    `keep_tool_turns` until they outweigh those, and are then stripped together."""
    least = settings.valves.keep_tool_turns * settings.keeps_chosen_calls
    if not least:
        return len(turns)
    weights, first = [CL100K.rough(turn.replies) for turn in turns], 0
    for edge in range(1, len(turns) - least + 1):
        if sum(weights[first:edge]) > 1.5 * sum(weights[edge : edge + least]):
            first = edge
    return first


def is_authored(call: Call) -> bool:
    """Whether the model wrote text into something. Its later edits quote that text."""
    wrote = "\\n" in call.arguments and 2 * len(call.arguments) > len(call.result)
    return wrote and bool(call.targets) and not call.outcome


def traffic_of(turn: Turn, calls: list[Call]) -> list[Message]:
    """All that keeping these calls adds to a request."""
    messages, wanted = flat(call.messages for call in calls), set(calls)
    for round_ in turn.rounds:
        if not wanted.isdisjoint(round_.calls):
            thought = reasoning_of(round_.opener)
            messages += filter(
                None, [thought and thought | {"role": "assistant"}, round_.images]
            )
    return messages


def costs_of(turn: Turn, calls: Iterable[Call]) -> dict[Call, int]:
    return {call: CL100K.rough(traffic_of(turn, [call])) for call in calls}


def small_calls(turn: Turn, calls: list[Call], most: int) -> dict[Call, int] | None:
    """Of a brief turn, all but its outsized calls. None for a turn of much work."""
    lengths = {call: len(call.arguments) + len(call.result) for call in calls}
    longest = most * MOST_CHARACTERS_A_TOKEN
    if len(calls) > BRIEF_TURN_CALLS and sum(lengths.values()) > longest:
        return None
    costs = costs_of(turn, (call for call in calls if lengths[call] <= longest))
    small = {call: cost for call, cost in costs.items() if cost <= most}
    if len(calls) > max(BRIEF_TURN_CALLS, len(small)):
        return None
    return small if sum(small.values()) <= most else None


def newest_writing(costs: dict[Call, int], budget: int) -> dict[Call, int]:
    """More of it would cost more than the look-ups that it saves."""
    taken: dict[Call, int] = {}
    for call, cost in reversed(costs.items()):
        most = budget // 4 if taken else budget // 3
        if is_authored(call) and sum(taken.values()) + cost <= most:
            taken[call] = cost
    return dict(reversed(taken.items()))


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
    kept: dict[Call, int] = {}
    for turn, calls in zip(turns, native):
        small = small_calls(turn, calls, budget // 3)
        if small is None:
            writing = [call for call in calls if is_authored(call)][-MOST_WRITINGS:]
            kept = newest_writing(kept | costs_of(turn, writing), budget)
        elif (
            sum(kept.values()) + sum(small.values()) > budget * 9 // 10
        ):  # costs are rough
            kept = newest_writing(kept, budget) | small
        else:
            kept |= small
    return list(kept)
