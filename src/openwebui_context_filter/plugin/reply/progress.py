"""A reply's rounds. The host builds each later request on what the first one returned,
so the chat as it came has to be put together again."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..chat.messages import SYSTEM_ROLES, Message, flat, is_question, text_of
from ..chat.rounds import split
from ..chat.turns import Chat, Reading, read
from ..render.view import View
from ..summary.plan import NO_SUMMARY
from ..summary.table import Summary

# Where each request's calls ended: how many there were, and the id of the last.
CallEnds = frozenset[tuple[int, object]]


class Parts(NamedTuple):
    """A request around its running message, which `middle` begins with."""

    system: list[Message]
    before: list[Message]
    middle: list[Message]
    tools: list[Message]

    @classmethod
    def of(cls, body: Message, like: "Parts | None" = None) -> "Parts":
        """The running message is the last question, or is where it is in `like`."""
        system = [dict(m) for m in body["messages"] if m.get("role") in SYSTEM_ROLES]
        rest = [m for m in body["messages"] if m.get("role") not in SYSTEM_ROLES]
        asked = [n for n, message in enumerate(rest) if is_question(message)]
        number = sum(map(is_question, like.before)) if like else len(asked) - 1
        at = asked[number] if 0 <= number < len(asked) else len(rest)
        middle = list(map(dict, rest[at:]))  # the host edits messages in place
        return cls(system, rest[:at], middle, list(body.get("tools") or []))


def undone(came: Message, sent: Message, first: Message) -> Message:
    """A message without the changes of this filter, and with those of any other."""
    text, ours, original = map(text_of, (came, sent, first))
    if came == sent or not isinstance(came.get("content"), str):
        return first
    if original in text:
        return came
    return came | {"content": text.replace(ours, original, 1)}


def restored(came: Parts, sent: Parts, first: Parts, reading: Reading) -> Chat:
    """After a tool whose results can be cited, the host resets the system text and the
    running message, and adds its context again with an empty tag for each page."""
    (question, *loop), own = came.middle, len(sent.middle) - 1
    if loop[:own] == sent.middle[1:]:
        loop = first.middle[1:] + loop[own:]
    tools = first.tools if came.tools == sent.tools else came.tools
    now = read([*came.system, question], [], reading).context
    if citations := tuple(source for source in now.sources if not source.body):
        old = read([*first.system, first.middle[0]], [], reading).context
        documents = tuple(source for source in old.sources if source.body)
        frame = old if documents and not now.is_in_system else now
        messages = [*came.system, *first.before, first.middle[0], *loop]
        context = frame._replace(sources=documents + citations)
        return replace(read(messages, tools, reading), context=context)
    was_emptied = first.system[:1] != sent.system[:1] and not came.system
    system = first.system if was_emptied else came.system
    if came.system and first.system:
        system = [
            undone(came.system[0], (sent.system or [{}])[0], first.system[0]),
            *came.system[1:],
        ]
    question = undone(question, sent.middle[0], first.middle[0])
    return read([*system, *first.before, question, *loop], tools, reading)


@dataclass(frozen=True)
class Progress:
    """What the requests so far have left."""

    chat: Chat
    first: Parts  # the request that the host builds on, as it came
    sent: Parts | None = None  # and as it was sent
    ends: CallEnds = frozenset()
    summary: Summary = NO_SUMMARY
    view: View | None = None
    rewritten: bool = False  # whether a round has been answered after another history

    @classmethod
    def of(cls, body: Message, reading: Reading) -> "Progress":
        first = Parts.of(body)
        return cls(read(body["messages"], first.tools, reading), first)

    def followed_by(self, body: Message, reading: Reading) -> "Progress":
        """After an approval the host loads the history again, and its compaction cuts it."""
        came, earlier = Parts.of(body, self.sent), self.chat.turns
        if (
            self.sent
            and came.middle
            and self.sent.middle
            and same_start(came.before, self.sent.before)
        ):
            chat, progress = restored(came, self.sent, self.first, reading), self
            known = min(len(earlier), len(chat.turns)) - 1  # these have been read
            chat = replace(chat, turns=earlier[:known] + chat.turns[known:])
        else:
            fresh = Progress.of(body, reading)
            chat, progress = fresh.chat, replace(self, first=fresh.first, sent=None)
            if not same_start(fresh.first.before, self.first.before):
                progress = replace(progress, summary=NO_SUMMARY)
        return replace(progress, chat=with_rounds_apart(chat, self.chat, self.ends))

    def sending(self, view: View, summary: Summary) -> "Progress":
        if self.view:
            before = self.view.messages[len(self.view.head) :]
            is_changed = view.messages[len(view.head) :][: len(before)] != before
        else:  # the summary may be newer than the rounds that came with the request
            is_changed = bool(
                summary.turns or view.chosen.is_cut or view.chosen.cut_calls
            )
        rewritten = self.rewritten or (is_changed and bool(view.chosen.rounds))
        ends = self.ends
        if calls := flat(round_.calls for round_ in self.chat.turns[-1].rounds):
            ends |= {(len(calls), (calls[-1].sent or {}).get("id"))}
        return replace(self, ends=ends, summary=summary, view=view, rewritten=rewritten)


def same_start(later: list[Message], earlier: list[Message]) -> bool:
    return list(map(text_of, later[:1])) == list(map(text_of, earlier[:1]))


def with_rounds_apart(chat: Chat, before: Chat, ends: CallEnds) -> Chat:
    last = chat.turns[-1].after(before.turns[-1])
    rounds = list(split(last.rounds, ends))
    if len(rounds) != len(last.rounds):
        last = last.with_rounds(rounds)
    return replace(chat, turns=[*chat.turns[:-1], last])
