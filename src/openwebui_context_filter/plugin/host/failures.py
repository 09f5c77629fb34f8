"""The error that a reply ended in. No hook is told of it, but the host logs and saves it."""

import contextlib
import json
import logging
from contextvars import ContextVar

from ..chat.messages import dig
from .caller import Caller
from .version import internal

LOGGED_ERRORS: ContextVar[list[str]] = ContextVar("logged_errors")


class ErrorWatch(logging.Filter):
    """Only listens. The host logs a failed request in the task that ran its filters."""

    def filter(self, record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("Error processing chat payload"):
            LOGGED_ERRORS.get([]).append(record.getMessage())
        return True


ERROR_WATCH = ErrorWatch("context_filter")


def watch_for_errors(caller: Caller) -> list[str]:
    """A list that gets this task's errors."""
    logger, errors = logging.getLogger("open_webui.main"), list[str]()
    if caller.version and ERROR_WATCH not in logger.filters:
        # The host has no unload hook, so this replaces the watch of an earlier load.
        others = [
            f for f in logger.filters if getattr(f, "name", "") != ERROR_WATCH.name
        ]
        logger.filters = [*others, ERROR_WATCH]
    LOGGED_ERRORS.set(errors)
    return errors


async def saved_error(caller: Caller) -> str:
    """An error in a later round is only saved, where the chat's owner can write too. A
    reply that is continued keeps the error that it had before."""
    is_continued = caller.metadata.get("assistant_message_id")
    if is_continued or not (caller.version and caller.is_saved and caller.message_id):
        return ""
    reply = None
    with contextlib.suppress(Exception):
        chats = internal("models.chats", "Chats")
        reply = await chats.get_message_by_id_and_message_id(
            caller.chat_id, caller.message_id
        )
    error = dig(reply, "error.content") or ""
    return error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
