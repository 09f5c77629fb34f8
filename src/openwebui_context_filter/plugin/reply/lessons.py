"""Windows that a provider's overflow error has taught."""

import asyncio
import logging
import re
from collections.abc import Callable
from typing import NamedTuple

from ..chat.identity import digest
from ..chat.messages import Message
from ..host.caller import Caller
from ..host.facts import Facts
from ..host.failures import saved_error
from ..report import log
from ..routes.errors import LIMIT, OVERFLOW, RATE_LIMIT, stated_limit
from ..settings.models import Model
from ..settings.settings import Settings
from ..settings.windows import Window

LESSON_SECONDS = 86_400.0
LEAST_TAUGHT, LEAST_GUESSED = 1024, 2048
LEARNED, GUESSED = "learned", "guessed"
BYTE_LIMIT = re.compile(
    r"\bbytes\b|\d ?MB\b|entity too large|request_too_large", re.IGNORECASE
)


class LessonKeys(NamedTuple):
    of_model: str  # for a limit that the provider stated
    of_user: str  # for one that this user could have made up
    of_chat: str  # for a guess


def lesson_keys(caller: Caller, model: Model) -> LessonKeys:
    """A direct connection's model is its user's alone."""
    base, user = str(model.entry.get("id") or model.ids[:1]), caller.user_id
    owner = user if caller.metadata.get("direct") else ""
    scopes = ((owner,), (user,), (user, caller.chat_id))
    return LessonKeys(*(digest("window", base, *scope) for scope in scopes))


async def lowered_by_lessons(
    window: Window, caller: Caller, model: Model, facts: Facts
) -> Window:
    lessons = await facts.get(*lesson_keys(caller, model))
    taught = [Window(int(tokens), LEARNED) for tokens in lessons if tokens]
    return min([window, *taught], key=lambda each: each.tokens)


def own_limit(error: str, sent: list[Message], settings: Settings) -> int:
    """The limit that an error states, or 0. It may quote the request, which has no say."""
    told, texts = LIMIT.search(error), settings.ruler.contents(sent)[0]
    is_quoted = told and any(told[0] in text for text in [*texts, settings.parameters])
    return 0 if is_quoted else stated_limit(error)


def lesson_of(error: str, sent: list[Message], settings: Settings) -> Window | None:
    is_other_limit = RATE_LIMIT.search(error) or BYTE_LIMIT.search(error)
    if is_other_limit or not OVERFLOW.search(error):
        return None
    stated, size = own_limit(error, sent, settings), settings.ruler.rough(sent)
    # With headroom, the host has added what the filter never saw.
    is_size_known = not settings.headroom
    was_far_below = is_size_known and 2 * size + settings.model.reply_cap <= stated
    if LEAST_TAUGHT <= stated < settings.window.tokens and not was_far_below:
        return Window(stated, LEARNED)
    # Otherwise this chat tries with less. Its tokens may cost more than was counted.
    refused = min(size, settings.window.tokens)
    guess = refused * 3 // 4 if stated else refused // 2
    return Window(guess, GUESSED) if is_size_known and guess >= LEAST_GUESSED else None


async def learn(
    logged: list[str],
    sent: Callable[[], list[Message]],
    settings: Settings,
    caller: Caller,
    facts: Facts,
) -> Window | None:
    """From the error that a reply ended in, if there was one."""
    if not (error := logged[-1] if logged else await saved_error(caller)):
        return None
    window = await asyncio.to_thread(
        lambda: lesson_of(error[:20_000], sent(), settings)
    )
    if window:
        keys = lesson_keys(caller, settings.model)
        stated = keys.of_model if logged or caller.is_admin else keys.of_user
        key = stated if window.source == LEARNED else keys.of_chat
        await facts.set(key, str(window.tokens), LESSON_SECONDS)
        log("window_learned", logging.WARNING, **window._asdict())
    return window
