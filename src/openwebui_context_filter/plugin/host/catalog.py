"""The host's list of models, and their stored parameters."""

import asyncio
import contextlib
import json
import sys
from dataclasses import replace

from ..chat.messages import Message, dig
from ..settings.models import Model
from ..settings.typed import match_ignoring_case
from .caller import Caller
from .connections import connection_of
from .version import internal


async def listed(caller: Caller, model_id: str) -> Message:
    """The model's entry in the host's list, which may live in Redis."""

    def find() -> Message:
        for name in ("MODELS", "OPENAI_MODELS", "OLLAMA_MODELS"):
            models = getattr(caller.request.app.state, name, {})
            for key in (model_id, f"{model_id}:latest"):
                entry = models.get(key)  # spares reading all the keys
                entry = entry or models.get(match_ignoring_case(key, models.keys()))
                if entry:
                    return dict(entry)
        return {}

    return await asyncio.to_thread(find)


async def listed_names(caller: Caller) -> set[str]:
    """Every name that a pattern can match a model by."""
    state = caller.request.app.state
    paths = ("id", "name", "openai.id", "info.base_model_id")
    entries = await asyncio.to_thread(lambda: list(state.MODELS.values()))
    return {
        str(name) for entry in entries for path in paths if (name := dig(entry, path))
    }


async def stored_params(caller: Caller, model_id: str) -> Message:
    """The model's own, over the site's defaults."""
    params: Message = {}
    with contextlib.suppress(Exception):
        defaults = await caller.setting("models.default_params", "DEFAULT_MODEL_PARAMS")
        params |= defaults or {}
    with contextlib.suppress(Exception):
        row = await internal("models.models", "Models").get_model_by_id(model_id)
        own = {k: v for k, v in row.params.model_dump().items() if v is not None}
        custom = (params.get("custom_params") or {}) | (own.get("custom_params") or {})
        params |= own | {"custom_params": custom}
    return params


async def model_of(caller: Caller, entry: Message, body: Message) -> Model:
    """The model with its base's entry, and its parameters under the request's."""
    model_id = str(entry.get("id") or body.get("model") or "")
    params = dig(entry, "info.params") or {}
    base, label = dig(entry, "info.base_model_id"), str(entry.get("name") or "")
    if caller.version and not caller.metadata.get("direct"):
        params = params | await stored_params(caller, model_id)
        entry = base and await listed(caller, base) or entry
    asked = {key: value for key, value in body.items() if isinstance(value, int | str)}
    ids = list(dict.fromkeys(filter(None, (model_id, base, dig(entry, "openai.id")))))
    custom = params.get("custom_params") or {}
    model = Model(
        ids, entry, params | custom | asked | (body.get("options") or {}), label
    )
    with contextlib.suppress(Exception):  # a pipe has no connection
        model = replace(model, address=(await connection_of(caller, model)).url)
    return model


async def model_named(caller: Caller, model_id: str) -> Model:
    return await model_of(caller, await listed(caller, model_id), {"model": model_id})


async def builtin_tool_specs(caller: Caller, model_id: str) -> str:
    """What the host would add to each of this model's requests, as JSON."""
    entry, model = await listed(caller, model_id), await model_named(caller, model_id)
    mode = model.params.get("function_calling") or "default"
    metadata: Message = dict.fromkeys(("chat_id", "message_id", "session_id"), "probe")
    metadata["params"] = {"function_calling": mode}
    if not Caller(caller.user, metadata, entry, caller.request).adds_builtin_tools:
        return ""
    extra = {"__user__": caller.user, "__metadata__": metadata}
    tools = await internal("utils.tools", "get_builtin_tools")(
        caller.request, extra, {}, entry
    )
    search = sys.modules.get("open_webui.utils.tool_search")
    config = search and await search.get_tool_search_config()
    deferred = search.select_deferred_tools(tools, config) if search and config else ()
    return json.dumps(
        [tool["spec"] for name, tool in tools.items() if name not in deferred]
    )
