"""What the next request may look like, so that its summary can be made before it comes."""

from .messages import text_of
from .strip import History
from .tokens import weight
from .turns import Turn

LATELY = 10  # turns
PADDING = " and" * 100


def next_histories(past: History, running: Turn, answer: str | None) -> list[History]:
    """How the host will replay the running turn is not known yet, so there is a high guess
    and a low one. An answer that was not told is taken to be like the one before."""
    if answer is None:
        answer = text_of(past.stripped(len(past) - 1)[-1])
    endings = ({"role": "assistant", "content": t} for t in (answer + PADDING, answer))
    guesses = (Turn(running.question, [*running.replies, end]) for end in endings)
    return [History([*past.turns, guess], past.valves, past.refs) for guess in guesses]


def next_turn(turns: list[Turn], with_loop: bool) -> Turn:
    """The largest of late: the history may have to make room for one like it."""
    recent = [
        Turn(turn.question, turn.loop if with_loop else []) for turn in turns[-LATELY:]
    ]
    return max(recent, key=lambda turn: weight(turn.messages))
