"""The error that a reply ended in. No hook is told of it, but the host logs and saves it."""

import contextlib
import json
import logging
import sys
import traceback
from contextvars import ContextVar
from dataclasses import dataclass

from ..chat.messages import dig
from .caller import Caller
from .version import internal

WATCHED_LOGGERS = ("open_webui.main", "open_webui.utils.filter")
# The host's functions that run before a provider is called.
BEFORE_PROVIDER = ("process_chat_payload", "process_filter_function")


@dataclass
class Failure:
    """What the host logged of one reply."""

    text: str = ""
    is_providers: bool = True


LOGGED_FAILURE: ContextVar[Failure] = ContextVar("logged_failure")


class ErrorWatch(logging.Filter):
    """Only listens. The host logs a failed request in the task that ran its filters."""

    def filter(self, record: logging.LogRecord) -> bool:
        failure = LOGGED_FAILURE.get(Failure())
        if str(record.msg).startswith("Error processing chat payload"):
            failure.text = record.getMessage().partition(": ")[2]
        for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
            if frame.f_code.co_name.startswith(BEFORE_PROVIDER):
                failure.is_providers = False
        return True


ERROR_WATCH = ErrorWatch("context_filter")


def watch_for_failure(caller: Caller) -> Failure:
    """It is filled in if this task's reply fails."""
    for logger in map(logging.getLogger, WATCHED_LOGGERS if caller.version else ()):
        # The host has no unload hook, so this replaces the watch of an earlier load.
        others = [
            f for f in logger.filters if getattr(f, "name", "") != ERROR_WATCH.name
        ]
        logger.filters = [*others, ERROR_WATCH]
    LOGGED_FAILURE.set(failure := Failure())
    return failure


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
