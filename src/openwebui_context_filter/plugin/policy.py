"""Phase 2's rules: which summary a request carries, and when a new one is due."""

from dataclasses import dataclass

from .strip import History
from .table import Summary
from .tokens import count, exceeds, weight
from .turns import flat, prefix_of

NO_SUMMARY = Summary()


@dataclass
class Policy:
    """`real` turns are known exactly; one more may be a guess at the turn just ended.
    `at_least` turns must be covered, frozen or not, because Fit has to drop them."""

    history: History
    budget: int
    real: int
    at_least: int = 0

    @property
    def foldable(self) -> int:
        return min(self.real, len(self.history) - self.history.valves.freeze_turns)

    def trigger(self, summary: Summary) -> str:
        """The valve that the history behind `summary` has outgrown, if any."""
        valves, uncovered = self.history.valves, len(self.history) - summary.turns
        if uncovered > valves.compress_trigger_turns:
            return "compress_trigger_turns"
        if uncovered > valves.max_recent_turns:
            return "max_recent_turns"
        messages = flat(self.history.span(summary.turns))
        if exceeds([{"content": summary.full_text}, *messages], self.budget):
            return "token_budget"
        return "window" if summary.turns < self.at_least else ""

    def on_branch(self, known: list[Summary]) -> list[Summary]:
        """Those that belong to these very turns, the shortest reach first."""
        fitting = (summary for summary in known if summary.turns <= self.real)
        own = (s for s in fitting if prefix_of(self.history.turns, s.turns) == s.prefix)
        return sorted(own, key=lambda summary: summary.turns)

    def current(self, known: list[Summary]) -> Summary:
        whole = [summary for summary in self.on_branch(known) if not summary.progress]
        usable = [NO_SUMMARY] * 2 + [s for s in whole if s.turns <= self.foldable]
        # A summary made early waits until it is due, to keep the cached prefix.
        summary = usable[-1] if self.trigger(usable[-2]) else usable[-2]
        if whole and summary.turns < self.at_least:
            return next((s for s in whole if s.turns >= self.at_least), whole[-1])
        return summary

    def due(self, summary: Summary) -> int:
        """How many turns a new summary should cover; 0 if none is worth making."""
        trigger = self.trigger(summary)
        if summary.turns < min(self.at_least, self.real):
            return max(min(self.at_least, self.real), self.foldable)
        if not trigger or self.foldable <= summary.turns:
            return 0
        if trigger != "token_budget":
            return self.foldable
        folded = weight(flat(self.history.span(summary.turns, self.foldable)))
        frozen = flat(self.history.span(self.foldable))
        # A call must bring the history well under the budget, or halve it. Otherwise it
        # would be due again in the next turn.
        goal = self.budget * 3 // 4 if summary.turns else self.budget
        helps = not exceeds(frozen, goal - count(summary.full_text))
        return self.foldable if helps or folded >= weight(frozen) else 0

    def plan(self, known: list[Summary]) -> tuple[Summary, str, int]:
        """The summary to carry, the trigger that still holds, and what is due."""
        summary = self.current(known)
        trigger = self.trigger(summary)
        return summary, trigger, self.due(summary) if trigger else 0
