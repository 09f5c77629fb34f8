"""Which calls of the finished turns stay with their results. The rest are stripped."""

from collections.abc import Container
from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import (
    Message,
    flat,
    is_empty,
    media_of,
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
from .useful import useful_calls
from .view import NO_REPLY, Event, Exchange, View, asked


def retain(view: View, settings: Settings) -> View:
    turns, sixth = view.finished[view.start :], settings.window.tokens // 6
    pinned = calls_within(pin_candidates(view, settings), sixth, settings)
    whole = first_whole_turn(turns, settings)
    budget = settings.valves.keep_tool_tokens if settings.has_tools else 0
    useful = useful_calls(turns[:whole], budget, set(pinned))
    kept = frozenset([*pinned, *useful, *flat(turn.calls for turn in turns[whole:])])
    exchanges = tuple(Exchange(turn, asked(turn), []) for turn in turns)
    view = replace(view, exchanges=exchanges, pinned=tuple(pinned))
    return keeping(view, kept, settings)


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
    if not replies:
        replies.append(NO_REPLY)
    elif replies[-1]["role"] != "assistant":
        had_thought = "reasoning_content" in replies[0]
        replies.append(
            NO_REPLY | {"reasoning_content": ""} if had_thought else NO_REPLY
        )
    return [with_text(m, without_pictures(text_of(m), settings)) for m in replies]


def first_whole_turn(turns: list[Turn], settings: Settings) -> int:
    """Stripping a turn makes the provider read the later ones again. So turns go past
    `keep_tool_turns` until they outweigh those, and are then stripped together."""
    least = settings.valves.keep_tool_turns
    if not (least and settings.keeps_chosen_calls):
        return len(turns)
    weights, first = [CL100K.rough(turn.replies) for turn in turns], 0
    for edge in range(1, len(turns) - least + 1):
        if sum(weights[first:edge]) > 1.5 * sum(weights[edge : edge + least]):
            first = edge
    return first
