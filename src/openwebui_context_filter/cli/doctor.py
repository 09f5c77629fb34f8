"""The checklist of `context-filter doctor`."""

import re
from collections.abc import Iterator

from .. import __version__
from ..plugin.host.version import REQUEST_HOOK_SINCE, version_of
from ..plugin.reply.probe import PROBE_KEY
from .answers import ChatConfig, Function, ListedModel
from .check import Check, either
from .common import valve_problems
from .install import is_current
from .probe import Report, probe
from .probe_checks import probe_checks
from .server import FUNCTION_ID, Server
from .waste import tasks_check

OLDEST_HOST = (0, 9, 1)
INSTALL = "Run `context-filter install --url URL --model ID`."
RIVAL = re.compile(
    r"(context|history|conversation|messages).{0,30}(compress|compact|clip|trim|truncat|prun)"
    r"|(compress|compact|clip|trim|truncat|prun|summari[sz])\w*.{0,30}(context|history|conversat)"
    r"|auto.?compact|context.?(filter|manager)",
    re.IGNORECASE,
)


def checks(server: Server) -> Iterator[Check]:
    yield host_check(server.version)
    function = server.function()
    yield either(
        "installed", function, FUNCTION_ID, f"no function {FUNCTION_ID}", INSTALL
    )
    if not function:
        return
    listed = server.models()
    attached = attached_models(listed, function)
    ids = [model.id for model in attached]
    # Otherwise the test request would reach a chat model.
    can_probe = function.is_active and ids and PROBE_KEY in function.content
    report = probe(server, ids) if can_probe else None
    yield from function_checks(function, ids)
    yield valves_check(server, report)
    yield alone_check(server, attached)
    if can_probe:
        yield from probe_checks(report)
    if tasks := tasks_check(server, attached, listed):
        yield tasks


def host_check(version: str) -> Check:
    gets = (
        "Fit in the tool loop, recall"
        if version_of(version) >= REQUEST_HOOK_SINCE
        else "automatic search instead of the recall tool, Fit once a turn, documents "
        "not fitted"
    )
    return either(
        "host",
        version_of(version) >= OLDEST_HOST,
        f"Open WebUI {version}: strip, summaries, {gets}",
        f"Open WebUI {version} is too old",
        "Upgrade to 0.9.1 or later.",
    )


def attached_models(
    listed: dict[str, ListedModel], function: Function
) -> list[ListedModel]:
    return [
        model
        for model in listed.values()
        if not model.arena and (function.is_global or FUNCTION_ID in model.filter_ids)
    ]


def function_checks(function: Function, ids: list[str]) -> Iterator[Check]:
    differs = f"the code differs from {__version__}"
    yield either(
        "current", is_current(function.model_dump()), __version__, differs, INSTALL
    )
    inactive = "the function is inactive"
    switch = "Switch it on in Admin Panel > Functions."
    yield either("active", function.is_active, "switched on", inactive, switch)
    where = "every model" if function.is_global else ", ".join(ids)
    yield either("attached", ids, where, "to no model", INSTALL)


def valves_check(server: Server, report: Report | None) -> Check:
    problems = valve_problems(server.valves()) + (report.problems if report else [])
    detail = "; ".join(dict.fromkeys(problems))
    fix = "Correct it under the function's Valves."
    return either("valves", not problems, "valid", detail, fix)


def alone_check(server: Server, attached: list[ListedModel]) -> Check:
    beside = {name for model in attached for name in model.filter_ids}
    rivals = [
        f"the filter {other.id}"
        for other in server.functions()
        if other.type == "filter" and other.is_active and other.id != FUNCTION_ID
        if other.is_global or other.id in beside
        if RIVAL.search(f"{other.id} {other.name} {other.meta.get('description')}")
    ]
    config = server.find("/api/v1/chats/config", ChatConfig)
    if config and config.compaction:
        rivals.append("the built-in context compaction")
    return either(
        "alone",
        not rivals,
        "nothing else shortens these chats",
        f"also running: {', '.join(rivals)}",
        "Switch that off: what it removes first cannot be summarized or recalled.",
    )
