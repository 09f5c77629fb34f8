"""The tool loop of one reply, which grows by a step from each request to the next."""

from itertools import pairwise

from .fit import Cut, Fitter
from .messages import is_tool_images
from .tokens import size, weight
from .turns import Round, answered, flat, mended, round_of


class Loop:
    def __init__(self) -> None:
        # Where each request ended: how many calls there were, and the id of the last.
        self.ends: set[tuple[int, object]] = set()
        # The last cut, after the steps, weights and limit that it was made from.
        self.last: tuple[list[Round], list[int], int, Cut] | None = None

    def follow(self, rounds: list[Round]) -> None:
        if calls := flat(round_[0].get("tool_calls") or [] for round_ in rounds):
            self.ends.add((len(calls), calls[-1].get("id")))

    def steps(self, rounds: list[Round]) -> list[Round]:
        """Open WebUI 0.11.4 joins calls with no text between them into one round. This
        splits it again where an earlier request ended."""
        steps, before = [], 0
        for round_ in rounds:
            first, calls = round_[0], round_[0].get("tool_calls") or []
            edges = []
            if len(calls) > 1:
                inner = enumerate(calls[:-1], before + 1)
                edges = [n - before for n, c in inner if (n, c.get("id")) in self.ends]
            before += len(calls)
            if not edges:
                steps.append(round_)
                continue
            pairs = answered(round_)
            for start, end in pairwise([0, *edges, len(calls)]):
                steps.append(round_of(first, pairs[start:end]))
                first = {"role": "assistant", "content": ""}
            steps[-1] += filter(is_tool_images, round_[1 + len(calls) :])
        return steps

    def is_growing(self, rounds: list[Round]) -> bool:
        """Whether the newest results were added at the end, not merged into a round."""
        if not rounds or len(rounds[-1]) == 1:
            return False
        return self.steps(rounds)[-1] is rounds[-1]

    def fitted(self, fitter: Fitter, rounds: list[Round], limit: int) -> Cut:
        """The last cut holds for as long as the new steps have room behind it."""
        steps = self.steps(rounds)
        known: list[int] = []
        if self.last and steps[: len(self.last[0])] == self.last[0]:
            seen, known, last_limit, cut = self.last
            if limit == last_limit:
                new = steps[len(seen) :]
                if (spare := cut.spare - size(flat(new), cut.spare)) >= 0:
                    return Cut(mended(cut.rounds + new), cut.note, spare)
        weights = known + list(map(weight, steps[len(known) :]))
        cut = fitter.running(steps, weights, limit)
        self.last = steps, weights, limit, cut
        return cut
