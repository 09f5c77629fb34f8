"""A reply's rounds. The host builds each later request on what the first one returned,
so the chat as it came has to be put together again."""

import re
from dataclasses import dataclass, replace

from ..chat.messages import Message, flat, text_of
from ..chat.rounds import split
from ..chat.turns import Chat, Turn, parse
from ..steps.view import Event, View
from ..summary.plan import NO_SUMMARY
from ..summary.table import Summary

REWRITES = (Event.CUT_TO_FIT, Event.LOOP_RESULTS_LEFT_OUT, Event.IMAGES_LEFT_OUT)
# Where each request's calls ended: how many there were, and the id of the last.
CallEnds = frozenset[tuple[int, object]]


@dataclass(frozen=True)
class Progress:
    """What the requests so far have left."""

    chat: Chat
    base: Chat | None = None  # what the host builds on
    finished: int = 0  # how many turns of `chat` the history in `base` stands for
    ends: CallEnds = frozenset()
    summary: Summary = NO_SUMMARY
    view: View | None = None
    rewritten: bool = False  # whether a round has been answered after another history

    def followed_by(self, came: Chat) -> "Progress":
        base = self.base
        # After an approval the host loads the history again, and its compaction cuts it.
        has_no_history = (
            base and not base.finished and len(came.turns) >= len(base.turns)
        )
        if base and (has_no_history or continues(came, base)):
            turns = self.chat.turns[: self.finished] + came.turns[len(base.finished) :]
            progress = replace(self, chat=Chat(came.head, turns))
        else:
            summary = self.summary if continues(came, self.chat) else NO_SUMMARY
            progress = replace(self, chat=came, base=None, summary=summary)
        return replace(
            progress, chat=with_rounds_apart(progress.chat, self.chat, self.ends)
        )

    def sending(self, view: View, summary: Summary) -> "Progress":
        if self.view:
            is_changed = self.view.past != view.past
        else:
            # The summary may be newer than the rounds that came with the request.
            is_changed = bool(view.rounds and summary.turns)
        is_cut = any(event in view.events for event in REWRITES)
        rewritten = self.rewritten or is_changed or is_cut
        ends = self.ends
        if calls := flat(round_.calls for round_ in self.chat.turns[-1].rounds):
            ends |= {(len(calls), (calls[-1].sent or {}).get("id"))}
        return replace(self, ends=ends, summary=summary, view=view, rewritten=rewritten)

    def having_sent(
        self, messages: list[Message], lines: re.Pattern[str]
    ) -> "Progress":
        if self.base:
            return self
        return replace(
            self, base=parse(messages, lines), finished=len(self.chat.finished)
        )


def continues(later: Chat, earlier: Chat) -> bool:
    opening = text_of(earlier.turns[0].question)
    has_opening = text_of(later.turns[0].question) == opening
    return has_opening and len(later.turns) >= len(earlier.turns)


def with_rounds_apart(chat: Chat, before: Chat, ends: CallEnds) -> Chat:
    earlier, last = chat.turns[:-1], chat.turns[-1].after(before.turns[-1])
    rounds = list(split(last.rounds, ends))
    if len(rounds) == len(last.rounds):
        return Chat(chat.head, [*earlier, last])
    replies = flat(round_.messages for round_ in rounds)
    return Chat(chat.head, [*earlier, Turn(last.question, replies, last.status_lines)])
