"""Phase 2 as one reply sees it: the summary to carry, waited for only if it is missing."""

import asyncio
import time
from dataclasses import dataclass

from .compress import Compressor, Job
from .host import Caller
from .policy import Policy
from .report import Fallback, Skip, log_fallback
from .status import Status
from .table import Scope, Summary
from .threads import think

QUIET_SECONDS = 2.0


@dataclass
class Summaries:
    """`barred` is why no call may be made. `patience` is the reply's time left to wait."""

    jobs: Compressor
    caller: Caller
    scope: Scope
    barred: Skip | None
    patience: float
    heavy: bool
    status: Status
    fallback: Fallback | None = None

    async def planned(self, policy: Policy) -> tuple[Summary, str, int]:
        """Asks the database only when what is in memory does not suffice."""
        store = self.jobs.store
        plan = await think(self.heavy, policy.plan, store.known(self.scope))
        if plan[1] and not self.scope.opening:
            await store.refresh(self.scope)
            plan = await think(self.heavy, policy.plan, store.known(self.scope))
        return plan

    async def get(self, policy: Policy) -> tuple[Summary, str]:
        """The best summary to be had, and the trigger that asked for a newer one."""
        summary, trigger, due = await self.planned(policy)
        # The job that is running may be for another branch, so a second may be needed.
        for _ in range(2):
            if due and not self.fallback:
                self.fallback = await self.waited(policy)
                summary, _, due = await self.planned(policy)
        return summary, trigger

    async def prepared(self, policy: Policy) -> Summary:
        """The same between replies, when nobody is waiting and nobody is told."""
        summary, _, due = await self.planned(policy)
        if due and isinstance(job := self.started(policy), Job):
            await asyncio.wait([job.task])
            summary, _, _ = await self.planned(policy)
        return summary

    def started(self, policy: Policy) -> Job | Skip:
        return self.barred or self.jobs.start(self.scope, policy, self.caller.endpoint)

    async def waited(self, policy: Policy) -> Fallback | None:
        job = self.started(policy)
        if isinstance(job, Skip):
            log_fallback(job)
            return job
        seconds = 0 if job.overdue else self.patience
        began = time.monotonic()
        await asyncio.wait([job.task], timeout=min(QUIET_SECONDS, seconds))
        if not job.task.done() and seconds > QUIET_SECONDS:
            if policy.history.valves.show_status:
                await self.caller.emit(self.status.wait_event())
            await asyncio.wait([job.task], timeout=began + seconds - time.monotonic())
        self.patience -= time.monotonic() - began
        if job.task.done():
            return job.task.result()
        job.overdue, late = True, Fallback("timeout")
        log_fallback(late)
        return late
