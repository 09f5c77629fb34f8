"""A request's message list, read in one pass: its standing instructions, turns and size."""

from typing import NamedTuple

from .messages import Message, images_of, is_question, text_of
from .tally import Tally
from .turns import Stretch, Turn

NO_QUESTION = {"role": "user", "content": "(The chat begins.)"}
UNDERSTOOD = {"role": "assistant", "content": "Understood."}
# Each pass over a long history waits for main memory. So many messages stay in the
# processor's cache from one step of the work to the next.
STRETCH_MESSAGES = 64


class Chat(NamedTuple):
    head: list[Message]
    turns: list[Turn]
    tally: Tally


def parse(messages: list[Message], fingerprints: bool = False) -> Chat:
    """The last of the turns is the running one. `fingerprints` are for `prefix_of`."""
    head: list[Message] = []
    turns: list[Turn] = []
    replies: list[Message] = []
    tally, start, first, results = Tally(), 0, 0, 0
    for index, message in enumerate(messages):
        role = message.get("role")
        if role == "assistant":
            if not turns:
                turns.append(Turn(dict(NO_QUESTION), replies))
            replies.append(message)
        elif role != "tool" and is_question(message):
            if index - start >= STRETCH_MESSAGES and turns:
                said = tally.add(batch := messages[start:index])
                if fingerprints:
                    turns[first].stretch = stretch_of(turns[first:], batch, said)
                start, first = index, len(turns)
            turns.append(Turn(message, replies := []))
        elif role in ("system", "developer"):
            head.append(message)
        else:
            results += role == "tool"
            if replies:
                replies.append(message)
    tally.add(messages[start:])
    tally.results = results
    unanswered = len(turns) > 1 and turns[0].replies in ([], [UNDERSTOOD])
    if unanswered and text_of(turns[0].question).startswith("# AGENTS.md"):
        head += carrier(turns.pop(0).question)
    return Chat(head, turns, tally)


def stretch_of(turns: list[Turn], messages: list[Message], said: list[str]) -> Stretch:
    """The roles and the outline tell whose each of the texts is."""
    roles = [message.get("role") for message in messages]
    outline = [(len(turn.replies), *images_of(turn.question)) for turn in turns]
    return Stretch(len(turns), hash((*roles, *outline, *said)))


def carrier(message: Message) -> list[Message]:
    """A turn of its own for a user message that asks nothing."""
    return [message, dict(UNDERSTOOD)]
