"""Phase 2's jobs: one at a time for a chat, a few at once, each in pieces."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .notes import resources
from .policy import NO_SUMMARY, Policy
from .prompt import transcript
from .report import Fallback, Skip, log, log_error, log_fallback
from .store import Recent, Store
from .strip import Stripped, status_pattern, strip_turn
from .summarizer import MOST_PIECE_TOKENS, Habits, Summarizer
from .table import Scope, Summary
from .transport import Endpoint
from .turns import prefix_of
from .valves import Valves

MOST_CALLS, MOST_JOBS = 4, 128
COOL_DOWN_SECONDS = 60.0
Connect = Callable[[Valves], Awaitable[Endpoint]]


@dataclass
class Job:
    task: asyncio.Task[Fallback | None]
    overdue: bool = False  # a request has waited for it in vain; no other will


class Backlog:
    """The transcript between a summary and its target, written only as it is needed."""

    def __init__(self, policy: Policy, start: Summary, target: int) -> None:
        self.history, self.summary, self.target = policy.history, start, target
        self.ahead: dict[int, tuple[Stripped, str]] = {}

    @property
    def position(self) -> int:
        """The first turn that is not wholly summarized."""
        return self.summary.turns - bool(self.summary.progress)

    def material(self) -> str:
        status = status_pattern(self.history.valves)
        texts, wanted, skip = [], 6 * MOST_PIECE_TOKENS, self.summary.progress
        for index in range(self.position, self.target):
            if index not in self.ahead:
                turn = strip_turn(self.history.turns[index], status)
                self.ahead[index] = turn, transcript(turn)
            texts.append(self.ahead[index][1][skip : skip + wanted])
            wanted, skip = wanted - len(texts[-1]), 0
            if not wanted:
                break
        return "".join(texts)

    def advance(self, text: str, characters: int) -> Summary:
        turns, progress, calls = self.position, self.summary.progress + characters, []
        while progress and progress >= len(self.ahead[turns][1]):
            turn, written = self.ahead.pop(turns)
            turns, progress = turns + 1, progress - len(written)
            calls += turn.removed
        turns += bool(progress)
        touched = resources(self.summary.resources, calls)
        self.summary = Summary(
            prefix_of(self.history.turns, turns), turns, text, touched, progress
        )
        return self.summary


class Compressor:
    def __init__(self) -> None:
        self.store = Store()
        self.jobs: dict[Scope, Job] = {}
        self.calls = asyncio.Semaphore(MOST_CALLS)
        self.habits: Recent[object, Habits] = Recent(16)
        # By chat and valves, so that correcting a valve ends the cool-down.
        self.failures: Recent[object, tuple[float, float, Fallback]] = Recent(1024)

    def start(self, scope: Scope, policy: Policy, connect: Connect) -> Job | Skip:
        """The job that is running for this chat, else a new one, else why not."""
        if scope in self.jobs:
            return self.jobs[scope]
        key = scope, policy.history.valves.model_dump_json()
        until, rest, failure = self.failures.get(key, (0.0, 0.0, None))
        if failure and time.monotonic() < until:
            return Skip("cooling_down", cause=str(failure))
        if len(self.jobs) >= MOST_JOBS:
            return Skip("busy")

        async def work() -> Fallback | None:
            try:
                await self.summarize(scope, policy, connect)
            except Exception as error:
                if not isinstance(error, Fallback):
                    log_error("internal_error", error)
                    error = Fallback("internal_error")
                # Without its traceback, which would keep the whole chat in memory.
                failure = error.with_traceback(None)
                failure.__context__ = None
                log_fallback(failure)
                if not isinstance(failure, Skip):
                    seconds = max(COOL_DOWN_SECONDS, min(2 * rest, 1800), failure.wait)
                    self.failures[key] = time.monotonic() + seconds, seconds, failure
                return failure
            finally:
                del self.jobs[scope]
            self.failures.pop(key, None)
            return None

        self.jobs[scope] = Job(asyncio.create_task(work()))
        return self.jobs[scope]

    def summarizer(self, endpoint: Endpoint, valves: Valves) -> Summarizer:
        # Learned anew each hour, so that a passing limit does not shrink pieces for good.
        key = endpoint.url, endpoint.model, endpoint.window, time.time() // 3600
        self.habits[key] = self.habits.get(key) or Habits(endpoint.window)
        return Summarizer(endpoint, self.habits[key], valves)

    async def summarize(self, scope: Scope, policy: Policy, connect: Connect) -> None:
        valves = policy.history.valves
        summarizer = self.summarizer(await connect(valves), valves)
        async with self.store.lease(scope):
            await self.store.refresh(scope)
            known = self.store.known(scope)
            _, _, target = await asyncio.to_thread(policy.plan, known)
            earlier = [s for s in policy.on_branch(known) if s.turns <= target]
            backlog = Backlog(policy, earlier[-1] if earlier else NO_SUMMARY, target)
            checkpoint = backlog.summary.prefix if backlog.summary.progress else ""
            while backlog.position < target:
                material = await asyncio.to_thread(backlog.material)
                async with self.calls:
                    text, taken = await summarizer.fold(backlog.summary.text, material)
                summary = await asyncio.to_thread(backlog.advance, text, taken)
                await self.store.save(scope, summary, checkpoint)
                checkpoint = summary.prefix
            if target:
                log("compress", turns=target)
