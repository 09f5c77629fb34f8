"""Summaries in bounded memory and, for saved chats, in the table. A failure of the
database means memory alone."""

import asyncio
import contextlib
import logging
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Generic

from .host import host_table, host_version
from .report import log
from .table import LEASE_SECONDS, ROWS_PER_CHAT, Scope, Summary, SummaryTable
from .tokens import Key, Value

DATABASE_SECONDS = 2.0
SWEEP_SECONDS = 600.0


class Recent(dict[Key, Value], Generic[Key, Value]):
    """Forgets the entries that were set longest ago."""

    def __init__(self, most: int) -> None:
        self.most = most

    def __setitem__(self, key: Key, value: Value) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)
        if len(self) > self.most:
            del self[next(iter(self))]


class Store:
    def __init__(self) -> None:
        self.memory: Recent[Scope, list[Summary]] = Recent(1024)
        self.table: SummaryTable | None = None
        # Threads of its own, so that a locked database cannot use up the host's.
        self.threads = ThreadPoolExecutor(2, "context-filter")
        self.resting_until = 0.0
        # One for all its jobs, so that none waits for a lease that a failure left behind.
        self.holder = uuid.uuid4().hex
        self.sweeper: asyncio.Task[None] | None = None

    async def run(self, action: Callable[[SummaryTable], Value]) -> Value | None:
        def on_table() -> Value:
            self.table = self.table or host_table()
            return action(self.table)

        if not host_version() or time.monotonic() < self.resting_until:
            return None
        try:
            async with asyncio.timeout(DATABASE_SECONDS):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self.threads, on_table)
        except Exception as error:
            log("store_failed", logging.WARNING, error=type(error).__name__)
            self.resting_until = time.monotonic() + 2 * DATABASE_SECONDS
            return None

    def known(self, scope: Scope) -> list[Summary]:
        return self.memory.get(scope, [])

    async def refresh(self, scope: Scope) -> None:
        """Takes in what other workers stored, and stores what a failure left unstored."""
        before = self.known(scope)
        stored = None if scope.opening else await self.run(lambda t: t.load(scope))
        if stored is None or self.known(scope) != before:
            return
        self.memory[scope] = stored
        reach = max((summary.turns for summary in stored), default=0)
        for summary in reversed(before):
            if summary.turns > reach:
                await self.save(scope, summary)

    async def save(self, scope: Scope, summary: Summary, replaces: str = "") -> None:
        gone = (summary.prefix, replaces)
        others = [known for known in self.known(scope) if known.prefix not in gone]
        self.memory[scope] = [summary, *others][:ROWS_PER_CHAT]
        if not scope.opening:
            await self.run(lambda table: table.save(scope, summary, replaces))

    async def first_showing(self, scope: Scope, summary: Summary) -> bool:
        """True once for each summary, whichever worker asks."""
        shown = replace(summary, shown=True)
        if shown not in self.known(scope):
            await self.refresh(scope)
        if shown in self.known(scope):
            return False
        await self.save(scope, shown)
        return True

    @contextlib.asynccontextmanager
    async def lease(self, scope: Scope) -> AsyncIterator[None]:
        """Waits until no other worker is summarizing this chat."""
        if scope.opening:
            yield
            return

        async def renew() -> None:
            while True:
                await asyncio.sleep(LEASE_SECONDS / 3)
                await self.run(lambda table: table.claim(scope, self.holder))

        while await self.run(lambda table: table.claim(scope, self.holder)) is False:
            await asyncio.sleep(0.25)
        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewing.cancel()
            await self.run(lambda table: table.release(scope, self.holder))

    def keep_swept(self) -> None:
        if self.sweeper is None and host_version():
            self.sweeper = asyncio.create_task(sweep_while_loaded(weakref.ref(self)))


async def sweep_while_loaded(loaded: Callable[[], Store | None]) -> None:
    """The host has no unload hook, so this ends when the filter has been replaced."""
    while store := loaded():
        await store.run(SummaryTable.sweep)
        del store
        await asyncio.sleep(SWEEP_SECONDS)
