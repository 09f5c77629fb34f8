"""The messages of a request, in their order."""

import json
from dataclasses import dataclass
from functools import cached_property

from ..chat.messages import (
    UNDERSTOOD,
    Message,
    flat,
    framed,
    is_empty,
    is_question,
    media_of,
    with_text,
)
from ..chat.rounds import mended
from ..select.selection import Selection
from .arrangement import Places, arranged
from .confirmation import CONFIRM, outcome_of
from .documents import prefixed, system_text
from .history import History, history_of
from .listing import tool_note
from .names import Names
from .notes import result_record
from .text import excess_images, without_images

RUNNING_REF = "current"
CALLS_LEFT_OUT = "Earlier calls of this turn are left out to fit the context."


@dataclass(frozen=True)
class View:
    chosen: Selection
    head: list[Message]
    front: list[Message]  # the whole documents
    history: History
    running: list[Message]

    @cached_property
    def messages(self) -> list[Message]:
        """Matches come last in the history, so that the cached prefix holds."""
        asked = {"role": "user", "content": self.chosen.matches}
        found = [asked, UNDERSTOOD] if self.chosen.matches else []
        messages = self.head + self.front + self.history.messages + found + self.running
        settings = self.chosen.settings
        excess = excess_images(flat(map(media_of, messages)), settings)
        for index, message in enumerate(messages if excess else ()):
            gone = media_of(message)[:excess]
            messages[index] = without_images(message, gone, settings)
            excess -= len(gone)
        return messages


def render(chosen: Selection) -> View:
    places, head = arranged(chosen, system_text(chosen)), chosen.chat.head
    if head and head[0]["role"] != "user":
        head = [with_text(head[0], places.system), *head[1:]]
    documents = {"role": "user", "content": places.front}
    front = [documents, UNDERSTOOD] if places.front else []
    return View(
        chosen,
        [m for m in head if not is_empty(m)],
        front,
        history_of(chosen),
        running_of(chosen, places),
    )


def running_of(chosen: Selection, places: Places) -> list[Message]:
    """The note of cut calls goes on the first result, which later rounds repeat."""
    question, settings, rounds = chosen.question, chosen.settings, mended(chosen.rounds)
    if question.get("content") is None:
        question = question | {"content": "(empty message)"}
    calls = flat(round_.calls for round_ in rounds)
    tags = {id(call.answer): places.results.get(id(call.sent), "") for call in calls}
    loop = flat(round_.messages for round_ in rounds)
    messages = [question, *(framed(m, after=tags.get(id(m), "")) for m in loop)]
    asked = max(
        n for n, message in enumerate(messages) if not n or is_question(message)
    )
    messages[asked] = prefixed(messages[asked], places.question)
    if chosen.chat.turns[-1].command.is_all_said:
        confirm = CONFIRM.format(outcome_of(chosen))
        messages[asked] = framed(messages[asked], after=confirm)
    results = [n for n, message in enumerate(messages) if message["role"] == "tool"]
    first, last = (results[0], results[-1]) if results else (0, 0)
    if chosen.cut_calls:
        note = tool_note(list(chosen.cut_calls), Names(), RUNNING_REF, settings)
        told = f"{CALLS_LEFT_OUT} {note}" if chosen.has_notes else CALLS_LEFT_OUT
        messages[first] = framed(messages[first], told)
    if unsent := list(chosen.unsent_calls):
        note = tool_note(unsent, Names(), RUNNING_REF, settings)
        lines = [f"The last calls are too large to show: {note}"]
        lines += [result_record(call) for call in unsent if call.result]
        messages[last] = framed(messages[last], after="\n".join(lines))
    return messages


def as_message(tools: list[Message]) -> Message:
    """Tool specs, so that they can be measured with the rest."""
    return {"content": json.dumps(tools, ensure_ascii=False) if tools else ""}
