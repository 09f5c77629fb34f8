"""Pinned results: those of `keep_tools`, and state that only a tool's result holds."""

from collections.abc import Iterable
from functools import cache

from ..chat.calls import RECALL_TOOL, Call
from ..chat.messages import flat, reasoning_of, without_signatures
from ..chat.rounds import Round
from ..chat.turns import Turn
from ..settings.settings import Settings
from ..settings.typed import globs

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
            key = (
                TASK_TOOLS if call.name in TASK_TOOLS else (call.name, str(call.parsed))
            )
            if call.is_replayable or not call.sent:
                newest.setdefault(key, (call, round_))
    return [pin for pin in newest.values() if pin[1] not in running[-1:]]


def pin_size(call: Call, round_: Round, settings: Settings) -> int:
    thought = reasoning_of(without_signatures(round_.opener)) | {"role": "assistant"}
    return settings.ruler.size([*call.messages, thought], settings.window.tokens)


def pins_within(
    pins: Iterable[tuple[Call, Round]], tokens: int, settings: Settings
) -> dict[Call, Round]:
    """Each that still has room, in the order given."""
    taken = {}
    for call, round_ in pins:
        if (size := pin_size(call, round_, settings)) <= tokens:
            taken[call], tokens = round_, tokens - size
    return taken
