"""The hooks. What is sent is decided in `build`; `Reply.filtered` gets it its summary."""

from typing import Any

from .chat.messages import Message
from .chat.tokens import VOCABULARY
from .host.caller import Caller, Emitter
from .reply.probe import PROBE_KEY, probe
from .reply.replies import Replies
from .reply.worker import Worker
from .settings.valves import UserValves, Valves


class Filter:
    Valves = Valves
    UserValves = UserValves

    def __init__(self) -> None:
        self.valves = Valves()
        self._replies = Replies(Worker(lambda: self.valves))
        VOCABULARY.load()

    async def inlet(
        self,
        body: Message,
        __user__: Message | None = None,
        __metadata__: Message | None = None,
        __model__: Message | None = None,
        __request__: Any = None,
        __event_emitter__: Emitter | None = None,
        __id__: str = "",
    ) -> Message:
        """Once per reply. Does all the work where the host has no `request` hook."""
        caller = Caller.of(
            __user__, __metadata__, __model__, __request__, __event_emitter__, __id__
        )
        if PROBE_KEY in body and caller.is_admin:
            raise await probe(
                caller, self.valves, body[PROBE_KEY], self._replies.worker
            )
        self._replies.open.pop(caller.reply_id, None)
        return await self._replies.guarded(self._replies.before_tools, body, caller)

    async def request(
        self,
        body: Message,
        __user__: Message | None = None,
        __metadata__: Message | None = None,
        __model__: Message | None = None,
        __request__: Any = None,
        __event_emitter__: Emitter | None = None,
        __id__: str = "",
    ) -> Message:
        """Before every model call, from Open WebUI 0.11.2."""
        caller = Caller.of(
            __user__, __metadata__, __model__, __request__, __event_emitter__, __id__
        )
        return await self._replies.guarded(self._replies.filtered, body, caller)

    async def outlet(
        self,
        body: Message,
        __user__: Message | None = None,
        __metadata__: Message | None = None,
    ) -> Message:
        """After a reply. Changes nothing in the saved chat."""
        await self._replies.end(body, Caller.of(__user__, __metadata__))
        return body
