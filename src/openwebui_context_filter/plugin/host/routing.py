"""Finds the route to `summary_model`, with the parameters that the host would send."""

import copy
import inspect
import re
import urllib.parse
from functools import partial

from ..chat.messages import Message
from ..report import Skip
from ..routes.direct import ChatRoute, OllamaRoute, ResponsesRoute
from ..routes.pipe import PipeRoute
from ..routes.route import Route
from ..routes.transport import Address
from ..settings.models import REPLY_CAPS, Model
from ..settings.valves import Valves
from ..settings.windows import OLLAMA_LOADED, Window, window_of
from .caller import Caller
from .catalog import model_named, stored_params
from .connections import connection_of, tls_setting
from .servers import Servers
from .version import internal

# These shape a chat's replies, or would give the summarizer tools or a session.
CHAT_ONLY = (
    *REPLY_CAPS,
    *"system tools tool_choice parallel_tool_calls functions response_format format stop logit_bias stream_options user".split(),
)  # noqa: SIM905
# Ollama loads the model again if one of these differs from the chat's.
OLLAMA_LOADING = (
    "num_ctx",
    "num_gpu",
    "num_thread",
    "num_batch",
    "use_mmap",
    "use_mlock",
    "keep_alive",
)


def is_same(valves: Valves) -> bool:
    return valves.summary_model.lower() == "same"


def for_summaries(params: Message) -> Message:
    kept = {key: value for key, value in params.items() if key not in CHAT_ONLY}
    return (
        kept | {"options": for_summaries(kept["options"])}
        if kept.get("options")
        else kept
    )


async def params_of(caller: Caller, model: Model) -> Message:
    params = copy.deepcopy(await stored_params(caller, model.ids[0]))
    if model.is_ollama:
        params |= {
            key: model.params[key] for key in OLLAMA_LOADING if key in model.params
        }
    kind = "ollama" if model.is_ollama else "openai"
    apply = internal("utils.payload", f"apply_model_params_to_body_{kind}")
    return for_summaries(apply(params, {})) if params else {}


def gateway_route(caller: Caller, valves: Valves, name: str, window: int) -> Route:
    """The address may be a base, or name the protocol's own path."""
    url = urllib.parse.urlsplit(valves.summary_base_url)
    base = re.sub("/(chat/completions|responses)$", "", url.path.rstrip("/"))
    if caller.version and base in ("/api", "/api/v1", "/openai", "/ollama/v1"):
        _, port = caller.request.scope.get("server") or ("", 0)
        local = (f"{host}:{port}" for host in ("localhost", "127.0.0.1", "[::1]"))
        if url.netloc.lower() in (caller.request.url.netloc, *local):
            raise Skip("own_api")
    responses = url.path.rstrip("/").endswith("/responses")
    url = url._replace(
        path=f"{base}/{'responses' if responses else 'chat/completions'}"
    )
    headers = (
        {"Authorization": f"Bearer {valves.summary_api_key}"}
        if valves.summary_api_key
        else {}
    )
    address = Address(url.geturl(), headers, tls_setting(caller))
    return (ResponsesRoute if responses else ChatRoute)(name, window, {}, address)


async def connection_route(caller: Caller, model: Model, window: Window) -> Route:
    connection = await connection_of(caller, model)
    url, name, params = connection.url, connection.model, await params_of(caller, model)
    if model.is_ollama:
        if window.source == OLLAMA_LOADED:
            params["options"] = params.get("options", {}) | {"num_ctx": window.tokens}
        return OllamaRoute(
            name, window.tokens, params, await connection.address(f"{url}/api/chat")
        )
    query = ""
    if connection.is_azure and not re.search("/openai/v1(/|$)", url):
        version = connection.config.get("api_version") or "2023-03-15-preview"
        convert = internal("routers.openai", "convert_to_azure_payload")
        url, params = convert(url, params | {"model": name}, version)
        query = f"?api-version={version}"
    if connection.config.get("api_type") == "responses":
        params = internal("routers.openai", "convert_to_responses_payload")(params)
        return ResponsesRoute(
            name,
            window.tokens,
            params,
            await connection.address(f"{url}/responses{query}"),
        )
    return ChatRoute(
        name,
        window.tokens,
        params,
        await connection.address(f"{url}/chat/completions{query}"),
    )


async def ignore_event(event: object) -> None:
    """Pipes emit without asking whether they can."""


async def pipe_route(caller: Caller, model: Model, window: Window) -> Route:
    """The host's own way to call a pipe would add the model's system prompt, and block
    the event loop for a pipe that is not async."""
    name = model.entry["id"]
    function_id = name.partition(".")[0]
    module = await internal("functions", "get_function_module_by_id")(
        caller.request, function_id
    )
    user = {key: value for key, value in caller.user.items() if key != "valves"}
    if hasattr(module, "UserValves"):
        functions = internal("models.functions", "Functions")
        stored = await functions.get_user_valves_by_id_and_user_id(
            function_id, caller.user_id
        )
        user["valves"] = module.UserValves(**stored or {})
    # Without the reply's metadata, nothing that the pipe does can reach the chat.
    scope = caller.request.scope
    state = {
        key: value for key, value in scope.get("state", {}).items() if key != "metadata"
    }
    given = {
        "__user__": user,
        "__request__": type(caller.request)(dict(scope, state=state)),
        "__event_emitter__": ignore_event,
        "__task__": "context_summary",
        "__metadata__": {"task": "context_summary"},
        "__tools__": {},
        "__files__": [],
    }
    wanted = (
        p for p in inspect.signature(module.pipe).parameters if p.startswith("__")
    )
    pipe = partial(
        module.pipe, **{parameter: given.get(parameter) for parameter in wanted}
    )
    return PipeRoute(name, window.tokens, await params_of(caller, model), pipe)


async def route_for(
    caller: Caller, valves: Valves, answering: Model, servers: Servers
) -> Route:
    """`valves` are the site's own, with the answering model's `summary_*`."""
    name = answering.ids[0] if is_same(valves) else valves.summary_model
    if valves.summary_base_url and not (is_same(valves) and caller.version):
        return gateway_route(
            caller, valves, name, window_of(Model([name]), valves).tokens
        )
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
