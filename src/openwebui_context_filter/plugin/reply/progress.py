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


@dataclass(frozen=True)
class Progress:
    """What the requests so far have left."""

    chat: Chat
    base: Chat | None = None  # what the host builds on
    finished: int = 0  # how many turns of `chat` the history in `base` stands for
    ends: frozenset[tuple[int, object]] = (
        frozenset()
    )  # where each request's calls ended
    summary: Summary = NO_SUMMARY
    view: View | None = None
    rewritten: bool = False  # whether a round has been answered after another history

    def followed_by(self, came: Chat) -> "Progress":
        base = self.base
        opening = text_of(came.turns[0].question)
        # After an approval the host loads the history again, and its compaction cuts it.
        if (
            base
            and len(came.turns) >= len(base.turns)
            and (not base.finished or opening == text_of(base.turns[0].question))
        ):
            turns = self.chat.turns[: self.finished] + came.turns[len(base.finished) :]
            progress = replace(self, chat=Chat(came.head, turns))
        else:
            is_same = opening == text_of(self.chat.turns[0].question) and len(
                came.turns
            ) >= len(self.chat.turns)
            progress = replace(
                self,
                chat=came,
                base=None,
                summary=self.summary if is_same else NO_SUMMARY,
            )
        return replace(progress, chat=with_rounds_apart(progress.chat, self.ends))

    def sending(self, view: View, summary: Summary) -> "Progress":
        if self.view:
            is_changed = self.view.past != view.past
        else:
            is_changed = bool(
                view.rounds and summary.turns
            )  # it may be newer than they are
        rewritten = (
            self.rewritten
            or is_changed
            or any(event in view.events for event in REWRITES)
        )
        calls = flat(round_.calls for round_ in self.chat.turns[-1].rounds)
        ends = self.ends | {
            (len(calls), (call.sent or {}).get("id")) for call in calls[-1:]
        }
        return replace(self, ends=ends, summary=summary, view=view, rewritten=rewritten)

    def having_sent(
        self, messages: list[Message], status_lines: re.Pattern[str]
    ) -> "Progress":
        if self.base:
            return self
        return replace(
            self, base=parse(messages, status_lines), finished=len(self.chat.finished)
        )


def with_rounds_apart(chat: Chat, ends: frozenset[tuple[int, object]]) -> Chat:
    *earlier, last = chat.turns
    rounds = list(split(last.rounds, ends))
    if len(rounds) == len(last.rounds):
        return chat
    replies = flat(round_.messages for round_ in rounds)
    return Chat(chat.head, [*earlier, Turn(last.question, replies, last.status_lines)])
