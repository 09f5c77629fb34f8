"""Stands in for Open WebUI: calls the filter's hooks as a host does, and reads its log."""

import asyncio
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from ..plugin.chat.messages import Message, text_of, tool_name
from ..plugin.filter import Filter
from .bill import Charge, Provider
from .common import printable
from .hooks import HostedReply, asking, continued
from .saved import SavedChat, SavedTurn
from .site import Site
from .unsaved import tools_of

USAGE = re.compile(r"\| (?:prompt|completion)_tokens=(\d+)")
BACKGROUND_SECONDS = 300


class FilterLog(logging.Handler):
    """Notes each summarizer call's tokens. Shows each kind of warning once, so that a
    fallback does not pass for a result."""

    def __init__(self) -> None:
        super().__init__()
        self.summary_calls: list[int] = []
        self.warned: set[tuple[str, ...]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        kind = tuple(line.split(" | ")[1:3])  # the event and its first field
        if "summary_call" in kind:
            self.summary_calls.append(sum(map(int, USAGE.findall(line))))
        elif record.levelno >= logging.WARNING and kind not in self.warned:
            self.warned.add(kind)
            typer.echo(printable(line), err=True)


@contextmanager
def filter_log() -> Iterator[FilterLog]:
    logger, log = logging.getLogger("context_filter"), FilterLog()
    level = logger.level
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    try:
        yield log
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)


class SameThread(ThreadPoolExecutor):
    """A replay serves nobody else, and changing threads would take two fifths of its time."""

    def submit(
        self, work: Callable[..., Any], /, *args: Any, **named: Any
    ) -> Future[Any]:
        future = Future[Any]()
        future.set_result(work(*args, **named))
        return future


@dataclass(frozen=True)
class Request:
    """One model call, without and with the filter."""

    before: Charge
    after: Charge


@dataclass(frozen=True)
class PlayedTurn:
    model: str
    requests: list[Request]
    summary_calls: list[int]


class Player:
    """Plays one chat's turns, in order."""

    def __init__(
        self, chat: SavedChat, site: Site, subject: Filter, log: FilterLog
    ) -> None:
        self.site, self.subject, self.log = site, subject, log
        self.chat_id = f"temporary:{uuid.uuid4()}"
        self.user = {"id": chat.user_id or "replay", "role": "user"}
        self.tools = tools_of(chat, site)
        self.history = list(chat.head)
        self.unfiltered, self.filtered = Provider(), Provider()

    async def play(self, turn: SavedTurn) -> PlayedTurn:
        """Waits for what the filter begins in the background, as a user who reads would."""
        others = asyncio.all_tasks()
        self.log.summary_calls = []
        # The filter takes the end of the task for the end of the reply.
        requests = await asyncio.create_task(self.reply(turn))
        if background := asyncio.all_tasks() - others:
            await asyncio.wait(background, timeout=BACKGROUND_SECONDS)
        self.history += turn.messages
        return PlayedTurn(turn.model, requests, self.log.summary_calls)

    async def reply(self, turn: SavedTurn) -> list[Request]:
        metadata = {
            "chat_id": self.chat_id,
            "message_id": str(uuid.uuid4()),
            "tools": {tool_name(tool): {} for tool in self.tools},
            "sources": turn.sources.documents,
            "base_user_prompt": text_of(turn.question),
        }
        given = {"__user__": self.user, "__model__": self.site.entry(turn.model)}
        reply = HostedReply(self.subject, __metadata__=metadata, **given)
        opening, loop = asking(self.opening(turn), turn.asked(0)), list[Message]()
        requests = [self.charged(opening, await reply.first_round(opening))]
        for number, round_ in enumerate(turn.tool_rounds, 1):
            asked = turn.asked(number) if turn.sources.cited[number - 1] else ""
            opening, loop = asking(opening, asked), loop + round_
            sent = await reply.later_round(loop, asked)
            requests.append(self.charged(continued(opening, loop), sent))
        await reply.end(self.history + turn.messages)
        return requests

    def charged(self, plain: Message, sent: Message) -> Request:
        return Request(self.unfiltered.charge(plain), self.filtered.charge(sent))

    def opening(self, turn: SavedTurn) -> Message:
        messages = [*self.history, turn.question]
        body = {"model": turn.model, "stream": True, "messages": messages}
        return body | {"tools": self.tools} if self.tools else body
