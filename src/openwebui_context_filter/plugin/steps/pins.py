"""Pinned results: those of `keep_tools`, and skills that the model has loaded."""

from collections.abc import Iterable
from functools import cache

from ..chat.calls import RECALL_TOOL, Call
from ..chat.messages import flat
from ..chat.rounds import Round
from ..settings.settings import Settings
from .view import View


def pin_candidates(view: View, settings: Settings) -> list[Call]:
    """The newest of each distinct call, the newest first."""
    if not (settings.has_tools or settings.valves.keep_tools):
        return []
    pins = cache(settings.pins)
    turns = [turn for turn in view.finished if turn.may_call(pins)]
    rounds = flat(turn.rounds for turn in turns) + view.rounds
    newest: dict[object, Call] = {}
    for call in reversed(flat(round_.calls for round_ in rounds)):
        if (
            pins(call.name)
            and call.name != RECALL_TOOL
            and call.is_replayable
            and not call.outcome
        ):
            newest.setdefault((call.name, str(call.parsed)), call)
    return list(newest.values())


def calls_within(calls: Iterable[Call], tokens: int, settings: Settings) -> list[Call]:
    """Each that still has room, in the order given."""
    taken = []
    for call in calls:
        if (cost := settings.ruler.size(call.messages, tokens)) <= tokens:
            taken.append(call)
            tokens -= cost
    return taken


def pinned_rounds(view: View) -> tuple[Round, ...]:
    """The pinned calls of finished turns that no shown turn holds."""
    shown = {call for each in view.exchanges for call in each.turn.calls} & view.kept
    if not (homeless := set(view.pinned) - shown):
        return ()
    names = {call.name for call in homeless}
    rounds = flat(t.rounds for t in view.finished if t.may_call(names.__contains__))
    return tuple(
        Round(round_.opener | {"content": ""}, round_.calls).only(homeless)
        for round_ in rounds
        if not homeless.isdisjoint(round_.calls)
    )
