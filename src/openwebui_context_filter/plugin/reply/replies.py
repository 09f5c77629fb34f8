"""Finds the reply that a hook belongs to, and catches whatever fails on the way."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable

from ..chat.cache import Recent
from ..chat.messages import Message
from ..chat.turns import has_turns
from ..host.caller import Caller
from ..host.catalog import model_of
from ..host.tags import refusing_tags, with_file_tags, without_answered_images
from ..report import LOG_IDS, log_error
from ..routes.pipe import SUMMARIZING
from ..settings.valves import Valves
from .reply import Reply
from .setup import valves_of
from .status import status_event
from .worker import Worker

FAILED_LINE = "Context Filter failed; the chat is sent whole."


class Replies:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.open: Recent[object, Reply] = Recent(512)

    async def guarded(
        self,
        work: Callable[[Message, Caller, Valves], Awaitable[Message]],
        body: Message,
        caller: Caller,
    ) -> Message:
        """Whatever fails, the request goes out as it came."""
        site = self.worker.valves()  # read once: the host reassigns it for each call
        model = caller.model.get("id") or body.get("model")
        ids = {"chat": caller.chat_id, "user": caller.user_id}
        LOG_IDS.set(ids | {"model": str(model or "")})
        try:
            # With a stateful Responses API the provider holds the history.
            is_stateful = body.get("previous_response_id")
            if SUMMARIZING.get() or is_stateful or not has_turns(body):
                return body
            self.worker.start(caller)
            return await work(body, caller, site)
        except Exception as error:
            log_error("internal_error", error)
            if site.show_status:
                await caller.emit(status_event(FAILED_LINE))
            return body

    async def before_tools(
        self, body: Message, caller: Caller, site: Valves
    ) -> Message:
        if caller.has_request_hook:
            return await self.ready_for_tags(body, caller, site)
        came = body["messages"]
        tagged = await with_file_tags(caller, came) if caller.tags_files else came
        if tagged is came:
            return await self.filtered(body, caller, site, final=False)
        sent = await self.filtered(
            body | {"messages": tagged}, caller, site, final=False
        )
        return sent | {"messages": refusing_tags(sent["messages"])}

    async def ready_for_tags(
        self, body: Message, caller: Caller, site: Valves
    ) -> Message:
        """The host would take tool images for questions, and give them their tags."""
        if not caller.tags_files:
            return body
        valves, _ = valves_of(site, await model_of(caller, caller.model, body), caller)
        if valves.mode in ("off", "fit") or valves.keep_tools or valves.keep_tool_turns:
            return body
        return body | {"messages": without_answered_images(body["messages"])}

    async def filtered(
        self, body: Message, caller: Caller, site: Valves, final: bool = True
    ) -> Message:
        reply = self.open.get(caller.reply_id)
        if reply and reply.caller.metadata is not caller.metadata:
            reply = None  # it has been resumed in a new request
        if reply and reply.settings.is_final == final:
            await reply.take_in(body)
        else:
            earlier = reply
            reply = await Reply.begin(body, caller, site, self.worker, final)
            if earlier:  # a script has called `inlet` too, and passes on its result
                reply.status, reply.session = earlier.status, earlier.session
                reply.progress = earlier.progress
                await reply.take_in(body)
            self.follow(reply)
            await reply.supply.open(reply.progress.chat)
        return await reply.filtered(body)

    def follow(self, reply: Reply) -> None:
        """`outlet` does not come after a cancel or an error, but the host's task ends."""
        key, task = reply.caller.reply_id, asyncio.current_task()
        followed = weakref.ref(reply)  # so that `outlet` can free it before then

        def ended(_: object) -> None:
            if (current := followed()) and current is self.open.get(key):
                self.worker.spawn(lambda: current.end(None))
                # A script, unlike the host, may call each hook in a task of its own.
                if current.caller.request is not None:
                    del self.open[key]

        if reply.caller.is_followed and task:
            self.open[key] = reply
            task.add_done_callback(ended)

    async def end(self, body: Message, caller: Caller) -> None:
        try:
            if reply := self.open.pop(caller.reply_id, None):
                await reply.end((body.get("messages") or [{}])[-1])
        except Exception as error:
            log_error("internal_error", error)
