"""Summaries in bounded memory and, for saved chats, in the table."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Sequence

from ..chat.cache import Recent, Value
from ..host.database import Database
from .table import LEASE_SECONDS, Scope, Summary, SummaryTable


class Store:
    def __init__(self) -> None:
        self.database = Database(SummaryTable)
        self.memory: Recent[tuple[Scope, str], Summary] = Recent(2048)
        # One for all its jobs, so that none waits for a lease that a failure left behind.
        self.holder = uuid.uuid4().hex

    def on_branch(self, scope: Scope, prefixes: Sequence[str]) -> list[Summary]:
        """Those that belong to these very turns, the shortest reach first."""
        known = (self.memory.get((scope, prefix)) for prefix in prefixes)
        return list(filter(None, known))

    async def in_table(
        self, scope: Scope, action: Callable[[SummaryTable], Value]
    ) -> Value | None:
        """None if the chat is not a saved one, or if the table cannot be asked."""
        return await self.database.run(action) if scope.is_saved else None

    async def load(self, scope: Scope) -> list[Summary] | None:
        """Takes in what any worker stored."""
        stored = await self.in_table(scope, lambda table: table.load(scope))
        for summary in reversed(stored or []):
            known = self.memory.get((scope, summary.prefix))
            if not known or known.progress or not summary.progress:
                self.memory[scope, summary.prefix] = summary
        return stored

    async def save(self, scope: Scope, summary: Summary, replaces: str = "") -> None:
        self.memory.pop((scope, replaces), None)
        self.memory[scope, summary.prefix] = summary
        await self.in_table(scope, lambda table: table.save(scope, summary, replaces))

    async def forget(self, scope: Scope, summaries: list[Summary]) -> None:
        for summary in summaries:
            self.memory.pop((scope, summary.prefix), None)
        await self.in_table(scope, lambda table: table.forget(scope, summaries))

    async def has_chat(self, scope: Scope) -> bool | None:
        return await self.in_table(scope, lambda table: table.has_chat(scope.chat_id))

    @contextlib.asynccontextmanager
    async def lease(self, scope: Scope) -> AsyncIterator[None]:
        """Waits until no other worker is summarizing this chat."""

        async def claim() -> bool | None:
            return await self.in_table(scope, lambda t: t.claim(scope, self.holder))

        async def renew() -> None:
            while True:
                await asyncio.sleep(LEASE_SECONDS / 3)
                await claim()

        while await claim() is False:
            await asyncio.sleep(0.25)
        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewing.cancel()
            await self.in_table(scope, lambda table: table.release(scope, self.holder))
