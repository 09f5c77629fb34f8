"""Asks Ollama and LM Studio for the window in force, which their model lists leave out."""

import asyncio
import contextlib
import json
import re
import time
from typing import Any, NamedTuple

from ..chat.cache import Recent
from ..chat.messages import Message, dig
from ..routes.transport import fetch
from ..settings.models import Model
from ..settings.windows import OLLAMA_LOADED, Served
from .caller import Caller
from .connections import Connection, connection_of

ASK_SECONDS = 2.0
LOADED_SECONDS, UNLOADED_SECONDS, USUAL_SECONDS = 60.0, 1.0, 86_400.0


class Heard(NamedTuple):
    served: Served
    until: float


NEVER_HEARD = Heard(Served(), 0)


async def fetch_json(
    connection: Connection, url: str, payload: Message | None = None
) -> Any:
    return json.loads((await fetch(await connection.address(url), payload))[1])


def trained_window(shown: Message) -> int:
    """Ollama names it after the model's architecture."""
    for key, value in (shown.get("model_info") or {}).items():
        if re.fullmatch(r"[^.]+\.context_length", key):
            return int(value)
    return 0


async def ask_ollama(connection: Connection) -> Served:
    url, name = connection.url, connection.model
    shown, running = await asyncio.gather(
        fetch_json(connection, f"{url}/api/show", {"model": name}),
        fetch_json(connection, f"{url}/api/ps"),
    )
    trained = trained_window(shown)
    if shown.get("remote_host") or name.endswith("cloud"):
        return Served(trained, trained, "Ollama")
    if own := re.search(r"(?m)^num_ctx\s+(\d+)", shown.get("parameters") or ""):
        return Served(min(int(own[1]), trained or int(own[1])), trained, "Ollama")
    models = running.get("models") or []
    loaded = [each for each in models if name in (each.get("model"), each.get("name"))]
    return Served(int(dig(loaded, "context_length") or 0), trained, OLLAMA_LOADED)


async def ask_lm_studio(connection: Connection) -> Served:
    root, name = re.sub(r"(/api)?/v[01]$", "", connection.url), connection.model
    for entry in (await fetch_json(connection, f"{root}/api/v1/models"))["models"]:
        instances = entry.get("loaded_instances") or []
        own = [instance for instance in instances if instance.get("id") == name]
        if own or entry.get("key") == name:
            loaded = dig(own or instances, "config.context_length") or 0
            trained = entry.get("max_context_length") or 0
            return Served(int(loaded), int(trained), "LM Studio")
    return Served()


def is_lm_studio(model: Model) -> bool:
    owner = dig(model.entry, "openai.owned_by")
    return model.entry.get("provider") == "lmstudio" or owner == "organization_owner"


def is_idle(served: Served) -> bool:
    return bool(served.trained) and not served.in_force


class Servers:
    """By model: what its server said last, and the window that it picks unasked."""

    def __init__(self) -> None:
        self.latest: Recent[object, Heard] = Recent(256)
        self.usual: Recent[object, Heard] = Recent(256)
        self.is_loading_unasked: Recent[object, bool] = Recent(256)

    async def served(self, caller: Caller, model: Model) -> Served:
        """A model that has gone idle is taken to come back with its usual window."""
        if not caller.version or not (model.is_ollama or is_lm_studio(model)):
            return Served()
        served = await self.current(caller, model)
        key, now = model.entry.get("id"), time.monotonic()
        usual, until = self.usual.get(key, NEVER_HEARD)
        # Any other load may have had one client's own num_ctx, which would not come back.
        if served.in_force and self.is_loading_unasked.get(key):
            if now >= until or served.in_force <= usual.in_force:
                seen = served._replace(source="last loaded")
                self.usual[key] = Heard(seen, now + USUAL_SECONDS)
        asks_for_window = model.params.get("num_ctx")
        self.is_loading_unasked[key] = is_idle(served) and not asks_for_window
        return usual if now < until and not served.in_force else served

    async def current(self, caller: Caller, model: Model) -> Served:
        """Its last answer stands while the server is slow or fails."""
        key, now = model.entry.get("id"), time.monotonic()
        served, until = self.latest.get(key, NEVER_HEARD)
        if now >= until:
            ask = ask_ollama if model.is_ollama else ask_lm_studio
            seconds = LOADED_SECONDS
            with contextlib.suppress(Exception):
                async with asyncio.timeout(ASK_SECONDS):
                    served = await ask(await connection_of(caller, model))
                seconds = UNLOADED_SECONDS if is_idle(served) else LOADED_SECONDS
            self.latest[key] = Heard(served, now + seconds)
        return served
