"""This filter's tables in the host's database. A failure there means memory alone."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from ..chat.cache import Value
from ..report import log
from .version import host_version, internal

DATABASE_SECONDS = 2.0


class Table(ABC):
    """It is created by the first write. Every method blocks, so `Database` runs it."""

    def __init__(self) -> None:
        import sqlalchemy as sql

        self.sql, self.engine = sql, internal("internal.db", "engine")
        self.is_there = False
        schema = internal("env", "DATABASE_SCHEMA")
        self.chats = sql.table("chat", sql.column("id"), schema=schema)
        self.table = self.define(sql, sql.MetaData(schema=schema))

    @abstractmethod
    def define(self, sql: Any, metadata: Any) -> Any: ...

    def exists(self) -> bool:
        if not self.is_there:
            inspector = self.sql.inspect(self.engine)
            self.is_there = inspector.has_table(self.table.name, self.table.schema)
        return self.is_there

    def begin(self) -> Any:
        if not self.exists():
            try:
                self.table.create(self.engine)
            except self.sql.exc.DBAPIError:
                if not self.exists():  # else another worker was quicker
                    raise
        return self.engine.begin()

    def rows(self, query: Any) -> list[Any]:
        with self.engine.connect() as db:
            return list(db.execute(query))

    def select(self, *conditions: Any) -> list[Any]:
        query = self.table.select().where(*conditions)
        return self.rows(query) if self.exists() else []

    def delete(self, *conditions: Any) -> int:
        if not self.exists():
            return 0
        with self.engine.begin() as db:
            return int(db.execute(self.table.delete().where(*conditions)).rowcount)

    def has_chat(self, chat_id: str) -> bool:
        """An API caller can name a chat that does not exist."""
        return bool(self.rows(self.chats.select().where(self.chats.c.id == chat_id)))

    def is_orphan(self) -> Any:
        """A filter is not told when a chat is deleted."""
        return ~self.sql.exists().where(self.chats.c.id == self.table.c.chat_id)


OwnTable = TypeVar("OwnTable", bound=Table)


class Database(Generic[OwnTable]):
    def __init__(self, make: Callable[[], OwnTable]) -> None:
        self.make = make
        self.table: OwnTable | None = None
        # Threads of its own, so that a locked database cannot use up the host's.
        self.threads = ThreadPoolExecutor(3, "context-filter")
        self.resting_until = 0.0

    def attempt(self, action: Callable[[OwnTable], Value]) -> Value:
        table = self.table = self.table or self.make()
        if table.is_there:
            with contextlib.suppress(table.sql.exc.DBAPIError):
                return action(table)
            table.is_there = False  # it may have been dropped
        return action(table)

    async def run(self, action: Callable[[OwnTable], Value]) -> Value | None:
        """None if there is no database, or if it fails."""
        if not host_version() or time.monotonic() < self.resting_until:
            return None
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(DATABASE_SECONDS):
                return await loop.run_in_executor(self.threads, self.attempt, action)
        except Exception as error:
            log("store_failed", logging.WARNING, error=type(error).__name__)
            self.resting_until = time.monotonic() + 2 * DATABASE_SECONDS
            return None
