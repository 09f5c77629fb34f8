"""A request's message list as standing instructions, finished turns and a running turn."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from .blocks import NO_LINES, Block, scrub
from .calls import RECALL_TOOL, Call
from .commands import Command, command_in, question_after
from .documents import Context, Hints, Source, taken_apart
from .identity import prefixes_of, ref_of, turn_key
from .messages import (
    DATA_URL,
    FILE_TAGS,
    SYSTEM_ROLES,
    UNDERSTOOD,
    Message,
    blank,
    flat,
    is_question,
    text_of,
    with_text,
)
from .rounds import Round, rounds_of

NO_QUESTION = {"role": "user", "content": "(The chat begins.)"}


class Reading(NamedTuple):
    """How one reply's requests are read."""

    status_lines: re.Pattern[str] = NO_LINES
    hints: Hints = Hints()
    pack: Callable[[Call], Call] = lambda call: call
    obeys: bool = False  # commands


@dataclass(frozen=True, eq=False)
class Turn:
    """`replies` is all that follows the question, from the first assistant message on.
    The rest is read when asked for: most turns of a long chat are never looked into."""

    came: Message  # the question, with any command
    replies: list[Message]
    reading: Reading
    known: tuple[int, list[Round]] | None = None  # the rounds of so many replies

    @cached_property
    def command(self) -> Command:
        return command_in(self.came) if self.reading.obeys else Command()

    @cached_property
    def question(self) -> Message:
        return question_after(self.command, self.came)

    @property
    def messages(self) -> list[Message]:
        return [self.question, *self.replies]

    @property
    def words(self) -> str:
        """What the user typed."""
        return FILE_TAGS.sub("", text_of(self.question))

    @cached_property
    def key(self) -> str:
        return turn_key(self.came, self.replies)

    @cached_property
    def rounds(self) -> list[Round]:
        read, rounds = self.known or (0, [])
        return [*rounds, *rounds_of(self.replies[read:], self.reading.pack)]

    def after(self, earlier: "Turn") -> "Turn":
        """The same turn, which need not read again what it has in common with `earlier`."""
        read = len(earlier.replies)
        goes_on = self.replies[read:] and self.replies[read]["role"] == "assistant"
        is_same = goes_on and self.replies[:read] == earlier.replies
        return replace(self, known=(read, earlier.rounds)) if is_same else self

    def with_rounds(self, rounds: list[Round]) -> "Turn":
        came = {id(c.answer): c.result for round_ in rounds for c in round_.calls}
        messages = flat(round_.messages for round_ in rounds)
        replies = [with_text(m, came[id(m)]) if id(m) in came else m for m in messages]
        return replace(self, replies=replies, known=(len(replies), rounds))

    @cached_property
    def scrubbed(self) -> list[tuple[Round, list[Block]]]:
        """Each round with only prose for its text, and the blocks that stood in it."""
        found = []
        for round_ in self.rounds:
            text = text_of(round_.opener)
            prose, blocks = scrub(text, self.reading.status_lines)
            if prose is not text:
                round_ = replace(round_, opener=with_text(round_.opener, prose))
            found.append((round_, blocks))
        return found

    @cached_property
    def answer(self) -> str:
        texts = (text_of(round_.opener) for round_, _ in self.scrubbed)
        return "\n\n".join([text for text in texts if not blank(text)])

    @cached_property
    def calls(self) -> list[Call]:
        """Without recall's, which may quote what has since been deleted."""
        calls = flat(
            [*(b.call for b in blocks), *r.calls] for r, blocks in self.scrubbed
        )
        return [call for call in calls if call.name != RECALL_TOOL]

    @property
    def raw_prose(self) -> list[str]:
        """Its replies as they came, parted where a block begins."""
        said = [text_of(m) for m in self.replies if m["role"] == "assistant"]
        return "".join(said).split("<details")

    @cached_property
    def requests(self) -> int:
        blocks = sum(part.startswith(' type="tool_calls"') for part in self.raw_prose)
        return 1 + blocks + sum([bool(m.get("tool_calls")) for m in self.replies])

    @cached_property
    def weight(self) -> int:
        """The tokens of its question and prose, without reading the turn: a token is about
        four bytes in any script."""
        outside = (part.rpartition("</details>")[2] for part in self.raw_prose)
        text = DATA_URL.sub("", "".join([text_of(self.question), *outside]))
        return len(text.encode(errors="replace")) // 4

    def may_call(self, is_wanted: Callable[[str], object]) -> bool:
        """A quick look at the names of its native calls, without reading the turn."""
        for message in self.replies:
            if "tool_calls" in message:
                for call in message["tool_calls"] or ():
                    name = (call.get("function") or {}).get("name") or ""
                    if name == "call_tool" or is_wanted(name):
                        return True
        return False

    @property
    def awaits_reply(self) -> bool:
        """Whether it ends with a result that the model has not answered."""
        ends_in_reply = not self.replies or self.replies[-1]["role"] == "assistant"
        return not ends_in_reply and any(call.answer for call in self.rounds[-1].calls)

    def ref(self, number: int) -> str:
        return ref_of(str(number), text_of(self.question)[-1000:])


