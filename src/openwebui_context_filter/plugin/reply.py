"""One reply, from its first model call to the summary that is made after it ends."""

import logging
from functools import cached_property

from .chat import NO_QUESTION, Chat, parse
from .compress import Compressor
from .forecast import next_histories, next_turn
from .host import Caller
from .loop import Loop
from .messages import Message, is_tool_images, text_of
from .models import Model
from .phase2 import Summaries
from .policy import NO_SUMMARY, Policy
from .recall import Recall
from .report import Skip, log, status_event, summary_event
from .shape import Shaped, Shaper
from .status import Status
from .strip import History, status_pattern
from .table import Scope
from .tally import Tally
from .threads import is_heavy, think
from .turns import Turn
from .valves import Valves, checked, globs, window_rules

MOST_CHARACTERS, MOST_MESSAGES = 100_000_000, 100_000


class Reply:
    """Later rounds are built from the history as first seen, which recall needs too."""

    def __init__(
        self, valves: Valves, caller: Caller, model: Model, chat: Chat, jobs: Compressor
    ) -> None:
        self.valves, self.problems = checked(valves)
        self.caller, self.model, self.jobs = caller, model, jobs
        self.window = model.window(self.valves)
        self.finished = chat.turns[:-1]
        self.history = History(self.finished, self.valves)
        self.recall = Recall(self.finished, status_pattern(self.valves))
        self.status = Status(self.window)
        self.summary = NO_SUMMARY
        self.summarizing = bool(self.valves.summary_model and self.finished)
        self.heavy = self.oversize = False
        self.sent: list[Turn] = []  # the turns that the host builds later rounds on
        self.loop = Loop()
        self.last: tuple[Message, Chat, Shaper] | None = None

    async def filtered(self, body: Message, chat: Chat, final: bool) -> Message:
        """`final` is for the `request` hook, which sees the body as it will be sent."""
        self.heavy, trigger = is_heavy(chat, self.valves), ""
        if first := self.last is None:
            self.begin(body, chat.tally.characters, final)
        self.follow(chat)
        if final:
            body = self.with_recall(body)
        if first and self.summarizing:
            self.summary, trigger = await self.summaries.get(self.policy(self.history))
        shaper = self.shaper(body, chat, final)
        shaped = await self.shaped(shaper, body, chat)
        if shaped.dropped and self.summarizing:
            policy = self.policy(self.history, at_least=shaped.start)
            self.summary, trigger = await self.summaries.get(policy)
            shaped = await self.shaped(shaper, body, chat)
        unchanged = self.sent and shaped.body["messages"] == body["messages"]
        sent = chat if unchanged else parse(shaped.body["messages"])
        self.sent = self.sent or sent.turns
        self.last = body, chat, shaper
        await self.report(chat.tally, sent.tally, shaped, trigger)
        return shaped.body if final else await self.tagged(chat, shaped)

    def begin(self, body: Message, characters: int, final: bool) -> None:
        for problem in self.problems + window_rules(self.valves.model_windows)[1]:
            log("bad_valves", logging.WARNING, problem=problem)
        if characters > MOST_CHARACTERS or len(body["messages"]) > MOST_MESSAGES:
            log("oversize", logging.WARNING, characters=characters)
            self.oversize, self.summarizing = True, False
        tools = body.get("tools") or (not final and self.caller.adds_tools(body))
        if self.caller.version and not tools:
            # Bedrock refuses calls in the history of a request that has no tools.
            none = {"keep_tools": "", "keep_tool_turns": 0}
            self.history.valves = self.valves.model_copy(update=none)

    def follow(self, chat: Chat) -> None:
        """Takes in what has happened to the list of turns since the first round."""
        opening = text_of(chat.turns[0].question)
        if len(self.sent) > 1 and opening != text_of(self.sent[0].question):
            # The host has loaded the history again, after an approval.
            self.sent = []
        known = len(self.sent) - 1 if self.sent else len(self.finished)
        if len(chat.turns) <= known:
            # The host's own compaction has taken over: what it left is all there is.
            self.finished, self.sent = chat.turns[:-1], chat.turns
            known = len(self.finished)
            self.summary, self.summarizing = NO_SUMMARY, False
        # Another filter, or the host, may add a user message in the middle of a reply.
        turns = self.finished + chat.turns[known:-1]
        if turns != self.history.turns:
            self.history = History(turns, self.history.valves, self.history.refs)
        self.recall.follow(chat.turns[known:])
        self.loop.follow(chat.turns[-1].rounds)

    def with_recall(self, body: Message) -> Message:
        choice = self.valves.recall
        takes_tools = body.get("tools") or self.model.takes_tools or choice == "always"
        runs = self.caller.runs_tools and body.get("stream") and not self.oversize
        if choice == "never" or not (takes_tools and runs):
            return body
        if not (offered := self.recall.offered(body, self.caller.metadata)):
            return body
        if not self.history.refs:
            self.history = History(self.history.turns, self.history.valves, refs=True)
        return offered

    def shaper(self, body: Message, chat: Chat, final: bool) -> Shaper:
        # Found once: from the second round on it is part of the system message.
        system = (
            self.last[2].system
            if self.last
            else self.caller.later_system(chat, self.model)
        )
        headroom, tokens = 0, self.window.tokens
        if self.caller.version and not final:
            # Tool specs, files and the whole tool loop come after `inlet`.
            headroom = (
                max(tokens // 3, 6000) if self.caller.adds_tools(body) else tokens // 10
            )
        named = self.recall.named if self.history.refs else None
        return Shaper(self.model, self.window, system, headroom, named, self.loop)

    async def shaped(self, shaper: Shaper, body: Message, chat: Chat) -> Shaped:
        return await think(
            self.heavy, shaper.shape, body, chat, self.history, self.summary
        )

    async def tagged(self, chat: Chat, shaped: Shaped) -> Message:
        messages = shaped.body["messages"]
        greeted = chat.turns[0].question == NO_QUESTION
        shifted = shaped.start or greeted or any(map(is_tool_images, messages))
        if shifted and self.caller.tags_files:
            messages = await self.caller.with_file_tags(
                messages, shaped.start, chat.turns
            )
        return shaped.body | {"messages": messages}

    def policy(self, history: History, at_least: int = 0) -> Policy:
        budget = min(self.valves.token_budget, self.window.tokens // 3)
        return Policy(history, budget, len(self.finished), at_least)

    @cached_property
    def summaries(self) -> Summaries:
        caller, barred = self.caller, None
        if self.problems:
            barred = Skip("bad_valves", cause=self.problems[0])
        if self.model.matches(globs(self.valves.no_summary_models)):
            barred = Skip("no_summary_models")
        opening = "" if caller.is_saved else self.finished[0].key
        scope = Scope(str(caller.user.get("id") or ""), caller.chat_id, opening)
        patience = self.valves.summary_timeout_seconds
        return Summaries(
            self.jobs, caller, scope, barred, patience, self.heavy, self.status
        )

    async def report(
        self, came: Tally, sent: Tally, shaped: Shaped, trigger: str
    ) -> None:
        before = came.tokens()
        after = before if sent is came else sent.tokens()
        covered = self.summary.turns
        log(
            "trigger",
            turns=len(self.history),
            summarized=covered,
            reason=trigger or "none",
        )
        log(
            "tool_strip",
            before_tokens=f"~{before}",
            after_tokens=f"~{after}",
            deleted_tool_msgs=max(0, came.results - sent.results),
            left_out_turns=shaped.start - covered,
        )
        if shaped.too_large:
            log("too_large", logging.WARNING, **self.window._asdict())
        elif shaped.cut:
            log("fit", **self.window._asdict())
        why = self.summaries.fallback if self.summarizing else None
        why = Skip("oversize") if self.oversize else why
        line = self.status.line(before, after, shaped, covered, why)
        if line and (self.valves.show_status or shaped.too_large):
            await self.caller.emit(status_event(line))

    async def show_summary(self) -> None:
        summary = self.summary
        if summary.text and self.valves.show_status and self.caller.chat_id:
            if await self.jobs.store.first_showing(self.summaries.scope, summary):
                await self.caller.emit(summary_event(summary.full_text, summary.turns))

    async def prepare_next(self, answer: str | None) -> None:
        """Starts the summary that the next request would otherwise wait for."""
        if not self.last:
            return
        body, chat, shaper = self.last
        running, summaries = chat.turns[-1], self.summaries
        summaries.heavy = True  # the answer may be long, and nobody is waiting
        turns, fits_loop = [*self.history.turns, running], not shaper.headroom
        ahead = chat._replace(turns=[await think(True, next_turn, turns, fits_loop)])
        for history in next_histories(self.history, running, answer):
            summary = await summaries.prepared(self.policy(history))
            shaped = await think(True, shaper.shape, body, ahead, history, summary)
            if shaped.dropped:
                await summaries.prepared(self.policy(history, at_least=shaped.start))
