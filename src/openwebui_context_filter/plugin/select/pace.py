"""What pays. Every request of a turn reads the history again, so a history costs its size
times the chat's pace. A valve that is left alone goes by that; one that is set is exact.
Each rule is played through from the first turn, so what has gone does not come back."""

from collections.abc import Callable
from itertools import accumulate

from ..chat.turns import Turn
from ..settings.valves import Valves

PACE_TURNS = 3


def pace_at(turns: list[Turn], finished: int) -> float:
    """The mean number of requests in the last few turns."""
    last = turns[max(0, finished - PACE_TURNS) : finished]
    return sum(turn.requests for turn in last) / len(last)


def is_set(valves: Valves, name: str) -> bool:
    return name in valves.model_fields_set


def removal_pays(turns: list[Turn], valves: Valves) -> Callable[[int, int, int], bool]:
    """Whether the turns from `start` to `end`, at the pace of the moment when `finished`
    turns were, outweigh the later ones by half of `token_budget`. The provider has to read
    those again."""
    sizes = list(accumulate((turn.weight for turn in turns), initial=0))

    def pays(start: int, end: int, finished: int) -> bool:
        edge = sizes[max(start, end)]
        saved = (edge - sizes[start]) * pace_at(turns, finished)
        return 2 * (saved - (sizes[finished] - edge)) >= valves.token_budget

    return pays


def count_acts(name: str, turns: list[Turn], valves: Valves) -> bool:
    """Whether this count of turns calls for a summary of these, which none covers."""
    moments = range(getattr(valves, name) + 1, len(turns) + 1)
    if not moments or is_set(valves, name):
        return bool(moments)
    pays = removal_pays(turns, valves)
    return any(pays(0, now - valves.freeze_turns, now) for now in moments)


def trimmed_turns(turns: list[Turn], valves: Valves) -> int:
    """How many go for `max_recent_turns`: in steps of half as many, so that the cached
    prefix holds between them."""
    most, start = valves.max_recent_turns, 0
    step = max(1, (most + 1) // 2, min(2, most))
    adapts = len(turns) > most and not is_set(valves, "max_recent_turns")
    pays = removal_pays(turns, valves) if adapts else None
    for now in range(most + 1, len(turns) + 1):
        end = -(-(now - most) // step) * step
        if end > start and (not pays or pays(start, end, now)):
            start = end
    return start


def first_paying_traffic(turns: list[Turn], sizes: list[int], valves: Valves) -> int:
    """The first turn whose tool traffic, of these sizes, stays. Once the budget is passed
    all of it goes, but for the newest turn's if that fits alone."""
    first = total = 0
    for now, size in enumerate(sizes, 1):
        budget: float = valves.keep_tool_tokens
        if not is_set(valves, "keep_tool_tokens"):
            budget = min(budget, 2 * budget / pace_at(turns, now))
        if (total := total + size) > budget or not budget:
            first, total = (now - 1, size) if 0 < size <= budget else (now, 0)
    return first
