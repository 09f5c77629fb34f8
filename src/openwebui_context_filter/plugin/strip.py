"""Phase 1: finished turns without their tool traffic."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from .messages import Message, blank, framed, media_of, signature, text_of, with_text
from .notes import tool_note
from .scrub import scrub
from .turns import Call, Round, Turn, calls_of, flat, mended, ref_of, with_calls
from .valves import Valves, globs

NO_TEXT = "(empty message)"
NO_REPLY = "No written answer was given to this message."


def status_pattern(valves: Valves) -> re.Pattern[str]:
    return globs(valves.status_lines, "\r\n")


def without_signatures(message: Message) -> Message:
    """Claude's thinking is signed over all earlier messages, so any edit voids it."""
    details = message.get("reasoning_details") or []
    others = [d for d in details if not str(d.get("format")).startswith("anthropic")]
    signed = ("reasoning_details", "thinking_blocks")
    rest = {key: value for key, value in message.items() if key not in signed}
    return rest | {"reasoning_details": others} if others else rest


def replayable(call: Message) -> bool:
    try:
        json.loads(signature(call)[1])
    except (ValueError, RecursionError):
        return False
    return True


def strip_round(
    round_: Round, status: re.Pattern[str], keep: Callable[[str], bool]
) -> tuple[Round, list[Call]]:
    """What stays of a round, and the calls that went."""
    first = round_[0]
    text = text_of(first)
    prose, blocks = scrub(text, status, keep) if text else ("", [])
    if prose is not text:
        first = with_text(first, prose)
    kept, removed = [], [block.glance for block in blocks]
    for sent, call in zip(first.get("tool_calls") or (), calls_of(round_)):
        if keep(call.name) and replayable(sent):
            kept.append(sent)
        else:
            removed.append(call)
    if kept and len(left := with_calls([first, *round_[1:]], kept)) > 1:
        return [without_signatures(left[0]), *left[1:]], removed
    media = [p for p in media_of(first) if "thinking" not in str(p.get("type"))]
    if blank(prose) and not media:
        return [], removed
    plain = len(media) == len(media_of(first))
    return [
        {"role": "assistant", "content": first["content"] if plain else prose}
    ], removed


@dataclass
class Stripped:
    turn: Turn
    replies: list[Message]
    removed: list[Call]

    def messages(self, notes: bool, refs: bool) -> list[Message]:
        question = self.turn.question
        if blank(text_of(question)) and not media_of(question):
            question = question | {"content": NO_TEXT}
        if notes and self.removed:
            note = tool_note(self.removed, self.ref() if refs else "")
            question = framed(question, after=note)
        return [question, *self.replies]

    def ref(self) -> str:
        """A lone result's own ref; else the turn's, which lists those of its parts."""
        calls = [call for round_ in self.turn.rounds for call in calls_of(round_)]
        lone = len(calls) == len(self.removed) == 1 and calls[0].result
        return ref_of(lone or self.turn.key)


def strip_turn(
    turn: Turn,
    status: re.Pattern[str],
    keep: Callable[[str], bool] = lambda name: False,
) -> Stripped:
    stripped = [strip_round(round_, status, keep) for round_ in turn.rounds]
    replies = flat(mended(round_ for round_, _ in stripped))
    if not replies or replies[-1]["role"] != "assistant":
        replies.append({"role": "assistant", "content": NO_REPLY})
    return Stripped(turn, replies, [call for _, calls in stripped for call in calls])


class History:
    """The finished turns of a branch. Each is stripped when first asked for, if ever."""

    def __init__(self, turns: list[Turn], valves: Valves, refs: bool = False) -> None:
        self.turns, self.valves, self.refs = turns, valves, refs
        self.cache: dict[int, list[Message]] = {}

    def __len__(self) -> int:
        return len(self.turns)

    def stripped(self, index: int) -> list[Message]:
        if index not in self.cache:
            valves = self.valves
            recent = index >= len(self) - valves.keep_tool_turns
            kept = globs("*" if recent else valves.keep_tools)
            turn = strip_turn(
                self.turns[index], status_pattern(valves), lambda n: bool(kept.match(n))
            )
            self.cache[index] = turn.messages(valves.tool_notes, self.refs)
        return self.cache[index]

    def span(self, start: int, end: int | None = None) -> list[list[Message]]:
        return [self.stripped(index) for index in range(len(self))[start:end]]

    def first_kept(self, covered: int) -> int:
        """Trims to max_recent_turns in steps, so that the prefix holds between them."""
        step = trim_step(self.valves)
        excess = max(0, len(self) - covered - self.valves.max_recent_turns)
        return covered + -(-excess // step) * step


def trim_step(valves: Valves) -> int:
    return max(1, (valves.max_recent_turns + 1) // 2, min(2, valves.max_recent_turns))