@dataclass(frozen=True, eq=False)
class Chat:
    """The host's context and a channel's thread are apart from what people wrote."""

    head: list[Message]
    turns: list[Turn]
    tools: list[Message] = field(default_factory=list)
    context: Context = Context()
    thread: str = ""

    @property
    def asked(self) -> str:
        return self.turns[-1].words

    @cached_property
    def documents(self) -> list[Source]:
        sources = dict.fromkeys([*self.context.sources, Source("", self.thread)])
        return [source for source in sources if source.body]

    @cached_property
    def finished(self) -> list[Turn]:
        """A result that no reply has followed belongs to the running turn, even when a
        user message comes after it."""
        end = len(self.turns) - 1
        for index in reversed(range(end)):
            if self.turns[index].awaits_reply:
                end = index
            elif self.turns[index].replies:
                break
        return self.turns[:end]

    @cached_property
    def running(self) -> Turn:
        first, *later = self.turns[len(self.finished) :]
        replies = first.replies + flat(turn.messages for turn in later)
        return Turn(first.came, replies, first.reading) if later else first

    @cached_property
    def prefixes(self) -> tuple[str, ...]:
        """At index n, the hash of the first n finished turns."""
        return prefixes_of((turn.key for turn in self.finished), self.wish)

    def commanding(self, name: str) -> list[int]:
        """The turns with this command, the newest first."""
        return [n for n, t in enumerate(self.turns) if t.command.name == name][::-1]

    @cached_property
    def compacted(self) -> int:
        """How many turns the user wants summarized."""
        return min(max(self.commanding("compact"), default=0), len(self.finished))

    @cached_property
    def wishes(self) -> list[str]:
        """What each `/compact` was to keep, the newest first."""
        texts = (self.turns[n].command.text for n in self.commanding("compact"))
        return list(filter(None, texts))

    @property
    def wish(self) -> str:
        return self.wishes[0] if self.wishes else ""

    @cached_property
    def pinned(self) -> tuple[int, ...]:
        """The exchange before each `/pin` that is no mere command, the newest first."""
        last, found = None, []
        for index, turn in enumerate(self.turns):
            if turn.command.name == "pin" and last is not None:
                found.append(last)
            if not turn.command.is_all_said and index < len(self.finished):
                last = index
        return tuple(dict.fromkeys(reversed(found)))

    @cached_property
    def messages(self) -> list[Message]:
        return self.head + flat([turn.messages for turn in self.turns])


def has_turns(body: Message) -> bool:
    return any(
        m.get("role") == "assistant" or is_question(m)
        for m in body.get("messages") or ()
    )


def parse(messages: list[Message], reading: Reading) -> Chat:
    head: list[Message] = []
    turns: list[Turn] = []
    replies: list[Message] = []
    for message in messages:
        role = message.get("role")
        if role == "assistant":
            if not turns:
                turns.append(Turn(dict(NO_QUESTION), replies, reading))
            replies.append(message)
        elif role == "user" and is_question(message):
            turns.append(Turn(message, replies := [], reading))
        elif role in SYSTEM_ROLES:
            head.append(message)
        elif replies and role:
            replies.append(message)
    unanswered = len(turns) > 1 and turns[0].replies in ([], [UNDERSTOOD])
    if unanswered and text_of(turns[0].question).startswith("# AGENTS.md"):
        head += [turns.pop(0).question, dict(UNDERSTOOD)]
    return Chat(head, turns)


def between_clears(chat: Chat) -> list[Chat]:
    edges = sorted({0, *chat.commanding("clear"), len(chat.turns)})
    parts = [chat.turns[start:end] for start, end in pairwise(edges)]
    return [replace(chat, turns=turns) for turns in parts or [[]]]


def read(messages: list[Message], tools: list[Message], reading: Reading) -> Chat:
    bare, context, thread = taken_apart(messages, reading.hints)
    chat = between_clears(parse(bare, reading))[-1]
    return Chat(chat.head, chat.turns, tools, context, thread)
