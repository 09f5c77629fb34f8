"""Windows that a refused request has proved."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..chat.identity import digest
from ..chat.messages import Message
from ..fit.room import everything
from ..host.caller import Caller
from ..host.facts import Facts
from ..render.view import View
from ..report import log
from ..routes.overflow import LEAST_LIMIT, excess_in, is_quoted
from ..select.selection import Selection
from ..settings.models import Model
from ..settings.settings import Settings
from ..settings.windows import GUESSED, LEARNED, LessonKeys, Window

LESSON_SECONDS = 86_400.0
MOST_MISCOUNT = 1.5  # how many tokens a provider may count for each of ours


class Lesson(NamedTuple):
    retry: Selection  # what the next try would send, in the window that was learned
    helps: bool


def lesson_keys(
    caller: Caller, model: Model, reported: Window, opening: str
) -> LessonKeys:
    """They hold the window that a lesson corrects, so it is void once that has changed.
    A direct connection's model is its user's alone, and temporary chats share an id."""
    base, user = str(model.entry.get("id") or model.ids[:1]), caller.user_id
    owner = user if caller.metadata.get("direct") else ""
    scopes = ((owner,), (user,), (user, caller.chat_id, opening))
    return LessonKeys(*(digest("window", base, str(reported), *s) for s in scopes))


def proved_window(error: str, sent: list[Message], settings: Settings) -> Window | None:
    """What a provider's error proves of the window, given the request that it refused."""
    model, window = settings.model, settings.window
    if not (excess := excess_in(error, model.reply_cap)):
        return None
    size = settings.ruler.rough(sent)
    # With headroom, the host has added what the filter never saw.
    is_seen = not settings.headroom
    if not excess.limit:
        guess = min(size, window.tokens) // 2
        may_guess = is_seen and window.is_guess and guess >= LEAST_LIMIT
        return Window(guess, GUESSED) if may_guess else None
    at_most = size * max(MOST_MISCOUNT, model.margin) + model.reply_cap
    is_of_another = 0 < excess.requested < size // 2
    if is_of_another or (is_seen and at_most <= excess.limit):
        return None
    if excess.limit < window.tokens:
        texts = [*settings.ruler.contents(sent)[0], settings.parameters]
        return Window(
            excess.limit, GUESSED if is_quoted(excess.limit, texts) else LEARNED
        )
    # The window was right, so this chat's text costs more than it was counted at.
    counted = size * model.margin + model.reply_cap
    scaled = int(excess.limit * counted / excess.requested) if excess.requested else 0
    is_lower = is_seen and LEAST_LIMIT <= scaled < window.tokens
    return Window(scaled, GUESSED) if is_lower else None


def lesson_of(
    error: str,
    sent: list[Message],
    settings: Settings,
    retry: Callable[[Settings], View],
) -> Lesson | None:
    if not (window := proved_window(error, sent, settings)):
        return None
    view = retry(replace(settings, window=window))
    differs = everything(view) != sent or settings.shared_reply_cap > 0
    return Lesson(view.chosen, differs and not view.chosen.is_too_large)


async def learn(lesson: Lesson, is_logged: bool, caller: Caller, facts: Facts) -> bool:
    """A guess is kept only where someone is told of it, and if it would help."""
    window, keys = lesson.retry.settings.window, lesson.retry.settings.lessons
    key = keys.of_model if is_logged or caller.is_admin else keys.of_user
    if window.source == GUESSED:
        key = keys.of_chat if lesson.helps and caller.chat_id else ""
    if key:
        await facts.set(key, str(window.tokens), LESSON_SECONDS)
        log("window_learned", logging.WARNING, **window._asdict())
    return bool(key)
