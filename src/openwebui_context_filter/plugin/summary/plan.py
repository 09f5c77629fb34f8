"""Which summary a request carries, and when a new one is due."""

from dataclasses import dataclass
from typing import NamedTuple

from ..chat.messages import Message, flat
from ..chat.tokens import CL100K
from ..chat.turns import Chat
from ..render.text import without_pictures
from ..select.pace import count_acts
from ..settings.settings import Settings
from .table import Summary

NO_SUMMARY = Summary()


class Decision(NamedTuple):
    summary: Summary = NO_SUMMARY  # the one to carry
    trigger: str = ""  # the valve that the history behind it has outgrown, if any
    due: int = 0  # how many turns a new one should cover, if one is worth making


@dataclass(frozen=True)
class Plan:
    """The last `guessed` turns are a guess, and no summary may cover them. `at_least`
    turns must be covered, frozen or not, because Fit has to leave them out."""

    chat: Chat
    settings: Settings
    guessed: int = 0
    at_least: int = 0

    @property
    def turns(self) -> int:
        return len(self.chat.finished)

    @property
    def prefixes(self) -> tuple[str, ...]:
        return self.chat.prefixes[: self.turns - self.guessed + 1]

    @property
    def foldable(self) -> int:
        return self.turns - max(self.guessed, self.settings.valves.freeze_turns)

    @property
    def least(self) -> int:
        return max(self.at_least, self.chat.compacted)

    @property
    def budget(self) -> int:
        return min(self.settings.valves.token_budget, self.settings.window.tokens // 3)

    def prose(self, start: int, end: int | None = None) -> list[Message]:
        return flat(
            [turn.question, {"content": without_pictures(turn.answer, self.settings)}]
            for turn in self.chat.finished[start:end]
        )

    def trigger(self, summary: Summary) -> str:
        if summary.turns < self.chat.compacted:
            return "compact"
        uncovered = self.chat.finished[summary.turns :]
        for name in ("compress_trigger_turns", "max_recent_turns"):
            if count_acts(name, uncovered, self.settings.valves):
                return name
        history = [{"content": summary.text}, *self.prose(summary.turns)]
        if not CL100K.within(history, self.budget):
            return "token_budget"
        return "window" if summary.turns < self.at_least else ""

    def current(self, known: list[Summary]) -> Summary:
        whole = [summary for summary in known if not summary.progress]
        usable = [summary for summary in whole if summary.turns <= self.foldable]
        *_, earlier, newest = NO_SUMMARY, NO_SUMMARY, *usable
        # A summary made early waits until it is due, to keep the cached prefix.
        summary = newest if self.trigger(earlier) else earlier
        if whole and summary.turns < self.least:
            return next((s for s in whole if s.turns >= self.least), whole[-1])
        return summary

    def due(self, summary: Summary, trigger: str) -> int:
        needed = min(self.least, self.turns - self.guessed)
        if summary.turns < needed:
            return max(needed, self.foldable)
        if not trigger or self.foldable <= summary.turns:
            return 0
        if trigger != "token_budget":
            return self.foldable
        folded = self.prose(summary.turns, self.foldable)
        frozen = self.prose(self.foldable)
        # A call must bring the history well under the budget, or halve it. Otherwise it
        # would be due again in the next turn.
        goal = self.budget * 3 // 4 if summary.turns else self.budget
        helps = CL100K.within([{"content": summary.text}, *frozen], goal)
        halves = CL100K.rough(folded) >= CL100K.rough(frozen)
        return self.foldable if helps or halves else 0

    def decide(self, known: list[Summary]) -> Decision:
        """`known` are the summaries of this branch, the shortest reach first."""
        summary = self.current(known)
        trigger = self.trigger(summary)
        return Decision(summary, trigger, self.due(summary, trigger))
