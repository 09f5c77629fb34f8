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
LOADED_SECONDS, UNLOADED_SECONDS, SEEN_SECONDS = 60.0, 1.0, 86_400.0


class Heard(NamedTuple):
    served: Served
    until: float


async def fetch_json(
    connection: Connection, url: str, payload: Message | None = None
) -> Any:
    return json.loads((await fetch(await connection.address(url), payload))[1])


async def ask_ollama(connection: Connection) -> Served:
    shown, running = await asyncio.gather(
        fetch_json(
            connection, f"{connection.url}/api/show", {"model": connection.model}
        ),
        fetch_json(connection, f"{connection.url}/api/ps"),
    )
    facts = (shown.get("model_info") or {}).items()
    trained = next(
        (int(v) for key, v in facts if re.fullmatch(r"[^.]+\.context_length", key)), 0
    )
    if shown.get("remote_host") or connection.model.endswith("cloud"):
        return Served(trained, trained, "Ollama")
    if own := re.search(
        r"^num_ctx\s+(\d+)", shown.get("parameters") or "", re.MULTILINE
    ):
        return Served(min(int(own[1]), trained or int(own[1])), trained, "Ollama")
    loaded = [
        m
        for m in running.get("models") or []
        if connection.model in (m.get("model"), m.get("name"))
    ]
    return Served(int(dig(loaded, "context_length") or 0), trained, OLLAMA_LOADED)


async def ask_lm_studio(connection: Connection) -> Served:
    root = re.sub(r"(/api)?/v[01]$", "", connection.url)
    for entry in (await fetch_json(connection, f"{root}/api/v1/models"))["models"]:
        own = [
            i
            for i in entry.get("loaded_instances") or []
            if i.get("id") == connection.model
        ]
        if own or entry.get("key") == connection.model:
            loaded = dig(own or entry.get("loaded_instances"), "config.context_length")
            return Served(
                int(loaded or 0), int(entry.get("max_context_length") or 0), "LM Studio"
            )
    return Served()


def is_lm_studio(model: Model) -> bool:
    owner = dig(model.entry, "openai.owned_by")
    return model.entry.get("provider") == "lmstudio" or owner == "organization_owner"


class Servers:
    def __init__(self) -> None:
        self.latest: Recent[object, Heard] = Recent(256)
        self.when_loaded: Recent[object, Heard] = Recent(256)

    async def served(self, caller: Caller, model: Model) -> Served:
        """A model that has gone idle is taken to come back as it last was."""
        if not caller.version or not (model.is_ollama or is_lm_studio(model)):
            return Served()
        key, now = model.entry.get("id"), time.monotonic()
        served, until = self.latest.get(key, Heard(Served(), 0))
        if now >= until:
            served, seconds = Served(), LOADED_SECONDS
            with contextlib.suppress(Exception):
                async with asyncio.timeout(ASK_SECONDS):
                    ask = ask_ollama if model.is_ollama else ask_lm_studio
                    served = await ask(await connection_of(caller, model))
                seconds = (
                    LOADED_SECONDS
                    if served.in_force or not served.trained
                    else UNLOADED_SECONDS
                )
            self.latest[key] = Heard(served, now + seconds)
        before, until = self.when_loaded.get(key, Heard(served, 0))
        # The smallest seen, since a larger one may have been one chat's own num_ctx.
        if served.in_force and (now >= until or served.in_force <= before.in_force):
            self.when_loaded[key] = Heard(
                served._replace(source="last loaded"), now + SEEN_SECONDS
            )
        return before if now < until and not served.in_force else served
