"""The transcript between a summary and its target, written only as it is needed."""

from dataclasses import replace

from ..render.names import CARRIED_CHARACTERS, carried_names
from .plan import Plan
from .prompt import transcript
from .summarizer import MOST_PIECE_TOKENS
from .table import Summary

OVERLAP_CHARACTERS = 1000


class Backlog:
    def __init__(self, plan: Plan, start: Summary, target: int) -> None:
        self.chat, self.target = plan.chat, target
        # A checkpoint's turn is read again from a little earlier, since each release
        # writes a turn in its own way.
        back = min(start.progress, max(1, start.progress - OVERLAP_CHARACTERS))
        self.summary = replace(start, progress=back)
        self.ahead: dict[int, str] = {}

    @property
    def position(self) -> int:
        """The first turn that is not wholly summarized."""
        return self.summary.turns - bool(self.summary.progress)

    def material(self) -> str:
        texts, wanted, skip = [], 6 * MOST_PIECE_TOKENS, self.summary.progress
        for index in range(self.position, self.target):
            if index not in self.ahead:
                self.ahead[index] = transcript(self.chat.finished[index], index + 1)
            texts.append(self.ahead[index][skip : skip + wanted])
            wanted, skip = wanted - len(texts[-1]), 0
            if not wanted:
                break
        return "".join(texts)

    def advance(self, text: str, characters: int) -> Summary:
        turns, progress = self.position, self.summary.progress + characters
        while progress and progress >= len(self.ahead[turns]):
            turns, progress = turns + 1, progress - len(self.ahead.pop(turns))
        done = self.chat.finished[self.position : turns]
        names = carried_names(self.summary.resources, done, CARRIED_CHARACTERS)
        turns += bool(progress)
        self.summary = Summary(self.chat.prefixes[turns], turns, text, names, progress)
        return self.summary
