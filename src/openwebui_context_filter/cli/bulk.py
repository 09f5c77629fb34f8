"""Where the tokens of an unfiltered chat are."""

from collections import Counter

from ..plugin.messages import media_of, text_of
from ..plugin.scrub import scrub
from ..plugin.strip import status_pattern
from ..plugin.tokens import IMAGE_TOKENS, count
from ..plugin.turns import calls_of
from ..plugin.valves import Valves
from .saved import SavedTurn


def bulk_of(turns: list[SavedTurn], valves: Valves) -> dict[str, int]:
    bulk = Counter[str]()
    for turn in turns:
        bulk["user text"] += count(text_of(turn.question))
        bulk["images"] += IMAGE_TOKENS * sum(len(media_of(m)) for m in turn.messages)
        for round_ in turn.rounds:
            text = text_of(round_[0])
            prose = count(scrub(text, status_pattern(valves))[0])
            bulk["replies"] += prose
            bulk["details blocks"] += max(0, count(text) - prose)
            for call in calls_of(round_):
                bulk["call arguments"] += count(call.arguments)
                bulk["tool results"] += count(call.result)
    return dict((+bulk).most_common())
