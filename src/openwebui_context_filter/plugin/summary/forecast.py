"""What the next request may look like, so that its summary can be made before it comes."""

from dataclasses import replace

from ..chat.messages import Message, flat
from ..chat.tokens import CL100K
from ..chat.turns import Chat, Turn
from ..settings.settings import Settings
from .plan import Plan

LATELY = 10  # turns
PADDING = " and" * 100


def next_turn(chat: Chat, settings: Settings) -> Turn:
    """The largest of late: the history may have to make room for one like it."""

    def unanswered(turn: Turn) -> Turn:
        rounds = [] if settings.headroom else turn.rounds
        loop = flat(round_.messages for round_ in rounds if round_.calls)
        return Turn(turn.question, loop, turn.reading._replace(obeys=False))

    recent = map(unanswered, chat.turns[-LATELY:])
    return max(recent, key=lambda turn: CL100K.rough(turn.messages))


def next_plans(chat: Chat, answer: str | None, settings: Settings) -> list[Plan]:
    """How the host will replay the last turn is not known yet. So there is a high guess
    and a low one, and a summary covers that turn only if nothing else will do. An answer
    that was not told is taken to be like the one before."""
    *earlier, last = chat.turns
    coming = next_turn(chat, settings)

    def ended(text: str) -> Chat:
        end: Message = {"role": "assistant", "content": text}
        answered = Turn(last.came, [*last.replies, end], last.reading)
        return replace(chat, turns=[*earlier, answered, coming])

    likely = (earlier[-1].answer if earlier else "") if answer is None else answer
    high, low = ended(likely + PADDING), ended(likely)
    plans = [Plan(high, settings, guessed=1), Plan(low, settings, guessed=1)]
    return [*plans, Plan(low, settings)] if answer else plans
