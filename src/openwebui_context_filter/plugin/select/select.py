"""Which turns, calls and words are worth sending."""

from ..chat.messages import Message, flat, reasoning_of, without_signatures
from ..chat.rounds import mended
from ..chat.tokens import CL100K
from ..chat.turns import Chat, Turn
from ..settings.settings import Settings
from .pace import first_paying_traffic, trimmed_turns
from .pins import PINNED_SHARE, pin_candidates, shrink_pins, users_pins
from .selection import Memory, Selection

WORDS_SHARE = 1 / 3


def select(chat: Chat, summary: Memory, settings: Settings) -> Selection:
    valves, window = settings.valves, settings.window.tokens
    start = summary.turns + trimmed_turns(chat.finished[summary.turns :], valves)
    shown, rounds = chat.finished[start:], mended(chat.running.rounds)
    sizes = [CL100K.rough(traffic_of(turn, settings)) for turn in shown]
    paying = first_paying_traffic(shown, sizes, valves)
    whole = first_whole_turn(shown, settings)
    kept = flat(turn.calls for turn in shown[whole:])
    if settings.has_tools:
        kept += [call for turn in shown[paying:] for call in turn.calls if call.sent]
    pins = pin_candidates(chat.finished, start, rounds, settings)
    chosen = Selection(
        chat,
        settings,
        summary,
        start,
        kept_from=start + min(paying, whole),
        kept=frozenset(kept),
        pins=dict(users_pins(chat, settings) + pins),
        pinned=chat.pinned,
        word_tokens=min(valves.keep_user_tokens, int(window * WORDS_SHARE)),
        tools=chat.tools,
        question=chat.running.question,
        rounds=rounds,
    )
    return shrink_pins(chosen, int(window * PINNED_SHARE))


def traffic_of(turn: Turn, settings: Settings) -> list[Message]:
    """What keeping a turn whole adds to its prose. Claude's signatures go in any case."""
    messages = []
    for round_, _ in turn.scrubbed:
        if reasoning_of(round_.opener):
            thought = reasoning_of(without_signatures(round_.opener))
            messages += [thought | {"role": "assistant"}] if thought else []
        if settings.has_tools:
            messages += flat(call.messages for call in round_.calls)
            messages += filter(None, [round_.images])
    return messages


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
