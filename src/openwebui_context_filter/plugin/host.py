"""Everything that this filter knows of Open WebUI's insides."""

import asyncio
import contextlib
import importlib
import re
import sys
import urllib.parse
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from .chat import NO_QUESTION, Chat
from .messages import Message, framed, is_tool_images, text_of
from .models import Model, dig, meant
from .report import Skip
from .table import SummaryTable
from .transport import Endpoint, is_azure, route
from .turns import FILE_TAGS, Turn
from .valves import Valves

Emitter = Callable[[Message], Awaitable[object]]
REQUEST_HOOK_SINCE = (0, 11, 2)
UNSAVED = ("local:", "temporary:", "channel:")


def internal(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"open_webui.{module}"), name)


def version_of(text: str) -> tuple[int, ...]:
    """An unreadable version counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", text)[:3]))
    return numbers if any(numbers) else (sys.maxsize,)


def host_version() -> tuple[int, ...] | None:
    env = sys.modules.get("open_webui.env")
    return version_of(str(getattr(env, "VERSION", ""))) if env else None


def host_table() -> SummaryTable:
    return SummaryTable(
        internal("internal.db", "engine"), internal("env", "DATABASE_SCHEMA")
    )


class Tagged(dict[str, Any]):
    """A user message that already has its own file tags, and ignores the host's.

    Up to 0.11.4 the host pairs user messages with the saved ones by position, after
    `inlet`, so once turns are dropped it offers each message the tags of another.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        old, added = self.get(key), ""
        if isinstance(value, list) and value[1:] == old:
            added = text_of({"content": value[:1]})
        elif isinstance(value, str) and isinstance(old, str) and value.endswith(old):
            added = value.removesuffix(old)
        if not FILE_TAGS.fullmatch(added):
            super().__setitem__(key, value)


