"""The paths and ids that tools touched. A request names each of them once."""

from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse

from ..chat.turns import Turn
from ..chat.values import unlabelled
from .text import quoted

LONGEST_NAME, CARRIED_CHARACTERS = 400, 1300
NAMED_CALLS, MOST_TARGETS = 60, 8  # of a turn, and of a call


class Names:
    """Those that have been named so far."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.known: set[str] = set()
        for value in values:
            self.add(value)

    def add(self, value: str) -> bool:
        """Whether it is new. A path also names its folders, and the ends of itself."""
        name = unlabelled(value).removeprefix("./").rstrip("/")
        if name in self.known:
            return name.isdigit()  # a ticket and an order may have the same number
        end = folder = name
        while end:
            self.known.add(end)
            end = end.partition("/")[2]
        while "/" in (folder := folder.rpartition("/")[0]):
            self.known.add(folder)
        return True


def names_in(turn: Turn) -> Iterator[str]:
    """The newest first, and what the model asked for before what it was told."""
    calls = turn.calls[::-1][:NAMED_CALLS]
    targets = (t for call in calls for t in call.targets[:MOST_TARGETS])
    values = (value for call in calls for value in call.values)
    names = (quoted(name, LONGEST_NAME) for name in chain(targets, values))
    # Away from its call, a number with no label says nothing.
    return filterfalse(str.isdigit, names)


def carried_names(
    earlier: tuple[str, ...], turns: list[Turn], room: int
) -> tuple[str, ...]:
    """What outlasts these turns, in `room` characters, the most recent last."""
    names, carried = Names(), list[str]()
    newest_first = chain.from_iterable(map(names_in, reversed(turns)))
    for value in chain(newest_first, reversed(earlier)):
        is_repeated = any(value.endswith(f"/{c}") or value == c for c in carried)
        if names.add(value) and not is_repeated:
            if (room := room - len(value) - 2) < 0:
                break
            carried.append(value)
    return tuple(reversed(carried))
