"""Summaries as one reply sees them. It waits only for one that is missing."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from ..chat.turns import Chat
from ..host.caller import Caller
from ..host.saved import living_prefixes
from ..report import Fallback, Skip, log_fallback
from ..routes.route import Route
from .jobs import Job, Jobs, Order
from .plan import Decision, Plan
from .table import Scope, Summary

QUIET_SECONDS = 2.0


class SummarySource:
    """`ban` tells why no call may be made, by the valves as they are then."""

    def __init__(
        self,
        jobs: Jobs,
        caller: Caller,
        route: Callable[[], Awaitable[Route]],
        ban: Callable[[], Awaitable[Skip | None]],
    ) -> None:
        self.jobs, self.store, self.caller = jobs, jobs.store, caller
        self.route, self.ban = route, ban
        self.scope = Scope(caller.user_id, caller.chat_id, caller.is_saved)
        self.was_saved = False
        self.waited = 0.0
        self.fallback: Fallback | None = None

    async def open(self, chat: Chat) -> None:
        """Brings memory and the table in line with each other and with the chat. A stored
        summary that fits no branch of it covers a message that is gone, so it goes too.
        """
        stored = await self.store.load(self.scope)
        self.was_saved = bool(await self.store.has_chat(self.scope))
        if stored is None or not (stored or self.store.memory):
            return
        own = await asyncio.to_thread(lambda: set(chat.prefixes))
        if others := [summary for summary in stored if summary.prefix not in own]:
            depth = max(summary.turns for summary in others)
            living = await living_prefixes(self.caller, depth)
            gone = [summary for summary in others if summary.prefix not in living]
            await self.store.forget(self.scope, gone)
        for summary in self.store.on_branch(self.scope, chat.prefixes)[-1:]:
            if summary not in stored:
                await self.store.save(self.scope, summary)

    async def decided(self, plan: Plan) -> Decision:
        return await asyncio.to_thread(
            lambda: plan.decide(self.store.on_branch(self.scope, plan.prefixes))
        )

    def newest(self, chat: Chat) -> Summary:
        known = self.store.on_branch(self.scope, chat.prefixes)
        return [Summary(), *(summary for summary in known if not summary.progress)][-1]

    async def check(self) -> None:
        deleted = self.was_saved and await self.store.has_chat(self.scope) is False
        if ban := Skip("withdrawn") if deleted else await self.ban():
            raise ban

    async def started(self, plan: Plan, due: int) -> Job | Skip:
        order = Order(self.scope, plan, self.route, self.check)
        return await self.ban() or self.jobs.start(order, due)

    async def get(self, plan: Plan, tell: Callable[[], Awaitable[None]]) -> Decision:
        """The best summary to be had, and the trigger that asked for a newer one."""
        first = decision = await self.decided(plan)
        # The job that is running may cover too few turns, so a second may be needed.
        for _ in range(2):
            if decision.due and not self.fallback:
                self.fallback = await self.wait(plan, decision.due, tell)
                decision = await self.decided(plan)
        return decision._replace(trigger=first.trigger)

    async def wait(
        self, plan: Plan, due: int, tell: Callable[[], Awaitable[None]]
    ) -> Fallback | None:
        if isinstance(job := await self.started(plan, due), Skip):
            log_fallback(job)
            return job
        patience = plan.settings.valves.summary_timeout_seconds - self.waited
        seconds = 0 if job.overdue else patience
        began = time.monotonic()
        await asyncio.wait([job.task], timeout=min(QUIET_SECONDS, seconds))
        if not job.task.done() and seconds > QUIET_SECONDS:
            await tell()
            await asyncio.wait([job.task], timeout=began + seconds - time.monotonic())
        self.waited += time.monotonic() - began
        if job.task.done():
            return job.task.result()
        job.overdue, late = True, Fallback("timeout")
        log_fallback(late)
        return late

    async def prepare(self, plan: Plan) -> Decision:
        """The same between replies, when nobody is waiting and nobody is told."""
        decision = await self.decided(plan)
        job = await self.started(plan, decision.due) if decision.due else None
        if isinstance(job, Job):
            await asyncio.wait([job.task])
            decision = await self.decided(plan)
        return decision
