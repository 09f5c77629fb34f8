"""The messages of a request, in their order."""

import json
from dataclasses import dataclass
from functools import cached_property

from ..chat.messages import UNDERSTOOD, Message, flat, framed, is_question, media_of
from ..chat.rounds import mended
from ..select.selection import Selection
from .documents import context_of, head_of, prefixed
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
    history: History
    running: list[Message]

    @cached_property
    def messages(self) -> list[Message]:
        """Matches come last in the history, so that the cached prefix holds."""
        asked = {"role": "user", "content": self.chosen.matches}
        found = [asked, UNDERSTOOD] if self.chosen.matches else []
        messages = [*self.head, *self.history.messages, *found, *self.running]
        settings = self.chosen.settings
        excess = excess_images(flat(map(media_of, messages)), settings)
        for index, message in enumerate(messages if excess else ()):
            gone = media_of(message)[:excess]
            messages[index] = without_images(message, gone, settings)
            excess -= len(gone)
        return messages


def render(chosen: Selection) -> View:
    context, running = context_of(chosen), running_of(chosen)
    asked = max(
        n for n, message in enumerate(running) if n == 0 or is_question(message)
    )
    if not context.is_in_system:
        running[asked] = prefixed(running[asked], context.text)
    return View(chosen, head_of(chosen, context), history_of(chosen), running)


def running_of(chosen: Selection) -> list[Message]:
    """The note of cut calls goes on the first result, which later rounds repeat."""
    question, settings = chosen.question, chosen.settings
    if question.get("content") is None:
        question = question | {"content": "(empty message)"}
    messages = [question, *flat(round_.messages for round_ in mended(chosen.rounds))]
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
