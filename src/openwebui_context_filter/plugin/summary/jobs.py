"""The jobs that make summaries: one at a time for a branch, a few calls at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..chat.cache import Recent
from ..report import Fallback, Skip, log, log_error, log_fallback
from ..routes.route import GatewayQuirks, Route
from .backlog import Backlog
from .plan import NO_SUMMARY, Plan
from .prompt import wanted_words
from .store import Store
from .summarizer import Guess, Summarizer
from .table import Scope

MOST_CALLS, MOST_JOBS = 4, 128
COOL_DOWN_SECONDS, MOST_COOL_DOWN_SECONDS = 60.0, 1800.0


class Order(NamedTuple):
    """`check` raises once the summary is no longer allowed."""

    scope: Scope
    plan: Plan
    route: Callable[[], Awaitable[Route]]
    check: Callable[[], Awaitable[None]]


@dataclass
class Job:
    task: asyncio.Task[Fallback | None]
    overdue: bool = False  # a request has waited for it in vain; no other will


class Setback(NamedTuple):
    failure: Fallback
    seconds: float
    until: float
    guess: Guess


class Jobs:
    """Jobs and setbacks are known by the hash of the turns that they were to cover."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.running: dict[tuple[Scope, str], Job] = {}
        self.calls = asyncio.Semaphore(MOST_CALLS)
        self.quirks: Recent[object, GatewayQuirks] = Recent(64)
        # Also by valves, so that correcting one ends the cool-down.
        self.setbacks: Recent[object, Recent[str, Setback]] = Recent(1024)

    def start(self, order: Order, due: int) -> Job | Skip:
        """The job that is running for this branch, else a new one, else why not."""
        scope, prefixes = order.scope, order.plan.chat.prefixes
        branch = set(prefixes)
        for (owner, prefix), job in self.running.items():
            if owner == scope and prefix in branch:
                return job
        key = scope, order.plan.settings.valves.model_dump_json()
        setbacks = self.setbacks.get(key) or Recent(64)
        mine = [prefix for prefix in setbacks if prefix in branch]
        last = setbacks[mine[-1]] if mine else None
        if last and time.monotonic() < last.until:
            wait = last.until - time.monotonic()
            return Skip("cooling_down", wait=wait, cause=str(last.failure))
        if len(self.running) >= MOST_JOBS:
            return Skip("busy")

        async def work() -> Fallback | None:
            guess = last.guess if last else Guess()
            try:
                failure = await self.attempt(order, guess)
            finally:
                del self.running[scope, prefixes[due]]
            kept = self.setbacks[key] = self.setbacks.get(key) or setbacks
            for prefix in mine:
                kept.pop(prefix, None)
            if failure and not isinstance(failure, Skip):
                doubled = min(2 * last.seconds, MOST_COOL_DOWN_SECONDS) if last else 0
                seconds = max(COOL_DOWN_SECONDS, doubled, failure.wait)
                kept[prefixes[due]] = Setback(
                    failure, seconds, time.monotonic() + seconds, guess
                )
            return failure

        job = self.running[scope, prefixes[due]] = Job(asyncio.create_task(work()))
        return job

    async def attempt(self, order: Order, guess: Guess) -> Fallback | None:
        try:
            await self.summarize(order, guess)
        except Fallback as error:
            # Without its traceback, which would keep the whole chat in memory.
            failure = error.with_traceback(None)
            failure.__context__ = None
        except Exception as error:
            log_error("internal_error", error)
            failure = Fallback("internal_error")
        else:
            return None
        log_fallback(failure)
        return failure

    async def summarize(self, order: Order, guess: Guess) -> None:
        scope, plan, route = order.scope, order.plan, await order.route()
        # Learned anew each hour, so that a passing limit does not shrink pieces for good.
        key = route.identity, time.time() // 3600
        quirks = self.quirks[key] = self.quirks.get(key) or GatewayQuirks(route.window)
        valves, wish = plan.settings.valves, plan.chat.wish
        summarizer = Summarizer(route, quirks, guess, valves, order.check, wish)
        async with self.store.lease(scope):
            await self.store.load(scope)
            known = self.store.on_branch(scope, plan.prefixes)
            target = (await asyncio.to_thread(plan.decide, known)).due
            earlier = [summary for summary in known if summary.turns <= target]
            backlog = Backlog(plan, earlier[-1] if earlier else NO_SUMMARY, target)
            checkpoint = backlog.summary.prefix if backlog.summary.progress else ""
            words = min(wanted_words(target), plan.settings.window.tokens // 20)
            while backlog.position < target:
                material = await asyncio.to_thread(backlog.material)
                async with self.calls:
                    text, taken = await summarizer.fold(
                        backlog.summary.text, material, words
                    )
                summary = await asyncio.to_thread(backlog.advance, text, taken)
                await self.store.save(scope, summary, checkpoint)
                checkpoint = summary.prefix
            if target:
                log("compress", turns=target)
