"""What the replies of one process share."""

import asyncio
import contextvars
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from ..host.caller import Caller
from ..host.facts import Facts, FactTable
from ..host.saved import save_migrated_valves
from ..host.servers import Servers
from ..host.version import host_version
from ..report import log_error
from ..settings.valves import Valves
from ..summary.jobs import Jobs
from ..summary.store import Store
from ..summary.table import SummaryTable

SWEEP_SECONDS = 600.0


class Worker:
    """`valves` gives those that the host set last."""

    def __init__(self, valves: Callable[[], Valves]) -> None:
        self.valves = valves
        self.jobs, self.facts, self.servers = Jobs(Store()), Facts(), Servers()
        self.background: set[asyncio.Task[None]] = set()
        self.sweeper: asyncio.Task[None] | None = None

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                log_error("internal_error", error)

        task = asyncio.create_task(guarded())
        self.background.add(task)
        task.add_done_callback(self.background.discard)

    def start(self, caller: Caller) -> None:
        """Begins the upkeep of what is stored, at the first request."""
        if self.sweeper is None and host_version():
            self.spawn(lambda: save_migrated_valves(caller))
            sweep = sweep_while_loaded(weakref.ref(self))
            # Its log lines are not about the chat that happened to start it.
            self.sweeper = asyncio.create_task(sweep, context=contextvars.Context())


async def sweep_while_loaded(loaded: Callable[[], Worker | None]) -> None:
    """The host has no unload hook, so this ends when the filter has been replaced."""
    while worker := loaded():
        await worker.jobs.store.database.run(SummaryTable.sweep)
        await worker.facts.database.run(FactTable.sweep)
        del worker
        await asyncio.sleep(SWEEP_SECONDS)
