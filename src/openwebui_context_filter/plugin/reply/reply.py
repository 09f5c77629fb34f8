"""One reply, from its first request to the summary that is made after it ends."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from ..build import build
from ..chat.calls import RECALL_TOOL
from ..chat.messages import Message, flat, media_of, tool_name
from ..chat.turns import Chat
from ..fit.room import as_counted, comfortable, everything
from ..host.caller import Caller
from ..host.failures import saved_error, watch_for_failure
from ..host.saved import answer_in
from ..host.usage import usage_of
from ..recall.tool import RECALL_SPEC, Recall
from ..render.body import outgoing
from ..render.text import excess_images
from ..render.view import View
from ..report import log
from ..settings.settings import Settings
from ..settings.valves import Valves
from ..summary.forecast import next_plans
from ..summary.plan import Decision, Plan
from ..summary.showing import show_summary
from ..summary.supply import SummarySource
from .access import Access
from .agent import Session, fingerprint, session_for
from .lessons import Lesson, learn, lesson_of
from .progress import Parts, Progress
from .setup import problems_of, reading_for, settings_for
from .status import Status, gauge_line
from .tally import Tally, tally_of
from .worker import Worker


def would_overflow(body: Message, settings: Settings) -> bool:
    messages = as_counted(body["messages"], body.get("tools") or [], settings)
    has_excess = excess_images(flat(map(media_of, messages)), settings)
    return bool(has_excess) or not settings.ruler.within(
        messages, comfortable(settings)
    )


class Reply:
    progress: Progress

    def __init__(
        self, settings: Settings, caller: Caller, worker: Worker, status: Status
    ) -> None:
        self.settings, self.caller, self.worker = settings, caller, worker
        self.reading = reading_for(settings, caller)
        access = Access(settings, caller, worker)
        self.supply = SummarySource(worker.jobs, caller, access.route, access.ban)
        self.status, self.recall = status, Recall()
        self.failure = watch_for_failure(caller)
        self.runnable: Message = {}  # every tool that the host could run for it
        self.session: Session | None = None

    @classmethod
    async def begin(
        cls, body: Message, caller: Caller, site: Valves, worker: Worker, final: bool
    ) -> "Reply":
        settings = await settings_for(site, body, caller, worker, final)
        problems = await problems_of(site, settings.model, caller)
        for problem in problems:
            log("bad_valves", logging.WARNING, problem=problem)
        reply = cls(settings, caller, worker, Status(caller, settings, problems))
        reply.progress = await asyncio.to_thread(Progress.of, body, reply.reading)
        return reply

    async def take_in(self, body: Message) -> None:
        self.progress = await asyncio.to_thread(
            self.progress.followed_by, body, self.reading
        )

    @property
    def is_summarizing(self) -> bool:
        return (
            bool(self.settings.valves.summary_model) and not self.settings.is_oversize
        )

    async def filtered(self, body: Message) -> Message:
        """`progress` holds the chat of this body."""
        settings, chat = self.settings, self.progress.chat
        if await self.leaves_alone(body):
            await self.status.update(None)
            return body
        if settings.valves.mode == "agent":
            body, chat = await self.for_agent(body, chat)
        if settings.has_recall_tool:
            chat = await asyncio.to_thread(self.with_recall, chat)

        plan, decision = Plan(chat, settings), Decision(self.progress.summary)
        get = partial(self.supply.get, tell=self.status.wait)
        if self.is_summarizing and not self.progress.sent:
            decision = await get(plan)
        decision, view = await self.fitted(plan, decision, get)

        sent, tally = await asyncio.to_thread(self.sent, body, view, decision)
        await self.status.update(tally)
        return sent

    async def leaves_alone(self, body: Message) -> bool:
        mode, turns = self.settings.valves.mode, self.progress.chat.turns
        is_steered = mode == "fit" and any(turn.command.name for turn in turns)
        if mode == "fit" and not self.progress.view and not is_steered:
            return not await asyncio.to_thread(would_overflow, body, self.settings)
        return mode == "off"

    async def for_agent(self, body: Message, chat: Chat) -> tuple[Message, Chat]:
        """Only a new session's first request gets the history."""
        if not self.session:
            facts = self.worker.facts
            self.session = await session_for(chat, self.settings, self.caller, facts)
        is_later_round = self.progress.view and chat.running.replies
        if is_later_round or not self.session.is_new:
            chat = replace(chat, turns=chat.turns[len(chat.finished) :])
        return body | {"user": self.session.id}, chat

    def with_recall(self, chat: Chat) -> Chat:
        run = self.recall.recall_context
        self.runnable[RECALL_TOOL] = {"spec": RECALL_SPEC, "callable": run}
        if RECALL_TOOL not in map(tool_name, chat.tools):
            tool = {"type": "function", "function": RECALL_SPEC}
            chat = replace(chat, tools=[*chat.tools, tool])
        if not self.recall.sent and chat.running.may_call(RECALL_TOOL.__eq__):
            # The reply is resumed after an approval, so its look-ups are made again.
            self.recall.sent = build(
                chat, self.supply.newest(chat).memory, self.settings
            )
        return self.recall.answered(chat)

    async def fitted(
        self, plan: Plan, decision: Decision, get: Callable[[Plan], Awaitable[Decision]]
    ) -> tuple[Decision, View]:
        """Turns that Fit leaves out are summarized instead. A summary that exists may do,
        so it is tried before a new one is paid for."""
        built = partial(build, plan.chat, settings=self.settings)
        view = await asyncio.to_thread(built, decision.summary.memory)
        for may_call in (False, True) if self.is_summarizing else ():
            needed = view.chosen.summary_wanted
            if needed and not may_call:
                needed = min(needed, self.supply.newest(plan.chat).turns)
            if needed > decision.summary.turns:
                decision = await get(replace(plan, at_least=needed))
                view = await asyncio.to_thread(built, decision.summary.memory)
        return decision, view

    def sent(
        self, body: Message, view: View, decision: Decision
    ) -> tuple[Message, Tally]:
        progress = self.progress.sending(view, decision.summary)
        body = outgoing(body, view, progress.rewritten)
        self.progress = replace(progress, sent=progress.sent or Parts.of(body))
        self.recall.sent, self.recall.summary = view, decision.summary.text
        tally = tally_of(view, decision.trigger, self.supply.fallback)
        if self.runnable or tally.tools:
            # A tool that the model was not shown must not run if it guesses its name.
            self.runnable = (self.caller.metadata.get("tools") or {}) | self.runnable
            allowed = {k: v for k, v in self.runnable.items() if k not in tally.tools}
            self.caller.metadata["tools"] = allowed
        return body, tally

    @property
    def last_sent(self) -> list[Message]:
        chat, view = self.progress.chat, self.progress.view
        if view:
            return everything(view)
        came = [*chat.messages, {"content": chat.context.text}]
        return as_counted(came, chat.tools, self.settings)

    async def end(self, saved: Message | None) -> None:
        """`saved` is None after a stop or an error, when `outlet` does not come."""
        answer = None if saved is None else answer_in(saved, self.settings.valves)
        error, gauge = self.failure.text or await saved_error(self.caller), ""
        if self.status.has_gauge and not error:
            figures = self.last_sent, usage_of(saved or {}), self.settings
            gauge = await asyncio.to_thread(gauge_line, *figures)
        await self.status.close(await self.lesson(error) if error else None, gauge)
        summary, chat = self.progress.summary, self.progress.chat
        facts = self.worker.facts
        if self.session and error:
            await facts.take(self.session.ticket)
        elif self.session and answer is not None:
            await self.session._replace(answer=fingerprint(answer)).save(facts)
        shows = self.settings.valves.show_summary and self.caller.chat_id
        if shows and summary.text and answer is not None:
            await show_summary(summary, chat, self.caller, facts)
        if self.is_summarizing and self.progress.view:
            self.worker.spawn(lambda: self.prepare_next(answer))

    async def lesson(self, error: str) -> Lesson | None:
        if not (self.settings.valves.manages_history and self.failure.is_providers):
            return None
        sent, progress = self.last_sent, self.progress
        retry = partial(build, progress.chat, progress.summary.memory)
        lesson = await asyncio.to_thread(lesson_of, error, sent, self.settings, retry)
        is_kept = lesson and await learn(
            lesson, bool(self.failure.text), self.caller, self.worker.facts
        )
        return lesson if is_kept else None

    async def prepare_next(self, answer: str | None) -> None:
        """Makes the summary that the next request would otherwise wait for."""
        chat = self.progress.chat
        for plan in await asyncio.to_thread(next_plans, chat, answer, self.settings):
            decision = await self.supply.prepare(plan)
            await self.fitted(plan, decision, self.supply.prepare)
