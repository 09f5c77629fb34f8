"""What will be sent, and what happened on the way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from ..chat.calls import Call
from ..chat.messages import (
    UNDERSTOOD,
    Message,
    flat,
    framed,
    is_empty,
    parts_of,
    text_part,
)
from ..chat.rounds import Round, mended
from ..chat.turns import Chat, Turn

RUNNING_REF = "current"
NO_TEXT = "(empty message)"
NO_REPLY = {
    "role": "assistant",
    "content": "No written answer was given to this message.",
}


class Event(Enum):
    """Each comes with a number."""

    OLD_RESULTS_LEFT_OUT = auto()
    LOOP_RESULTS_LEFT_OUT = auto()
    OLD_IMAGES_LEFT_OUT = auto()
    IMAGES_LEFT_OUT = auto()
    TEXTS_SHORTENED = auto()
    MESSAGES_SHORTENED = auto()
    DOCUMENT_PERCENT_SHOWN = auto()
    CUT_TO_FIT = auto()
    NO_ROOM_FOR_SUMMARY = auto()
    TOO_LARGE = auto()


class Exchange(NamedTuple):
    """A finished turn as it is shown."""

    turn: Turn
    question: Message
    replies: list[Message]
    note: str = ""

    @property
    def messages(self) -> list[Message]:
        return [framed(self.question, after=self.note), *self.replies]

    def edited(self, edit: Callable[[Message], Message]) -> "Exchange":
        """With `edit` applied to each of its messages, in their order."""
        question = edit(self.question)
        return self._replace(question=question, replies=list(map(edit, self.replies)))


class Memory(NamedTuple):
    """A summary as the steps see it: what it says, and how many turns it stands for."""

    text: str = ""
    turns: int = 0
    names: tuple[str, ...] = ()


class Lead(NamedTuple):
    """The record of the turns that are not shown."""

    text: str = ""
    images: tuple[Message, ...] = ()
    rounds: tuple[Round, ...] = ()  # pinned calls


class Source(NamedTuple):
    """A document between the host's tags."""

    opening: str
    body: str
    closing: str

    @property
    def text(self) -> str:
        return "".join(self)


class Excerpts(NamedTuple):
    """What stands in for each document."""

    texts: Mapping[Source, str]
    percent_shown: int


@dataclass(frozen=True)
class View:
    finished: list[Turn]
    head: list[Message]
    question: Message
    rounds: list[Round]
    tools: str  # their specs, as JSON
    summary: Memory
    start: int  # the first finished turn that is shown
    exchanges: tuple[Exchange, ...] = ()
    kept: frozenset[Call] = frozenset()  # the calls that stay in those exchanges
    pinned: tuple[Call, ...] = ()
    names: tuple[str, ...] = ()  # the paths and ids of the turns before `start`
    lead: Lead = Lead()
    postscript: str = ""  # results whose calls are too large to send
    # These two are chosen once, and handed on from round to round.
    excerpts: Excerpts | None = None
    matches: str | None = None
    events: Mapping[Event, int] = field(default_factory=dict)

    @classmethod
    def of(cls, chat: Chat, summary: Memory, tools: str) -> "View":
        question = chat.running.question
        if question.get("content") is None:
            question = question | {"content": NO_TEXT}
        rounds = mended(chat.running.rounds)
        return cls(
            chat.finished, chat.head, question, rounds, tools, summary, summary.turns
        )

    def told(self, event: Event, number: int = 1) -> "View":
        return replace(self, events={**self.events, event: number}) if number else self

    def also(self, event: Event, number: int) -> "View":
        """Adds to what an earlier step has told."""
        return self.told(event, self.events.get(event, 0) + number)

    @property
    def left_out_turns(self) -> int:
        """Those that are neither shown nor in the summary."""
        return self.start - (self.summary.turns if self.summary.text else 0)

    @cached_property
    def last_remark(self) -> Message | None:
        """The running message, if it came after a result."""
        return next((r.remark for r in reversed(self.rounds) if r.remark), None)

    @cached_property
    def past(self) -> list[Message]:
        """The lead joins the first shown question where it can: a message of its own
        breaks strict role orders, and the running question is the host's prompt."""
        messages, lead = flat(each.messages for each in self.exchanges), self.lead
        if not lead.text:
            return messages
        if lead.rounds or not messages:
            pinned = flat(round_.messages for round_ in lead.rounds)
            messages = [{"role": "user", "content": ""}, *pinned, UNDERSTOOD, *messages]
        first, *rest = messages
        if lead.images:
            parts = [text_part(lead.text), *lead.images, *parts_of(first)]
            return [first | {"content": parts}, *rest]
        return [framed(first, lead.text), *rest]

    @property
    def found(self) -> list[Message]:
        """Matches come last in the history, so that the cached prefix holds."""
        question = {"role": "user", "content": self.matches}
        return [question, UNDERSTOOD] if self.matches else []

    @cached_property
    def loop(self) -> list[Message]:
        return flat([round_.messages for round_ in mended(self.rounds)])

    @property
    def running(self) -> list[Message]:
        messages = [self.question, *self.loop]
        if self.postscript:
            results = (n for n, m in enumerate(messages) if m["role"] == "tool")
            last = max(results, default=0)
            messages[last] = framed(messages[last], after=self.postscript)
        return messages

    @property
    def messages(self) -> list[Message]:
        return [*self.head, *self.past, *self.found, *self.running]


def asked(turn: Turn) -> Message:
    return (
        turn.question | {"content": NO_TEXT}
        if is_empty(turn.question)
        else turn.question
    )
