"""Runs the real filter over a saved chat, turn by turn, and counts."""

from collections import Counter
from dataclasses import dataclass, field

from ..plugin.chat import parse
from ..plugin.filter import Filter
from ..plugin.messages import media_of, text_of
from ..plugin.models import Model
from ..plugin.scrub import scrub
from ..plugin.strip import status_pattern, trim_step
from ..plugin.tokens import IMAGE_TOKENS, count, size
from ..plugin.turns import Turn, calls_of, flat
from ..plugin.valves import Valves
from .saved import SavedChat

FOLLOW_UP = Turn({"role": "user", "content": "Go on."})


@dataclass
class Figures:
    """Tokens of each turn's last request and of one more question, added up."""

    title: str
    turns: int = 0
    before: int = 0
    after: int = 0
    largest_before: int = 0
    largest_after: int = 0
    window: int = 0
    overflows_before: int = 0
    overflows_after: int = 0
    bulk: dict[str, int] = field(default_factory=dict)

    def add(self, before: int, after: int) -> None:
        self.before += before
        self.after += after
        self.largest_before = max(self.largest_before, before)
        self.largest_after = max(self.largest_after, after)
        self.overflows_before += before > self.window
        self.overflows_after += after > self.window


def total_of(chats: list[Figures]) -> Figures:
    total, bulk = Figures("Total"), Counter[str]()
    for name in ("turns", "before", "after", "overflows_before", "overflows_after"):
        setattr(total, name, sum(getattr(chat, name) for chat in chats))
    for chat in chats:
        bulk.update(chat.bulk)
    fullest = max(chats, key=lambda chat: chat.largest_after / chat.window)
    total.largest_after, total.window = fullest.largest_after, fullest.window
    total.largest_before = max(chat.largest_before for chat in chats)
    total.bulk = dict(bulk.most_common())
    return total


def bulk_of(turns: list[Turn], valves: Valves) -> dict[str, int]:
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


async def replay_chat(chat: SavedChat, subject: Filter) -> Figures:
    valves = subject.valves
    head, turns, _ = parse(chat.messages)
    window = Model([chat.model]).window(valves).tokens
    figures = Figures(
        chat.title, len(turns), window=window, bulk=bulk_of(turns, valves)
    )
    history_tokens, step = size(head), trim_step(valves)
    for index, turn in enumerate([*turns, FOLLOW_UP] if turns else []):
        running = [turn.question, *turn.loop]
        # Whole steps of turns that the filter would trim anyway are not passed to it,
        # which keeps the replay linear. A summary needs them all.
        unseen = max(0, index - valves.max_recent_turns - 1) // step * step
        past = turns[0 if valves.summary_model else unseen : index]
        messages = [*head, *flat(each.messages for each in past), *running]
        sent = await subject.inlet({"model": chat.model, "messages": messages})
        figures.add(history_tokens + size(running), size(sent["messages"]))
        history_tokens += size(turn.messages)
    return figures