class Caller:
    """What the host passed to a hook. All of it is empty when there is no host."""

    def __init__(
        self,
        user: Message | None,
        metadata: Message | None,
        model: Message | None = None,
        request: Any = None,
        emitter: Emitter | None = None,
    ) -> None:
        self.user, self.model = user or {}, model or {}
        self.metadata = {} if metadata is None else metadata
        self.given = metadata is not None
        self.request, self.emitter = request, emitter
        self.version = None if request is None else host_version()

    @property
    def has_request_hook(self) -> bool:
        return (self.version or ()) >= REQUEST_HOOK_SINCE

    @property
    def chat_id(self) -> str:
        return str(self.metadata.get("chat_id") or "")

    @property
    def is_saved(self) -> bool:
        return bool(self.chat_id) and not self.chat_id.startswith(UNSAVED)

    @property
    def reply_id(self) -> object:
        message = self.metadata.get("message_id")
        return (
            (self.user.get("id"), self.chat_id, message)
            if message
            else id(self.metadata)
        )

    @property
    def runs_tools(self) -> bool:
        """Whether the host, not a client, would run the calls of a streamed reply."""
        mode = dig(self.metadata, "params.function_calling")
        native = mode != "legacy" and (
            mode != "default" or (self.version or ()) >= (0, 10)
        )
        return native and bool(self.chat_id and self.metadata.get("message_id"))

    @property
    def adds_builtin_tools(self) -> bool:
        wanted = dig(self.model, "info.meta.capabilities.builtin_tools") is not False
        session = self.metadata.get("session_id") or (self.version or ()) < (0, 10)
        return self.runs_tools and wanted and bool(session)

    @property
    def tags_files(self) -> bool:
        """Whether the host will tag uploads by position after `inlet`."""
        old = self.version is not None and self.version < (0, 12)
        return old and self.is_saved and self.adds_builtin_tools

    def adds_tools(self, body: Message) -> bool:
        return self.adds_builtin_tools or bool(body.get("tool_ids"))

    def later_system(self, chat: Chat, model: Model) -> str:
        """The model's own system prompt, which the host adds after the filters."""
        whole = self.metadata.get("base_system_prompt") or self.metadata.get(
            "system_prompt"
        )
        chats_own = text_of(chat.head[0]) if chat.head else ""
        filled_in = str(whole or "").removesuffix(chats_own).strip()
        return filled_in or str(model.params.get("system") or "")

    async def emit(self, event: Message) -> None:
        if self.emitter:
            with contextlib.suppress(Exception):
                await self.emitter(event)

    async def listed(self, model_id: str) -> Message:
        """The model's entry in the host's list, which may live in Redis."""
        state = self.request.app.state

        def find() -> Message:
            for name in ("MODELS", "OPENAI_MODELS", "OLLAMA_MODELS"):
                models = getattr(state, name, {})
                for key in (model_id, f"{model_id}:latest"):
                    if entry := models.get(key) or models.get(
                        meant(key, models.keys())
                    ):
                        return dict(entry)
            return {}

        return await asyncio.to_thread(find)

    async def described(self, model_id: str, entry: Message, body: Message) -> Model:
        """The model with its base's entry, and its parameters under the request's."""
        params = dig(entry, "info.params") or {}
        base, label = dig(entry, "info.base_model_id"), str(entry.get("name") or "")
        if self.version and not self.metadata.get("direct"):
            with contextlib.suppress(Exception):
                if base:
                    entry = await self.listed(base) or entry
                if base or "info" in entry:
                    row = await internal("models.models", "Models").get_model_by_id(
                        model_id
                    )
                    params = row.params.model_dump()
        asked = {
            key: value for key, value in body.items() if isinstance(value, int | str)
        }
        ids = [name for name in (model_id, base, dig(entry, "openai.id")) if name]
        return Model(ids, entry, params | asked | (body.get("options") or {}), label)

    async def named(self, model_id: str) -> Model:
        entry = await self.listed(model_id)
        return await self.described(entry.get("id", model_id), entry, {})

    async def setting(self, key: str, old_name: str) -> Any:
        if (self.version or ()) >= (0, 10):
            return await internal("models.config", "Config").get(key)
        return getattr(self.request.app.state.config, old_name)

    async def connection(self, kind: str, index: int) -> tuple[str, str, Message]:
        """The address, key and options of an `openai` or `ollama` connection."""
        name = kind.upper()
        urls_key = "api_base_urls" if kind == "openai" else "base_urls"
        urls = (
            await self.setting(f"{kind}.{urls_key}", f"{name}_{urls_key.upper()}") or []
        )
        configs = await self.setting(f"{kind}.api_configs", f"{name}_API_CONFIGS") or {}
        url = str(urls[index]) if index < len(urls) else ""
        config = configs.get(str(index)) or configs.get(url) or {}
        enabled = await self.setting(f"{kind}.enable", f"ENABLE_{name}_API")
        if not enabled or not config.get("enable", True):
            raise Skip("connection_disabled")
        if not url.strip():
            raise Skip("connection_incomplete")
        key = config.get("key")
        if kind == "openai":
            keys = await self.setting("openai.api_keys", "OPENAI_API_KEYS") or []
            key = keys[index] if index < len(keys) else ""
        return url.strip().rstrip("/"), str(key or "").strip(), config

    async def headers(self, url: str, key: str, config: Message) -> dict[str, str]:
        user = internal("models.users", "UserModel").model_construct(**self.user)
        helper = internal("routers.openai", "get_headers_and_cookies")
        making = helper(self.request, url, key, config, self.metadata, user=user)
        if config.get("auth_type") in ("azure_ad", "microsoft_entra_id"):
            # The helper fetches this token with a blocking call.
            making = asyncio.to_thread(asyncio.run, making)
        elif is_azure(config):
            return {"api-key": key, **(await making)[0]}
        return dict((await making)[0])

    async def endpoint(self, valves: Valves) -> Endpoint:
        verify = internal("env", "AIOHTTP_CLIENT_SESSION_SSL") if self.version else True
        name = valves.summary_model
        if valves.summary_base_url:
            url, protocol = self.own_gateway(valves.summary_base_url)
            key = valves.summary_api_key
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            window = Model([name]).window(valves).tokens
            return Endpoint(url, name, protocol, window, headers, verify)
        if not self.version:
            raise Skip("no_connection")
        model = await self.named(name)
        entry = model.entry
        ollama = entry.get("owned_by") == "ollama"
        index = (
            (dig(entry, "ollama.urls") or [None])[0] if ollama else entry.get("urlIdx")
        )
        if "pipe" in entry or entry.get("arena"):
            raise Skip("model_is_pipe")
        if index is None:
            direct = self.metadata.get("direct") and self.model.get("id") == name
            raise Skip("direct_connection" if direct else "model_unknown")
        url, key, config = await self.connection(
            "ollama" if ollama else "openai", index
        )
        name = entry["id"].removeprefix(f"{config.get('prefix_id') or ''}.")
        headers = await self.headers(url, key, config)
        url, protocol = (
            (f"{url}/api/chat", "ollama") if ollama else route(url, name, config)
        )
        options = {"num_ctx": size} if (size := model.params.get("num_ctx")) else {}
        window = model.window(valves).tokens
        return Endpoint(url, name, protocol, window, headers, verify, options)

    def own_gateway(self, address: str) -> tuple[str, str]:
        """The address may be a base, or name the protocol's own path."""
        url = urllib.parse.urlsplit(address)
        base = re.sub("/(chat/completions|responses)$", "", url.path.rstrip("/"))
        if self.version and base in ("/api", "/api/v1", "/openai", "/ollama/v1"):
            _, port = self.request.scope.get("server") or ("", 0)
            local = (f"{name}:{port}" for name in ("localhost", "127.0.0.1", "[::1]"))
            if url.netloc.lower() in (self.request.url.netloc, *local):
                raise Skip("own_api")
        responses = url.path.rstrip("/").endswith("/responses")
        path, protocol = route(base, "", {"api_type": "responses" * responses})
        return url._replace(path=path).geturl(), protocol

    async def with_file_tags(
        self, messages: list[Message], dropped: int, turns: list[Turn]
    ) -> list[Message]:
        """Gives each kept question the tags that it would have had with no turn dropped."""
        stubs = [{"role": "user", "content": ""} for _ in turns]
        add = internal("utils.middleware", "add_file_context")
        saved = stubs[turns[0].question == NO_QUESTION :]
        await add(saved, self.chat_id, SimpleNamespace(id=self.user.get("id")))
        tags = [stub["content"].strip() for stub in stubs[dropped:]]
        tagged = []
        for message in reversed(messages):
            if message["role"] == "user":
                own = tags.pop() if tags and not is_tool_images(message) else ""
                message = Tagged(framed(message, own))
            tagged.append(message)
        return tagged[::-1]
