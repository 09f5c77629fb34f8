"""Windows that a provider's overflow error has taught."""

import asyncio
import logging
import re

from ..chat.identity import digest
from ..chat.messages import Message
from ..host.caller import Caller
from ..host.facts import Facts
from ..report import log
from ..routes.errors import LIMIT, OVERFLOW, RATE_LIMIT, stated_limit
from ..settings.models import Model
from ..settings.settings import Settings
from ..settings.windows import Window

LESSON_SECONDS = 86_400.0
LEAST_TAUGHT, LEAST_GUESSED = 1024, 2048
BYTE_LIMIT = re.compile(
    r"\bbytes\b|\d ?MB\b|entity too large|request_too_large", re.IGNORECASE
)


def lesson_keys(caller: Caller, model: Model) -> tuple[str, str]:
    """For all chats with the model, and for this one. A direct connection is its user's."""
    owner = caller.user_id if caller.metadata.get("direct") else ""
    base = str(model.entry.get("id") or model.ids[:1])
    return digest("window", base, owner), digest(
        "window", base, caller.user_id, caller.chat_id
    )


async def lowered_by_lessons(
    window: Window, caller: Caller, model: Model, facts: Facts
) -> Window:
    taught = [
        Window(int(tokens), "learned")
        for tokens in await facts.get(*lesson_keys(caller, model))
        if tokens
    ]
    return min([window, *taught], key=lambda each: each.tokens)


def lesson_of(error: str, sent: list[Message], settings: Settings) -> tuple[int, bool]:
    """The window that an error teaches, or 0, and whether the provider stated it."""
    error, window, ruler = error[:20_000], settings.window.tokens, settings.ruler
    if (
        not OVERFLOW.search(error)
        or RATE_LIMIT.search(error)
        or BYTE_LIMIT.search(error)
    ):
        return 0, False
    size, told = ruler.rough(sent), LIMIT.search(error)
    # An error may quote the request, and chat text must teach nothing.
    is_quoted = told and any(told[0] in text for text in ruler.contents(sent)[0])
    stated = 0 if is_quoted else stated_limit(error)
    # With headroom, the host has added what the filter never saw.
    could_have_passed = (
        settings.headroom or 2 * size + settings.model.reply_cap > stated
    )
    if LEAST_TAUGHT <= stated < window and could_have_passed:
        return stated, True
    # Otherwise this chat tries with less. Its tokens may cost more than was counted.
    tokens = min(size, window) * 3 // 4 if stated else min(size, window) // 2
    return tokens * (tokens >= LEAST_GUESSED and not settings.headroom), False


async def learn(
    error: str, sent: list[Message], settings: Settings, caller: Caller, facts: Facts
) -> Window | None:
    tokens, is_stated = await asyncio.to_thread(lesson_of, error, sent, settings)
    if not tokens:
        return None
    shared, own = lesson_keys(caller, settings.model)
    await facts.set(shared if is_stated else own, str(tokens), LESSON_SECONDS)
    window = Window(tokens, "learned" if is_stated else "guessed")
    log("window_learned", logging.WARNING, **window._asdict())
    return window
