"""What the host passed to a hook, and what it will do with the request afterwards."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..chat.documents import Hints
from ..chat.messages import SYSTEM_ROLES, Message, dig, flat, text_of, tool_name
from ..settings.rules import API_CALLER
from ..settings.valves import UserValves
from .version import REQUEST_HOOK_SINCE, host_version, internal

Emitter = Callable[[Message], Awaitable[object]]
MOST_TOOLS = 128  # that OpenAI accepts
UNSAVED = ("local:", "temporary:", "channel:")


@dataclass(frozen=True, eq=False)
class Caller:
    """All of it is empty when there is no host."""

    user: Message
    metadata: Message
    model: Message
    request: Any = None
    emitter: Emitter | None = None
    function_id: str = ""
    is_followed: bool = False  # whether later hooks can be told to belong to this reply

    @classmethod
    def of(
        cls,
        user: Message | None,
        metadata: Message | None,
        model: Message | None = None,
        request: Any = None,
        emitter: Emitter | None = None,
        function_id: str = "",
    ) -> "Caller":
        # An empty dict stays the same object: without a message id, that tells its reply.
        given = {} if metadata is None else metadata
        means = request, emitter, function_id
        return cls(user or {}, given, model or {}, *means, metadata is not None)

    @property
    def version(self) -> tuple[int, ...]:
        return () if self.request is None else host_version()

    @property
    def has_request_hook(self) -> bool:
        return self.version >= REQUEST_HOOK_SINCE

    @property
    def user_id(self) -> str:
        return str(self.user.get("id") or "")

    @property
    def is_admin(self) -> bool:
        return self.user.get("role") == "admin"

    @property
    def own_valves(self) -> UserValves:
        given = self.user.get("valves")
        return given if isinstance(given, UserValves) else UserValves()

    @property
    def chat_id(self) -> str:
        return str(self.metadata.get("chat_id") or "")

    @property
    def message_id(self) -> str:
        return str(self.metadata.get("message_id") or "")

    @property
    def is_saved(self) -> bool:
        return bool(self.chat_id) and not self.chat_id.startswith(UNSAVED)

    @property
    def reply_id(self) -> object:
        if not self.message_id:
            return id(self.metadata)
        return self.user_id, self.chat_id, self.message_id

    @property
    def patterns(self) -> list[str]:
        """What it matches in `model_settings`, besides its model's names."""
        return [] if self.chat_id else [API_CALLER]

    @property
    def calls_natively(self) -> bool:
        mode = dig(self.metadata, "params.function_calling")
        return mode != "legacy" and (mode != "default" or self.version >= (0, 10))

    @property
    def runs_tools(self) -> bool:
        """Whether the host, not a client, would run the calls of a streamed reply."""
        return self.calls_natively and bool(self.chat_id and self.message_id)

    @property
    def adds_builtin_tools(self) -> bool:
        wanted = dig(self.model, "info.meta.capabilities.builtin_tools") is not False
        session = self.metadata.get("session_id") or self.version < (0, 10)
        return self.runs_tools and wanted and bool(session)

    @property
    def tags_files(self) -> bool:
        """Whether the host will tag uploads by position after `inlet`."""
        return () < self.version < (0, 12) and self.is_saved and self.adds_builtin_tools

    def adds_tools(self, body: Message) -> bool:
        chosen = body.get("tool_ids") or body.get("terminal_id")
        return bool(self.version) and (self.adds_builtin_tools or bool(chosen))

    def has_documents(self, body: Message) -> bool:
        given = (self.metadata.get("sources"), body.get("files"))
        return any(given) or bool(dig(self.model, "info.meta.knowledge"))

    def told(self, *keys: str) -> str | None:
        """Hosts differ in the key. None if this one has none of them."""
        found = [str(self.metadata[key] or "") for key in keys if key in self.metadata]
        return found[0] if found else None

    @property
    def own_system(self) -> str | None:
        """The system text without documents, with the model's own prompt before it."""
        return self.told("base_system_prompt", "system_prompt")

    def hints(self, later_system: str, is_final: bool) -> Hints:
        own, typed = self.own_system, self.told("base_user_prompt", "user_prompt")
        systems = () if own is None else (own, own.removeprefix(later_system).strip())
        sources = self.metadata.get("sources") or ()
        texts = flat(source.get("document") or () for source in sources)
        first = str(texts[0]) if texts else ""
        return Hints(typed or "", systems, first, is_final or not self.version)

    @property
    def whole_documents(self) -> frozenset[str]:
        """The texts that the host sends in full on every turn. A search gives distances.
        After one in a knowledge base, the ids depend on how many files it has hit."""
        texts: list[object] = []
        for source in self.metadata.get("sources") or ():
            kind, is_searched = dig(source, "source.type"), "distances" in source
            if is_searched and kind != "file":
                break
            if not (is_searched or "tool_result" in source or kind == "web_search"):
                texts += source.get("document") or ()
        return frozenset(str(text) for text in texts if text)

    def later_system(self, first: Message, params: Message) -> str:
        """The model's own system prompt, which the host adds after the filters."""
        chats_own = text_of(first) if first.get("role") in SYSTEM_ROLES else ""
        whole = self.own_system or ""
        # The chat's own system text ends `whole`, and documents may follow it in the chat.
        at = whole.find(chats_own[:40]) if chats_own else -1
        if at >= 0 and chats_own.startswith(whole[at:]):
            whole = whole[:at]
        return whole.strip() or str(params.get("system") or "")

    def can_offer(self, body: Message, spec: Message) -> bool:
        """Not if the name is taken, or if the tools are a client's, which would get a call
        that it cannot run."""
        runnable = self.metadata.get("tools") or {}
        tools = body.get("tools") or []
        taken = spec["name"] in (*runnable, *map(tool_name, tools))
        ours = dig(runnable.get(spec["name"]), "spec") is spec
        clients = body.get("tools") is not None and not runnable
        is_free = ours or not (taken or clients or len(tools) == MOST_TOOLS)
        return self.runs_tools and bool(body.get("stream")) and is_free

    async def emit(self, event: Message) -> None:
        if self.emitter:
            with contextlib.suppress(Exception):
                await self.emitter(event)

    async def setting(self, key: str, old_name: str) -> Any:
        if self.version >= (0, 10):
            return await internal("models.config", "Config").get(key)
        return getattr(self.request.app.state.config, old_name, None)
