"""What will be sent of a chat. `select` makes it, `fit` shrinks it, `render` writes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..chat.calls import Call
from ..chat.documents import Source
from ..chat.messages import Message
from ..chat.rounds import Round
from ..chat.turns import Chat
from ..settings.settings import Settings

UNLIMITED = 10**9
Span = tuple[int, int]


class Memory(NamedTuple):
    """A summary as a request sees it: what it says, and how many turns it stands for."""

    text: str = ""
    turns: int = 0
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Selection:
    """Turns are known by their index among the finished ones, and sizes are tokens."""

    chat: Chat
    settings: Settings
    summary: Memory
    start: int  # the first turn that is shown
    kept_from: int  # the first that keeps its reasoning
    kept: frozenset[Call]  # the calls that stay in the turns that are shown
    pins: Mapping[Call, Round]  # those that stay in any case, the newest first
    pinned: tuple[int, ...]  # the turns whose words do
    word_tokens: int  # for the user's words from the turns that are not shown
    tools: list[Message]
    question: Message
    rounds: list[Round]
    # Only Fit changes the rest.
    longest_last: int = UNLIMITED  # of the last question, and of its reply
    longest_message: int = UNLIMITED  # of each earlier question, and of their images
    longest_reply: int = UNLIMITED
    has_notes: bool = True
    summary_wanted: int = 0  # how many turns one should cover, since they had to go
    cut_calls: tuple[Call, ...] = ()  # of the running turn's older rounds
    unsent_calls: tuple[Call, ...] = ()  # of its newest; their results are quoted
    passages: Mapping[Source, list[Span]] | None = None
    matches: str = ""
    shortened_texts: int = 0
    is_cut: bool = False
    is_too_large: bool = False

    @property
    def left_out_turns(self) -> int:
        """Those that are neither shown nor in the summary."""
        return self.start - (self.summary.turns if self.summary.text else 0)

    @property
    def shown(self) -> list[int]:
        return sorted({*self.pinned, *range(self.start, len(self.chat.finished))})

    def longest(self, index: int, of_earlier: int) -> int:
        """The most that a turn's question or reply may take."""
        is_last = index == len(self.chat.finished) - 1
        if index in self.pinned:
            return UNLIMITED
        return self.longest_last if is_last else of_earlier

    def keeps(self, call: Call) -> bool:
        return call in self.kept or call in self.pins
