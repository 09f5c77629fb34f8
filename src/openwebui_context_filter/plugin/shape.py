"""One model call's message list, from the history, its summary and the running turn."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from .chat import Chat
from .fit import Fitter
from .loop import Loop
from .marks import end_marked, free_marks, led, loop_marked
from .messages import Message, framed, text_of
from .models import Model, Window
from .notes import lead_text
from .strip import NO_TEXT, History, without_signatures
from .table import Summary
from .tokens import count, exceeds, size, surely_within
from .turns import Round, flat, mended

LEAD_TOKENS = 80  # the summary's frame, and its carrier turn


class Parts(NamedTuple):
    summary: str
    turns: list[list[Message]]
    question: Message
    rounds: list[Round]


class Shaped(NamedTuple):
    body: Message
    start: int  # the first finished turn that is sent
    dropped: int  # how many of those before it Fit left out
    cut: bool
    too_large: bool


@dataclass
class Shaper:
    """`system` is text that the host adds later; `headroom` is for tools that it adds."""

    model: Model
    window: Window
    system: str
    headroom: int
    named: dict[str, str] | None
    loop: Loop

    def shape(
        self, body: Message, chat: Chat, history: History, summary: Summary
    ) -> Shaped:
        running = chat.turns[-1]
        question = running.question
        if question.get("content") is None:
            question = question | {"content": NO_TEXT}
        start = history.first_kept(summary.turns)
        whole = Parts(
            summary.full_text, history.span(start), question, mended(running.rounds)
        )
        parts, too_large = self.fitted(body, chat.head, whole)
        dropped = len(whole.turns) - len(parts.turns)

        now = [parts.question, *flat(parts.rounds)]
        choice, marks = history.valves.cache_control, 0
        if choice == "always" or (choice == "auto" and self.model.claude):
            marks = free_marks(body, chat.head, flat(parts.turns) + now)
        has_summary = bool(parts.summary)
        left_out = start + dropped > summary.turns * has_summary
        lead = lead_text(parts.summary, left_out, history.refs)
        past = led(parts.turns, lead, has_summary and marks > 0)
        marks -= has_summary
        if parts.turns and marks > 0:
            past, marks = end_marked(past), marks - 1
        # Copies, because the host and later filters edit messages in place.
        body = body | {"messages": [*chat.head, *map(dict, past + now)]}
        # A mark on a round that the host goes on rewriting is paid for and never read.
        if marks > 0 and self.loop.is_growing(whole.rounds):
            body = loop_marked(body, self.model.relay)
        return Shaped(body, start + dropped, dropped, parts != whole, too_large)

    def fitted(
        self, body: Message, head: list[Message], whole: Parts
    ) -> tuple[Parts, bool]:
        """The parts that fit, and whether what cannot be cut overflows by itself."""
        window, margin = self.window.tokens, self.model.margin
        tools = json.dumps(body["tools"]) if body.get("tools") else ""
        later = "" if any(self.system in text_of(m) for m in head) else self.system
        fixed = [*head, {"content": later}, {"content": tools}, whole.question]
        room = int((window - self.model.reply_room(window)) / margin) - LEAD_TOKENS
        past = [{"content": whole.summary}, *flat(whole.turns)]
        loop = flat(whole.rounds)
        if surely_within(fixed + past + loop, room - self.headroom):
            return whole, False
        used, loop_size = size(fixed, window), size(loop, room)
        if not exceeds(past, room - self.headroom - used - loop_size):
            return whole, False

        # Past the window no cut helps, but the window may be wrong: leave room to work.
        room = window // 3 if used > window else max(0, room - used)
        room -= min(self.headroom, room * 3 // 4)
        # Rounded, so that a small change in the system text moves no cut.
        room -= room % (1 << (room // 64).bit_length())
        fitter = Fitter(window, room, self.named)
        limit = fitter.allowance(loop_size)
        summary = fitter.clip(whole.summary, limit) if limit > 100 else ""
        turns = fitter.history(whole.turns, limit - count(summary))
        room -= count(summary) + size(flat(turns))
        rounds, note = whole.rounds, ""
        if loop and loop_size > room:
            rounds, note, _ = self.loop.fitted(fitter, rounds, room)
        parts = Parts(summary, turns, framed(whole.question, after=note), rounds)
        if self.model.binds_thinking and parts != whole:
            unsigned = [[without_signatures(first), *rest] for first, *rest in rounds]
            parts = parts._replace(rounds=unsigned)
        return parts, used * margin > window
