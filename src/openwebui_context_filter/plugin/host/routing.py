"""Finds the route to `summary_model`, with the parameters that the host would send."""

import copy
import inspect
import re
import urllib.parse
from functools import partial
from typing import Any

from ..chat.messages import Message
from ..report import Skip
from ..routes.direct import ChatRoute, OllamaRoute, ResponsesRoute
from ..routes.pipe import PipeRoute
from ..routes.route import Route
from ..routes.transport import Address
from ..settings.models import REPLY_CAPS, Model
from ..settings.valves import Valves
from ..settings.windows import Window, window_of
from .caller import Caller
from .catalog import model_named, stored_params
from .connections import connection_of, tls_setting
from .servers import OLLAMA_LOADING, Servers
from .version import internal

# These shape a chat's replies, or would give the summarizer tools or a session.
CHAT_ONLY = re.compile(
    "system|tools|tool_choice|parallel_tool_calls|functions|response_format|format|stop"
    "|logit_bias|stream_options|user"
)
PATHS = {
    ChatRoute: "/chat/completions",
    ResponsesRoute: "/responses",
    OllamaRoute: "/api/chat",
}


def is_same(valves: Valves) -> bool:
    return valves.summary_model.lower() == "same"


def for_summaries(params: Message) -> Message:
    return {
        key: for_summaries(value) if key == "options" and value else value
        for key, value in params.items()
        if key not in REPLY_CAPS and not CHAT_ONLY.fullmatch(key)
    }


async def params_of(caller: Caller, model: Model) -> Message:
    params = copy.deepcopy(await stored_params(caller, model.ids[0]))
    if model.is_ollama:
        loading = (*OLLAMA_LOADING, "keep_alive")
        params |= {key: model.params[key] for key in loading if key in model.params}
    kind = "ollama" if model.is_ollama else "openai"
    apply = internal("utils.payload", f"apply_model_params_to_body_{kind}")
    return for_summaries(apply(params, {})) if params else {}


def is_own_api(caller: Caller, netloc: str, path: str) -> bool:
    """A call to the host's own API can deadlock it."""
    if not caller.version or path not in ("/api", "/api/v1", "/openai", "/ollama/v1"):
        return False
    _, port = caller.request.scope.get("server") or ("", 0)
    local = (f"{host}:{port}" for host in ("localhost", "127.0.0.1", "[::1]"))
    return netloc.lower() in (caller.request.url.netloc, *local)


def gateway_route(caller: Caller, valves: Valves, name: str) -> Route:
    """The address may be a base, or name the protocol's own path."""
    url, key = urllib.parse.urlsplit(valves.summary_base_url), valves.summary_api_key
    path = url.path.rstrip("/")
    base = re.sub("/(chat/completions|responses)$", "", path)
    if is_own_api(caller, url.netloc, base):
        raise Skip("own_api")
    route = ResponsesRoute if path.endswith("/responses") else ChatRoute
    url = url._replace(path=base + PATHS[route])
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    address = Address(url.geturl(), headers, tls_setting(caller))
    return route(name, window_of(Model([name]), valves).tokens, {}, address)


async def connection_route(caller: Caller, model: Model, window: Window) -> Route:
    connection = await connection_of(caller, model)
    params = await params_of(caller, model)
    url, name, query = connection.url, connection.model, ""
    route = OllamaRoute if model.is_ollama else ChatRoute
    if connection.is_azure and not re.search("/openai/v1(/|$)", url):
        version = connection.config.get("api_version") or "2023-03-15-preview"
        convert = internal("routers.openai", "convert_to_azure_payload")
        url, params = convert(url, params | {"model": name}, version)
        query = f"?api-version={version}"
    if connection.config.get("api_type") == "responses" and not model.is_ollama:
        route = ResponsesRoute
        params = internal("routers.openai", "convert_to_responses_payload")(params)
    address = await connection.address(url + PATHS[route] + query)
    return route(name, window.tokens, params, address)


async def ignore_event(event: object) -> None:
    """Pipes emit without asking whether they can."""


async def pipe_arguments(caller: Caller, function_id: str, module: Any) -> Message:
    """Without the reply's metadata, nothing that the pipe does can reach the chat."""
    user = {key: value for key, value in caller.user.items() if key != "valves"}
    if hasattr(module, "UserValves"):
        load = internal(
            "models.functions", "Functions"
        ).get_user_valves_by_id_and_user_id
        user["valves"] = module.UserValves(
            **await load(function_id, caller.user_id) or {}
        )
    scope = caller.request.scope
    state = {k: v for k, v in scope.get("state", {}).items() if k != "metadata"}
    given = {
        "__user__": user,
        "__request__": type(caller.request)(dict(scope, state=state)),
        "__event_emitter__": ignore_event,
        "__task__": "context_summary",
        "__metadata__": {"task": "context_summary"},
        "__tools__": {},
        "__files__": [],
    }
    named = inspect.signature(module.pipe).parameters
    return {name: given.get(name) for name in named if name.startswith("__")}


async def pipe_route(caller: Caller, model: Model, window: Window) -> Route:
    """The host's own way to call a pipe would add the model's system prompt, and block
    the event loop for a pipe that is not async."""
    name, load = model.entry["id"], internal("functions", "get_function_module_by_id")
    function_id = name.partition(".")[0]
    module = await load(caller.request, function_id)
    pipe = partial(module.pipe, **await pipe_arguments(caller, function_id, module))
    return PipeRoute(name, window.tokens, await params_of(caller, model), pipe)


async def route_for(
    caller: Caller, valves: Valves, answering: Model, servers: Servers
) -> Route:
    """`valves` are the site's own, with the answering model's `summary_*`."""
    name = answering.ids[0] if is_same(valves) else valves.summary_model
    if valves.summary_base_url and not (is_same(valves) and caller.version):
        return gateway_route(caller, valves, name)
    if not caller.version:
        raise Skip("no_connection")
    model = answering if is_same(valves) else await model_named(caller, name)
    if model.entry.get("arena"):
        raise Skip("model_is_arena")
    window = window_of(model, valves, await servers.served(caller, model))
    is_pipe = "pipe" in model.entry and not (
        is_same(valves) and caller.metadata.get("direct")
    )
    return await (pipe_route if is_pipe else connection_route)(caller, model, window)
