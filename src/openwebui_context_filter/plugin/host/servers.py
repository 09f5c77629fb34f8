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
from ..settings.windows import LOCAL_DEFAULT, Served
from .caller import Caller
from .connections import Connection, connection_of

ASK_SECONDS, LOAD_SECONDS, HEARD_SECONDS = 2.0, 300.0, 60.0
# Ollama loads the model again if one of these differs from the last request's.
OLLAMA_LOADING = ("num_ctx", "num_gpu", "num_thread", "num_batch", "use_mmap")
WEIGHTS = ("details.family", "details.parameter_size", "details.quantization_level")


class Heard(NamedTuple):
    served: Served = Served()
    until: float = 0


async def fetch_json(
    connection: Connection,
    path: str,
    payload: Message | None = None,
    seconds: float = 0,
) -> Any:
    """None if the server has no such page."""
    root = re.sub(r"(/api)?/v[01]$", "", connection.url)
    async with asyncio.timeout(seconds or ASK_SECONDS):
        response, body = await fetch(await connection.address(root + path), payload)
    return json.loads(body) if response.is_success else None


def trained_window(shown: Message) -> int:
    """Ollama names it after the model's architecture."""
    for key, value in (shown.get("model_info") or {}).items():
        if re.fullmatch(r"[^.]+\.context_length", key):
            return int(value)
    return 0


async def loaded_window(connection: Connection, shown: Message) -> int | None:
    """0 if the model is not loaded, and None on ollama.com, which loads nothing. A copy
    of a model is listed under the name that was loaded first."""
    if (running := await fetch_json(connection, "/api/ps")) is None:
        return None
    models, weights = running.get("models") or [], [dig(shown, key) for key in WEIGHTS]
    own = [m for m in models if connection.model in (m.get("model"), m.get("name"))]
    copies = [
        m for m in models if all(weights) and [dig(m, k) for k in WEIGHTS] == weights
    ]
    return int(dig(own or copies, "context_length") or 0)


async def ask_ollama(
    connection: Connection, model: Model, known: Served, may_load: bool
) -> Served:
    """A loaded window may be another client's. Only a load that names no window shows
    the server's own, and the request is about to cause that same load."""
    name = {"model": connection.model}
    shown = await fetch_json(connection, "/api/show", name)
    trained, loaded = trained_window(shown), await loaded_window(connection, shown)
    if shown.get("remote_host") or dig(model.entry, "ollama.remote_host"):
        return Served(trained, trained, "Ollama")
    if loaded is None or connection.model.endswith("cloud"):
        return Served(trained, trained, "Ollama")
    if own := re.search(r"(?m)^num_ctx\s+(\d+)", shown.get("parameters") or ""):
        return Served(min(int(own[1]), trained or int(own[1])), trained, "Ollama")
    options = {key: model.params[key] for key in OLLAMA_LOADING if key in model.params}
    options = options if model.is_ollama else {}  # its OpenAI-style address takes none
    if "num_ctx" in options or (loaded and loaded == known.in_force):
        return Served(known.in_force, trained, "Ollama")
    load = name | {"options": options}
    if may_load and await fetch_json(connection, "/api/generate", load, LOAD_SECONDS):
        return Served(await loaded_window(connection, shown) or 0, trained, "Ollama")
    likely = loaded if loaded >= min(LOCAL_DEFAULT, trained) else 0
    return Served(known.in_force or likely, trained, "Ollama")


async def ask_lm_studio(connection: Connection, known: Served) -> Served:
    """A model that has gone idle is taken to come back as it was last loaded."""
    for entry in (await fetch_json(connection, "/api/v1/models"))["models"]:
        instances = entry.get("loaded_instances") or []
        own = [each for each in instances if each.get("id") == connection.model]
        if own or entry.get("key") == connection.model:
            loaded = dig(own or instances, "config.context_length") or known.in_force
            trained = entry.get("max_context_length") or 0
            return Served(int(loaded), int(trained), "LM Studio")
    return Served()


def is_lm_studio(model: Model) -> bool:
    owner = dig(model.entry, "openai.owned_by")
    return model.entry.get("provider") == "lmstudio" or owner == "organization_owner"


class Servers:
    """What each model's server said last. That stands while it is slow or fails."""

    def __init__(self) -> None:
        self.heard: Recent[object, Heard] = Recent(256)

    async def served(
        self, caller: Caller, model: Model, may_load: bool = True
    ) -> Served:
        """`may_load` says that a request to this model follows."""
        if not caller.version or not (model.is_on_ollama or is_lm_studio(model)):
            return Served()
        key = model.address, model.entry.get("id")
        served, until = self.heard.get(key) or Heard()
        if time.monotonic() >= until:
            is_idle = False
            with contextlib.suppress(Exception):
                connection = await connection_of(caller, model)
                if is_lm_studio(model):
                    served = await ask_lm_studio(connection, served)
                else:
                    served = await ask_ollama(connection, model, served, may_load)
                is_idle = bool(served.trained) and not served.in_force
            if may_load and not is_idle:
                self.heard[key] = Heard(served, time.monotonic() + HEARD_SECONDS)
        return served
