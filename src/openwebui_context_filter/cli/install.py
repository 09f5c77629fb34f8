"""Brings a server to the wanted state, changing only what differs."""

import ast
from collections.abc import Iterator
from typing import Any

from ..bundle import DESCRIPTION, bundle
from ..plugin.settings.typed import match_ignoring_case
from .answers import Function, ListedModel, ModelRecord
from .common import Problem, unknown, with_settings
from .server import FUNCTION, FUNCTION_ID, Server


def install(
    server: Server, ids: list[str], everywhere: bool, settings: list[str]
) -> Iterator[str]:
    """Yields each change. Everything is checked before the first."""
    models, function = server.models(), server.function()
    stored = server.valves() if function else {}
    valves = with_settings(stored, settings)
    wanted = [listed_model(name, models) for name in ids]
    records = {
        model.id: server.editable_record(model.id)
        for model in wanted
        if FUNCTION_ID not in model.filter_ids
    }
    if summarizer := new_summarizer(stored, valves):
        listed_model(summarizer, models)

    yield from upload(server, function)
    function = server.get(FUNCTION, Function)
    if not function.is_active:
        server.post(f"{FUNCTION}/toggle")
        yield "Switched it on."
    if valves != stored:
        server.post(f"{FUNCTION}/valves/update", valves)
        yield f"Set {', '.join(name for name in valves if valves[name] != stored.get(name))}."
    if everywhere and not function.is_global:
        server.post(f"{FUNCTION}/toggle/global")
        yield "Attached it to every model."
    for name, record in records.items():
        attach(server, models[name], record)
        yield f"Attached it to {name}."
    server.models()


def listed_model(typed: str, models: dict[str, ListedModel]) -> ListedModel:
    model = models.get(match_ignoring_case(typed, models))
    if not model:
        raise unknown("model", typed, models)
    if model.arena:
        raise Problem(f"{model.id!r} is an arena; name the models that it picks from.")
    return model


def new_summarizer(stored: dict[str, Any], valves: dict[str, Any]) -> str | None:
    """A newly set summary_model that must be in the server's model list."""
    name = valves.get("summary_model")
    if name == stored.get("summary_model") or valves.get("summary_base_url"):
        return None
    return None if str(name).lower() == "same" else name


def is_current(function: dict[str, Any]) -> bool:
    """Compares code, not text: the editor reformats what is pasted."""
    try:
        installed = ast.dump(ast.parse(function["content"]))
    except (SyntaxError, ValueError, RecursionError):
        return False
    return installed == ast.dump(ast.parse(bundle()))


def upload(server: Server, function: Function | None) -> Iterator[str]:
    if not function:
        form = {"id": FUNCTION_ID, "name": "Context Filter", "content": bundle()}
        meta = {"description": DESCRIPTION}
        server.post("/api/v1/functions/create", form | {"meta": meta})
        yield "Created the function."
    elif not is_current(function.model_dump()):
        server.post(f"{FUNCTION}/update", function.model_dump() | {"content": bundle()})
        yield "Updated the function."


def attach(server: Server, model: ListedModel, record: ModelRecord | None) -> None:
    """A provider's model gets a record of its own the first time it is given a setting."""
    filters = {"filterIds": [*model.filter_ids, FUNCTION_ID]}
    if record:
        form = record.model_dump() | {"meta": record.meta | filters}
        server.post("/api/v1/models/model/update", form)
    else:
        form = {"id": model.id, "name": model.name or model.id, "params": {}}
        server.post("/api/v1/models/create", form | {"meta": filters})
