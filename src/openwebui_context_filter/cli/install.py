"""Brings a server to the wanted state, changing only what differs."""

import ast
from collections.abc import Iterator

from ..bundle import DESCRIPTION, bundle
from ..plugin.messages import Message
from ..plugin.models import meant
from .common import Problem, unknown, with_settings
from .server import FUNCTION, FUNCTION_ID, Server, filters_of


def is_current(function: Message) -> bool:
    """Compares code, not text: the editor reformats what is pasted."""
    try:
        return ast.dump(ast.parse(function["content"])) == ast.dump(ast.parse(bundle()))
    except SyntaxError:
        return False


def attach(server: Server, model: Message) -> None:
    """A provider's model gets a record of its own the first time it is given a setting."""
    saved = server.find("/api/v1/models/model", id=model["id"])
    record = saved or {
        "id": model["id"],
        "name": model.get("name") or model["id"],
        "params": {},
    }
    meta = (record.get("meta") or {}) | {"filterIds": [*filters_of(model), FUNCTION_ID]}
    server.post(
        f"/api/v1/models/{'model/update' if saved else 'create'}",
        record | {"meta": meta},
    )


def install(
    server: Server, ids: list[str], everywhere: bool, settings: list[str]
) -> Iterator[str]:
    """Yields each change. Everything is checked before the first."""
    models, function = server.models(), server.find(FUNCTION)
    stored = server.valves() if function else {}
    valves = with_settings(stored, settings)
    summarizer = valves.get("summary_model")
    is_new = summarizer != stored.get("summary_model") and not valves.get(
        "summary_base_url"
    )
    ids = [meant(name, models) for name in ids]
    for name in [*ids, meant(summarizer, models)] if summarizer and is_new else ids:
        if name not in models:
            raise unknown("model", name, models)
        if models[name].get("arena"):
            raise Problem(f"{name!r} is an arena; name the models that it picks from.")

    form = {"id": FUNCTION_ID, "name": "Context Filter", "content": bundle()}
    if not function:
        server.post(
            "/api/v1/functions/create", form | {"meta": {"description": DESCRIPTION}}
        )
        yield "Created the function."
    elif not is_current(function):
        server.post(f"{FUNCTION}/update", function | {"content": form["content"]})
        yield "Updated the function."
    function = server.find(FUNCTION)
    if not function["is_active"]:
        server.post(f"{FUNCTION}/toggle")
        yield "Switched it on."
    if valves != stored:
        server.post(f"{FUNCTION}/valves/update", valves)
        yield f"Set {', '.join(name for name in valves if valves[name] != stored.get(name))}."
    if everywhere and not function["is_global"]:
        server.post(f"{FUNCTION}/toggle/global")
        yield "Attached it to every model."
    for name in dict.fromkeys(ids):
        if FUNCTION_ID not in filters_of(models[name]):
            attach(server, models[name])
            yield f"Attached it to {name}."
    server.models()
