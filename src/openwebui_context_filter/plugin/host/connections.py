"""The connection that serves a model, with the headers that the host would send."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ..chat.messages import Message, dig
from ..report import Skip
from ..routes.transport import Address
from ..settings.models import Model
from .caller import Caller
from .version import internal


def tls_setting(caller: Caller) -> Any:
    return internal("env", "AIOHTTP_CLIENT_SESSION_SSL") if caller.version else True


def host_user(caller: Caller) -> Any:
    return internal("models.users", "UserModel").model_construct(**caller.user)


@dataclass(frozen=True)
class Connection:
    caller: Caller
    url: str
    key: str
    config: Message
    model: str  # its id there, without the connection's prefix

    @property
    def is_azure(self) -> bool:
        return bool(self.config.get("azure")) or self.config.get("provider") == "azure"

    async def address(self, url: str) -> Address:
        caller, user = self.caller, host_user(self.caller)
        making = internal("routers.openai", "get_headers_and_cookies")(
            caller.request, self.url, self.key, self.config, caller.metadata, user=user
        )
        by_entra = self.config.get("auth_type") in ("azure_ad", "microsoft_entra_id")
        # For Entra, the helper fetches a token with a blocking call.
        headers, cookies = await (
            asyncio.to_thread(asyncio.run, making) if by_entra else making
        )
        if self.is_azure and not by_entra:
            headers = {"api-key": self.key, **headers}
        if cookies:
            headers = {"Cookie": "; ".join(map("=".join, cookies.items())), **headers}
        return Address(url, headers, tls_setting(caller))


async def connection_of(caller: Caller, model: Model) -> Connection:
    entry, kind = model.entry, "ollama" if model.is_ollama else "openai"
    index, *_ = dig(entry, "ollama.urls") or [entry.get("urlIdx")]
    # A direct connection's entry comes from the browser, so its index means nothing here.
    if caller.metadata.get("direct") and caller.model.get("id") in model.ids:
        raise Skip("direct_connection")
    if index is None:
        raise Skip("model_unknown")

    async def setting(key: str) -> Any:
        return await caller.setting(f"{kind}.{key}", f"{kind}_{key}".upper())

    urls = await setting("base_urls" if model.is_ollama else "api_base_urls") or []
    configs = await setting("api_configs") or {}
    url = str(urls[index]) if index < len(urls) else ""
    config = configs.get(str(index)) or configs.get(url) or {}
    enabled = await caller.setting(f"{kind}.enable", f"ENABLE_{kind.upper()}_API")
    if not enabled or not config.get("enable", True):
        raise Skip("connection_disabled")
    if not url.strip():
        raise Skip("connection_incomplete")
    keys = [] if model.is_ollama else await setting("api_keys") or []
    key = keys[index] if index < len(keys) else config.get("key")
    name = entry["id"].removeprefix(f"{config.get('prefix_id') or ''}.")
    return Connection(
        caller, url.strip().rstrip("/"), str(key or "").strip(), config, name
    )
