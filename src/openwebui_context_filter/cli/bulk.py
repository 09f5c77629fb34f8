"""Where the tokens of an unfiltered chat are."""

from collections import Counter

from ..plugin.chat.messages import flat, media_of, text_of
from ..plugin.chat.tokens import CL100K
from ..plugin.chat.turns import Reading, Turn
from ..plugin.settings.valves import Valves
from .saved import SavedTurn


def bulk_of(turns: list[SavedTurn], valves: Valves) -> dict[str, int]:
    bulk, count = Counter[str](), CL100K.count
    for saved in turns:
        turn = Turn(saved.question, saved.messages[1:], Reading(valves.status_pattern))
        bulk["user text"] += count(text_of(turn.question))
        bulk["images"] += sum(map(CL100K.image, flat(map(media_of, turn.messages))))
        for round_, (scrubbed, _) in zip(turn.rounds, turn.scrubbed):
            prose = count(text_of(scrubbed.opener))
            bulk["replies"] += prose
            bulk["details blocks"] += max(0, count(text_of(round_.opener)) - prose)
            for call in round_.calls:
                bulk["call arguments"] += count(call.arguments)
                bulk["tool results"] += count(call.result)
    documents = {text for saved in turns for _, text in saved.sources.texts}
    bulk["documents"] = sum(map(count, documents))
    return dict((+bulk).most_common())
