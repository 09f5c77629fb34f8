"""One reply, from its first request to the summary that is made after it ends."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from ..chat.messages import Message
from ..chat.tokens import CL100K
from ..chat.turns import Chat, parse
from ..host.caller import Caller
from ..host.catalog import model_of
from ..host.failures import saved_error, watch_for_failure
from ..recall.tool import RECALL_SPEC, Recall
from ..report import log
from ..settings.settings import Settings
from ..settings.valves import Valves
from ..settings.windows import GUESSED
from ..steps.build import build
from ..steps.images import excess_images
from ..steps.outgoing import outgoing
from ..steps.room import comfortable, everything
from ..steps.trim import trim
from ..steps.view import Event, View
from ..summary.forecast import next_plans
from ..summary.plan import Decision, Plan
from ..summary.showing import show_summary
from ..summary.supply import Supply
from ..summary.table import Summary
from .access import Access
from .agent import Session, fingerprint, session_for
from .lessons import Lesson, learn, lesson_keys, lesson_of
from .progress import Progress
from .setup import problems_of, settings_for, valves_of
from .status import Report, Status
from .worker import Worker


def tools_of(body: Message) -> str:
    return json.dumps(body["tools"]) if body.get("tools") else ""


def would_overflow(body: Message, settings: Settings) -> bool:
    added = [{"content": tools_of(body)}, {"content": settings.later_system}]
    limit = comfortable(settings) - settings.headroom
    fits = settings.ruler.within(body["messages"] + added, limit)
    return not fits or bool(excess_images(body["messages"], settings))


class Reply:
    def __init__(
        self,
        settings: Settings,
        caller: Caller,
        worker: Worker,
        status: Status,
        progress: Progress,
    ) -> None:
        self.settings, self.caller, self.worker = settings, caller, worker
        self.status, self.progress = status, progress
        access = Access(settings, caller, worker)
        self.supply = Supply(worker.jobs, caller, access.route, access.ban)
        self.recall = Recall(settings)
        self.failure = watch_for_failure(caller)
        self.session: Session | None = None

    @classmethod
    async def begin(
        cls,
        body: Message,
        caller: Caller,
        site: Valves,
        worker: Worker,
        final: bool,
        earlier: "Reply | None",
    ) -> "Reply":
        """`earlier` is the same reply at `inlet`, where a script calls both hooks."""
        model = await model_of(caller, caller.model, body)
        lines = valves_of(site, model, caller)[0].status_pattern
        chat = await asyncio.to_thread(parse, body["messages"], lines)
        settings = await settings_for(site, model, chat, body, caller, worker, final)
        problems = await problems_of(site, model, caller)
        for problem in problems:
            log("bad_valves", logging.WARNING, problem=problem)
        status = earlier.status if earlier else Status(caller, settings, problems)
        progress = earlier.progress.followed_by(chat) if earlier else Progress(chat)
        reply = cls(settings, caller, worker, status, progress)
        reply.session = earlier.session if earlier else None
        return reply

    async def take_in(self, body: Message) -> None:
        lines = self.settings.valves.status_pattern
        self.progress = await asyncio.to_thread(
            lambda: self.progress.followed_by(parse(body["messages"], lines))
        )

    @property
    def is_summarizing(self) -> bool:
        settings = self.settings
        return bool(settings.valves.summary_model) and not settings.is_oversize

    async def filtered(self, body: Message) -> Message:
        """`progress` holds the chat of this body."""
        settings, chat = self.settings, self.progress.chat
        if await self.leaves_alone(body):
            await self.status.update(None)
            return body
        if settings.has_recall_tool:
            body = self.caller.offer(body, RECALL_SPEC, self.recall.recall_context)
        if settings.valves.mode == "agent":
            body, chat = await self.for_agent(body, chat)

        chat = await asyncio.to_thread(self.with_recalled, chat, tools_of(body))
        plan, decision = Plan(chat, settings), Decision(self.progress.summary)
        get = partial(self.supply.get, tell=self.status.wait)
        if self.is_summarizing and not self.progress.base:
            decision = await get(plan)
        decision, view = await self.fitted(plan, decision, get, tools_of(body))

        sent, report = await asyncio.to_thread(self.sent, body, chat, view, decision)
        await self.status.update(report)
        return sent

    def with_recalled(self, chat: Chat, tools: str) -> Chat:
        if not self.settings.has_recall_tool:
            return chat
        if not self.recall.sent and chat.running.replies:
            # The reply is resumed after an approval, so its look-ups are made again.
            whole = View.of(chat, self.progress.summary.memory, tools)
            self.recall.follow(whole, chat.running, build(whole, self.settings))
        return self.recall.answered(chat)

    async def leaves_alone(self, body: Message) -> bool:
        mode = self.settings.valves.mode
        if mode == "fit" and not self.progress.view:
            return not await asyncio.to_thread(would_overflow, body, self.settings)
        return mode == "off"

    async def for_agent(self, body: Message, chat: Chat) -> tuple[Message, Chat]:
        """Only a new session's first request gets the history."""
        if not self.session:
            facts = self.worker.facts
            self.session = await session_for(chat, self.settings, self.caller, facts)
        is_later_round = self.progress.view and chat.running.replies
        if is_later_round or not self.session.is_new:
            chat = Chat(chat.head, chat.turns[len(chat.finished) :])
        return body | {"user": self.session.id}, chat

    async def fitted(
        self,
        plan: Plan,
        decision: Decision,
        get: Callable[[Plan], Awaitable[Decision]],
        tools: str,
    ) -> tuple[Decision, View]:
        """Turns that Fit leaves out are summarized instead. A summary that exists may do,
        so it is tried before a new one is paid for."""
        view = await asyncio.to_thread(self.built, plan, tools, decision.summary)
        for may_call in (False, True) if self.is_summarizing else ():
            needed = self.turns_to_summarize(view)
            if needed and not may_call:
                needed = min(needed, self.supply.reach(plan))
            if needed > decision.summary.turns:
                decision = await get(replace(plan, at_least=needed))
                view = await asyncio.to_thread(
                    self.built, plan, tools, decision.summary
                )
        return decision, view

    def built(self, plan: Plan, tools: str, summary: Summary) -> View:
        view = View.of(plan.chat, summary.memory, tools)
        if last := self.progress.view:
            # Nothing is searched for a question that is only a forecast.
            matches = (
                last.matches
                if len(plan.chat.turns) <= len(self.progress.chat.turns)
                else ""
            )
            view = replace(view, excerpts=last.excerpts, matches=matches)
        return build(view, self.settings)

    def turns_to_summarize(self, view: View) -> int:
        """Those that Fit has left out, if there is room to send their summary."""
        trimmed = trim(replace(view, start=view.summary.turns), self.settings).start
        has_room = Event.NO_ROOM_FOR_SUMMARY not in view.events
        return view.start if has_room and view.start > trimmed else 0

    def sent(
        self, body: Message, chat: Chat, view: View, decision: Decision
    ) -> tuple[Message, Report]:
        progress = self.progress.sending(view, decision.summary)
        body = outgoing(body, view, self.settings, progress.rewritten)
        self.progress = progress.having_sent(
            body["messages"], self.settings.valves.status_pattern
        )
        self.recall.follow(
            View.of(chat, decision.summary.memory, ""), chat.running, view
        )
        before, after = CL100K.rough(chat.messages), CL100K.rough(body["messages"])
        log_request(chat, body, view, decision, (before, after), self.settings)
        tools = CL100K.rough([{"content": view.tools}])
        return body, Report(view, before + tools, after + tools, self.supply.fallback)

    async def end(self, answer: str | None) -> None:
        """`answer` is None after a stop or an error, when `outlet` does not come."""
        error = self.failure.text or await saved_error(self.caller)
        await self.status.close(await self.lesson(error) if error else None)
        if error and self.session:
            await self.worker.facts.take(self.session.ticket)
        if answer is not None:
            await self.remember(answer)
        if self.is_summarizing and self.progress.view:
            self.worker.spawn(lambda: self.prepare_next(answer))

    async def remember(self, answer: str) -> None:
        summary, facts = self.progress.summary, self.worker.facts
        if self.session:
            await self.session._replace(answer=fingerprint(answer)).save(facts)
        if self.settings.valves.show_summary and summary.text and self.caller.chat_id:
            await show_summary(summary, self.progress.chat, self.caller, facts)

    async def lesson(self, error: str) -> Lesson | None:
        """A guess is kept only where someone is told of it, and if it would help."""
        settings, caller = self.settings, self.caller
        if settings.valves.mode in ("off", "agent") or not self.failure.is_providers:
            return None
        if not (lesson := await asyncio.to_thread(self.drawn_from, error)):
            return None
        if lesson.window.source == GUESSED and not (lesson.helps and caller.chat_id):
            return None
        reported = settings.reported or settings.window
        keys = lesson_keys(caller, settings.model, reported, self.progress.chat)
        is_trusted = bool(self.failure.text) or caller.is_admin
        await learn(lesson.window, keys, is_trusted, self.worker.facts)
        return lesson

    def drawn_from(self, error: str) -> Lesson | None:
        chat, view = self.progress.chat, self.progress.view
        sent = everything(view, self.settings) if view else chat.messages
        if not (window := lesson_of(error, sent, self.settings)):
            return None
        settings = replace(self.settings, window=window)
        tools = view.tools if view else ""
        retry = build(View.of(chat, self.progress.summary.memory, tools), settings)
        is_smaller = everything(retry, settings) != sent or bool(
            settings.shared_reply_cap
        )
        return Lesson(window, is_smaller and Event.TOO_LARGE not in retry.events)

    async def prepare_next(self, answer: str | None) -> None:
        """Makes the summary that the next request would otherwise wait for."""
        tools = self.progress.view.tools if self.progress.view else ""
        chat = self.progress.chat
        for plan in await asyncio.to_thread(next_plans, chat, answer, self.settings):
            decision = await self.supply.prepare(plan)
            await self.fitted(plan, decision, self.supply.prepare, tools)


def log_request(
    chat: Chat,
    body: Message,
    view: View,
    decision: Decision,
    sizes: tuple[int, int],
    settings: Settings,
) -> None:
    def results(messages: list[Message]) -> int:
        return [message.get("role") for message in messages].count("tool")

    log(
        "trigger",
        turns=len(chat.finished),
        summarized=view.summary.turns,
        reason=decision.trigger or "none",
    )
    log(
        "tool_strip",
        before_tokens=f"~{sizes[0]}",
        after_tokens=f"~{sizes[1]}",
        deleted_tool_msgs=max(0, results(chat.messages) - results(body["messages"])),
        left_out_turns=view.left_out_turns,
    )
    if Event.TOO_LARGE in view.events:
        log("too_large", logging.WARNING, **settings.window._asdict())
    elif Event.CUT_TO_FIT in view.events or view.excerpts:
        log("fit", **settings.window._asdict())
