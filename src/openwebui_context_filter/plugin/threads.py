"""Which work leaves the event loop. Waking a thread costs more than a small job does."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from .chat import Chat
from .messages import text_of
from .notes import SHORT_RESULT
from .valves import Valves

Result = TypeVar("Result")
INLINE_MESSAGES = 1000  # to parse
INLINE_CHARACTERS = 20_000  # to scrub and tokenize
INLINE_DELETED = 500_000  # characters that are at most hashed


async def think(heavy: bool, work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.to_thread(work, *arguments) if heavy else work(*arguments)


def is_heavy(chat: Chat, valves: Valves) -> bool:
    """The long results of finished turns are deleted unread, unless valves keep them."""
    excess = chat.tally.characters - INLINE_CHARACTERS
    if 0 < excess <= INLINE_DELETED and not valves.keeps_results:
        past = (message for turn in chat.turns[:-1] for message in turn.replies)
        lengths = (len(text_of(m)) for m in past if m.get("role") == "tool")
        excess -= sum(length for length in lengths if length > SHORT_RESULT)
    return excess > 0
