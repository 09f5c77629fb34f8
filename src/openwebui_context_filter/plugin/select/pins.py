"""What is pinned: by `/pin` and `keep_tools`, and state that only a tool's result holds."""

from dataclasses import replace
from functools import cache

from ..chat.calls import RECALL_TOOL, Call
from ..chat.messages import Message, flat, reasoning_of, without_signatures
from ..chat.rounds import Round
from ..chat.turns import Chat, Turn
from ..settings.settings import Settings
from ..settings.typed import globs
from .selection import Selection

PINNED_SHARE = 1 / 6
# A loaded skill or schema, and the task list, which each of two tools returns whole.
LOADING_TOOLS = ("view_skill", "search_tools")
TASK_TOOLS = ("create_tasks", "update_task")


def pin_candidates(
    turns: list[Turn], start: int, running: list[Round], settings: Settings
) -> list[tuple[Call, Round]]:
    """The newest of each distinct call, the newest first. Blocks of text count only from
    the turn `start` on, and the user's answers only in the running turn."""
    chosen = globs(settings.valves.keep_tools if settings.keeps_chosen_calls else "")
    own = (*LOADING_TOOLS, *TASK_TOOLS) if settings.has_tools else ()
    is_pinned = cache(lambda name: name in own or chosen.match(name))
    found: list[tuple[Call, Round]] = []
    for index, turn in enumerate(turns if own or settings.valves.keep_tools else ()):
        if turn.may_call(is_pinned):
            found += [(call, r) for r, _ in turn.scrubbed for call in r.calls]
        if index >= start and settings.valves.keep_tools:
            found += [(call, Round({})) for call in turn.calls if not call.sent]
    current = flat([(call, round_) for call in round_.calls] for round_ in running)
    newest: dict[object, tuple[Call, Round]] = {}
    for call, round_ in reversed(found + current):
        is_wanted = is_pinned(call.name) or (call.users_answer and round_ in running)
        if is_wanted and call.name != RECALL_TOOL and not call.outcome:
            is_task = call.name in TASK_TOOLS
            key = TASK_TOOLS if is_task else (call.name, str(call.parsed))
            if call.is_replayable or not call.sent:
                newest.setdefault(key, (call, round_))
    return [pin for pin in newest.values() if pin[1] not in running[-1:]]


def users_pins(chat: Chat, settings: Settings) -> list[tuple[Call, Round]]:
    """Those of the turns that the user has pinned."""
    turns = [chat.finished[index] for index in chat.pinned]
    rounds = flat(turn.scrubbed for turn in turns if settings.keeps_chosen_calls)
    found = [(call, r) for r, _ in rounds for call in r.calls if call.is_replayable]
    return found + [(c, Round({})) for turn in turns for c in turn.calls if not c.sent]


def pin_sizes(chosen: Selection) -> dict[int | Call, int]:
    """Of each pinned turn's words, then of each pinned call."""
    pinned: dict[int | Call, list[Message]] = {}
    for index in chosen.pinned:
        turn = chosen.chat.finished[index]
        pinned[index] = [turn.question, {"content": turn.answer}]
    for call, round_ in chosen.pins.items():
        thought = reasoning_of(without_signatures(round_.opener))
        pinned[call] = [*call.messages, thought | {"role": "assistant"}]
    ruler, window = chosen.settings.ruler, chosen.settings.window.tokens
    return {pin: ruler.size(messages, window) for pin, messages in pinned.items()}


def shrink_pins(chosen: Selection, tokens: int) -> Selection:
    """Each that still has room stays, in their order."""
    taken = set()
    for pin, size in pin_sizes(chosen).items():
        if size <= tokens:
            taken.add(pin)
            tokens -= size
    pins = {call: round_ for call, round_ in chosen.pins.items() if call in taken}
    return replace(
        chosen, pins=pins, pinned=tuple(n for n in chosen.pinned if n in taken)
    )
