"""The hooks. Each request is stripped, summarized and fitted: see `Reply.filtered`."""

import asyncio
import weakref
from typing import Any

from .chat import parse
from .compress import Compressor
from .host import Caller, Emitter
from .messages import Message, is_question, is_tool_images, text_of
from .probe import PROBE_KEY, probe
from .reply import Reply
from .report import log_error, status_event
from .store import Recent
from .threads import INLINE_MESSAGES, think
from .tokens import VOCABULARY
from .valves import Valves


class Filter:
    Valves = Valves

    def __init__(self) -> None:
        self.valves = Valves()
        self._jobs = Compressor()
        self._replies: Recent[object, Reply] = Recent(512)
        self._endings: set[asyncio.Task[None]] = set()
        VOCABULARY.load()

    async def inlet(
        self,
        body: Message,
        __user__: Message | None = None,
        __metadata__: Message | None = None,
        __model__: Message | None = None,
        __request__: Any = None,
        __event_emitter__: Emitter | None = None,
    ) -> Message:
        """Once per reply. Does all the work where the host has no `request` hook."""
        caller = Caller(
            __user__, __metadata__, __model__, __request__, __event_emitter__
        )
        if PROBE_KEY in body and caller.user.get("role") == "admin":
            raise await probe(caller, self.valves, body[PROBE_KEY])
        self._replies.pop(caller.reply_id, None)
        if not caller.has_request_hook:
            return await self._filtered(body, caller, final=False)
        if caller.tags_files and not self.valves.keeps_results and body.get("messages"):
            return body | {"messages": without_old_images(body["messages"])}
        return body

    async def request(
        self,
        body: Message,
        __user__: Message | None = None,
        __metadata__: Message | None = None,
        __model__: Message | None = None,
        __request__: Any = None,
        __event_emitter__: Emitter | None = None,
    ) -> Message:
        """Before every model call, from Open WebUI 0.11.2."""
        caller = Caller(
            __user__, __metadata__, __model__, __request__, __event_emitter__
        )
        return await self._filtered(body, caller, final=True)

    async def outlet(
        self,
        body: Message,
        __user__: Message | None = None,
        __metadata__: Message | None = None,
    ) -> Message:
        """After a reply that ended well. Changes nothing in the saved chat."""
        reply = self._replies.pop(Caller(__user__, __metadata__).reply_id, None)
        try:
            if reply:
                await reply.show_summary()
                self._end(reply, text_of((body.get("messages") or [{}])[-1]))
        except Exception as error:
            log_error("internal_error", error)
        return body

    async def _filtered(self, body: Message, caller: Caller, final: bool) -> Message:
        valves = self.valves  # the host reassigns it for each call
        try:
            self._jobs.store.keep_swept()
            messages = body.get("messages") or []
            many = len(messages) > INLINE_MESSAGES
            chat = await think(many, parse, messages, bool(valves.summary_model))
            # With a stateful Responses API the provider holds the history.
            if not chat.turns or body.get("previous_response_id"):
                return body
            reply = self._replies.get(caller.reply_id)
            if reply is None or reply.caller.metadata is not caller.metadata:
                name = str(body.get("model") or caller.model.get("id") or "")
                model = await caller.described(name, caller.model, body)
                reply = Reply(valves, caller, model, chat, self._jobs)
                self._follow(reply)
            return await reply.filtered(body, chat, final)
        except Exception as error:
            log_error("internal_error", error)
            if valves.show_status:
                await caller.emit(
                    status_event("Context Filter failed; the chat is sent whole.")
                )
            return body

    def _follow(self, reply: Reply) -> None:
        """`outlet` does not come after a cancel or an error, but the host's task ends."""
        key, task = reply.caller.reply_id, asyncio.current_task()

        followed = weakref.ref(reply)  # so that `outlet` can free it before then

        def ended(_: object) -> None:
            if (current := followed()) and current is self._replies.get(key):
                self._end(current, None)
                # A script, unlike the host, may call each hook in a task of its own.
                if current.caller.request is not None:
                    del self._replies[key]

        if reply.caller.given and task:
            self._replies[key] = reply
            task.add_done_callback(ended)

    def _end(self, reply: Reply, answer: str | None) -> None:
        async def prepare() -> None:
            try:
                await reply.prepare_next(answer)
            except Exception as error:
                log_error("internal_error", error)

        if reply.summarizing:
            task = asyncio.create_task(prepare())
            self._endings.add(task)
            task.add_done_callback(self._endings.discard)


def without_old_images(messages: list[Message]) -> list[Message]:
    """Up to 0.11.4 the host takes tool images for questions when it tags uploads."""
    running = max((n for n, m in enumerate(messages) if is_question(m)), default=0)
    return [m for m in messages[:running] if not is_tool_images(m)] + messages[running:]
