"""What the next request may look like, so that its summary can be made before it comes."""

from ..chat.messages import Message, flat, with_text
from ..chat.tokens import CL100K
from ..chat.turns import Chat, Turn
from ..settings.settings import Settings
from .plan import Plan

LATELY = 10  # turns
PADDING = " and" * 100


def next_turn(chat: Chat, settings: Settings) -> Turn:
    """The largest of late: the history may have to make room for one like it."""

    def unanswered(turn: Turn) -> Turn:
        loop = flat(
            r.messages for r in turn.rounds if r.calls and not settings.headroom
        )
        return Turn(turn.question, loop, turn.status_lines)

    return max(
        map(unanswered, chat.turns[-LATELY:]), key=lambda t: CL100K.rough(t.messages)
    )


def next_plans(chat: Chat, answer: str | None, settings: Settings) -> list[Plan]:
    """How the host will replay the last turn is not known yet. So there is a high guess
    and a low one, and a summary covers that turn only if nothing else will do. An answer
    that was not told is taken to be like the one before."""
    *earlier, last = chat.turns
    question = (
        with_text(last.question, settings.typed) if settings.typed else last.question
    )
    coming = next_turn(chat, settings)

    def ended(text: str) -> Chat:
        end: Message = {"role": "assistant", "content": text}
        return Chat(
            chat.head,
            [*earlier, Turn(question, [*last.replies, end], last.status_lines), coming],
        )

    likely = (earlier[-1].answer if earlier else "") if answer is None else answer
    plans = [
        Plan(ended(text), settings, guessed=1) for text in (likely + PADDING, likely)
    ]
    return plans + [Plan(plans[-1].chat, settings)] * bool(answer)
