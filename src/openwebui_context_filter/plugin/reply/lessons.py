"""Windows that a refused request has proved."""

import logging
from typing import NamedTuple

from ..chat.identity import digest
from ..chat.messages import Message
from ..chat.turns import Chat
from ..host.caller import Caller
from ..host.facts import Facts
from ..report import log
from ..routes.overflow import LEAST_LIMIT, excess_in, is_quoted
from ..settings.models import Model
from ..settings.settings import Settings
from ..settings.windows import GUESSED, LEARNED, Window

LESSON_SECONDS = 86_400.0
MOST_MISCOUNT = 1.5  # how many tokens a provider may count for each of ours


class Lesson(NamedTuple):
    window: Window
    helps: bool  # whether the same request would fit it at the next try


class LessonKeys(NamedTuple):
    of_model: str  # for a limit that the provider stated
    of_user: str  # for one that this user could have made up
    of_chat: str  # for a guess


def lesson_keys(
    caller: Caller, model: Model, reported: Window, chat: Chat | None
) -> LessonKeys:
    """They hold the window that a lesson corrects, so it is void once that has changed.
    A direct connection's model is its user's alone, and temporary chats share an id."""
    base, user = str(model.entry.get("id") or model.ids[:1]), caller.user_id
    owner = user if caller.metadata.get("direct") else ""
    opening = chat.turns[0].words[-200:] if chat else ""
    scopes = ((owner,), (user,), (user, caller.chat_id, opening))
    return LessonKeys(*(digest("window", base, str(reported), *s) for s in scopes))


async def lowered_by_lessons(window: Window, keys: LessonKeys, facts: Facts) -> Window:
    lessons = zip(await facts.get(*keys), (LEARNED, LEARNED, GUESSED))
    taught = [Window(int(tokens), source) for tokens, source in lessons if tokens]
    return min([window, *taught], key=lambda each: each.tokens)


def lesson_of(error: str, sent: list[Message], settings: Settings) -> Window | None:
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
    return (
        Window(scaled, GUESSED)
        if is_seen and LEAST_LIMIT <= scaled < window.tokens
        else None
    )


async def learn(
    lesson: Window, keys: LessonKeys, is_trusted: bool, facts: Facts
) -> None:
    stated = keys.of_model if is_trusted else keys.of_user
    key = stated if lesson.source == LEARNED else keys.of_chat
    await facts.set(key, str(lesson.tokens), LESSON_SECONDS)
    log("window_learned", logging.WARNING, **lesson._asdict())
