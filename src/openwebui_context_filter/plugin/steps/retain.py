"""Which calls of the finished turns stay with their results. The rest are stripped."""

import os
from collections.abc import Container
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


def K(name, default):
    return float(os.environ.get(name, default))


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
        rounds = mended(round_.only(kept) for round_, _ in turn.scrubbed)
        replies = flat(round_.messages for round_ in rounds)
    else:
        openers = [r.opener for r, _ in turn.scrubbed if media_of(r.opener)]
        media = flat(media_of(without_signatures(opener)) for opener in openers)
        replies = [with_content({"role": "assistant"}, turn.answer, media)]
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
    wrote = "\\n" in call.arguments and len(call.arguments) > len(call.result) / K(
        "AR", 4
    )
    return wrote and bool(call.targets) and not call.outcome


def traffic_of(turn: Turn, calls: list[Call]) -> list[Message]:
    """All that keeping these calls adds to a request."""
    rounds = [
        round_ for round_ in turn.rounds if not set(round_.calls).isdisjoint(calls)
    ]
    images = [round_.images for round_ in rounds if round_.images]
    thoughts = [
        {"role": "assistant", "content": ""} | r
        for round_ in rounds
        if (r := reasoning_of(round_.opener))
    ]
    return flat(call.messages for call in calls) + images + thoughts


def useful_calls(turns: list[Turn], budget: int, pinned: Container[Call]) -> list[Call]:
    """All, until a chat passes the budget. From then on each turn adds what is likely to
    be used again, and the oldest go in large steps, so that the cached prefix holds."""
    if not budget:
        return []
    native = [[c for c in turn.calls if c.answer and c not in pinned] for turn in turns]
    if CL100K.within(flat(map(traffic_of, turns, native)), budget):
        return flat(native)
    kept: dict[Call, int] = {}
    for turn, calls in zip(turns, native):
        small = CL100K.rough(traffic_of(turn, calls)) <= budget * K("SMALL", 0.5)
        wanted = calls if small else filter(is_authored, calls)
        new = newest_within(
            {c: CL100K.rough(traffic_of(turn, [c])) for c in wanted},
            budget * K("NEW", 1),
        )
        if sum(kept.values()) + sum(new.values()) > budget:
            authored = {call: cost for call, cost in kept.items() if is_authored(call)}
            kept = newest_within(authored, budget * K("LOW", 0.66) - sum(new.values()))
        kept |= new
    return list(kept)


def newest_within(costs: dict[Call, int], tokens: int) -> dict[Call, int]:
    taken = {}
    for call, cost in reversed(costs.items()):
        if cost <= tokens:
            taken[call] = cost
            tokens -= cost
    return dict(reversed(taken.items()))
