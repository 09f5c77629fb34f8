"""What `context-filter doctor` asks of the filter from inside the host's process."""

import asyncio
import contextlib
import json
import re
import time

from ..chat.messages import Message
from ..chat.tokens import CL100K
from ..host.caller import Caller
from ..host.catalog import builtin_tool_specs, model_named
from ..host.connections import connection_of
from ..host.routing import route_for
from ..report import Fallback
from ..routes.route import GatewayQuirks
from ..settings.models import Model
from ..settings.rules import rules_for
from ..settings.valves import Valves
from ..summary.summarizer import Guess, Summarizer
from .setup import problems_of, valves_of, window_for
from .worker import Worker

PROBE_KEY = "context_filter_probe"
CLOCK = re.compile(r"\{\{CURRENT_(?:DATE)?TIME\}\}")
PROBE_CHAT = (
    "<past_user>Please move Friday's backup to 02:00.</past_user>\n"
    "<past_reply>Done: job 41 now runs on Fridays at 02:00.</past_reply>\n"
)


class ProbeReport(Exception):
    """Ends the request before any chat model is called. Its text is the report."""


async def probe(
    caller: Caller, site: Valves, model_ids: list[str], worker: Worker
) -> ProbeReport:
    models = {name: await model_named(caller, name) for name in model_ids}
    reports, problems = {}, []
    for name, model in models.items():
        reports[name] = await model_report(caller, site, model, worker)
        problems += await problems_of(site, model, caller)
    report: Message = {"models": reports, "problems": list(dict.fromkeys(problems))}
    for model in models.values():
        if (valves := valves_of(site, model, caller)[0]).summary_model:
            report["summarizer"] = await trial(caller, valves, model, worker)
            break
    return ProbeReport(json.dumps({PROBE_KEY: report}))


async def tool_tokens(caller: Caller, model: Model) -> int:
    """Of the host's built-in tools. Only on Ollama, which would cut in silence."""
    if model.is_on_ollama:
        with contextlib.suppress(Exception):
            specs = await builtin_tool_specs(caller, model.ids[0])
            return await asyncio.to_thread(CL100K.count, specs)
    return 0


async def why_uncached(caller: Caller, model: Model) -> str:
    if model.is_claude and model.address:
        connection = await connection_of(caller, model)
        if connection.config.get("api_type") == "responses":
            return "responses"
    return "anthropic" if model.domain == "anthropic.com" else ""


async def model_report(
    caller: Caller, site: Valves, model: Model, worker: Worker
) -> Message:
    window, _ = await window_for(site, model, caller, worker, "", False)
    rules = rules_for(site, model.names).values()
    own = {rule.valve: rule.value for rule in rules}
    return window._asdict() | {
        "known": window.is_known,
        "ollama": model.is_on_ollama,
        "tool_tokens": await tool_tokens(caller, model),
        "settings": own,
        "clock": "".join(CLOCK.findall(str(model.params.get("system")))[:1]),
        "uncached": await why_uncached(caller, model),
    }


async def trial(
    caller: Caller, valves: Valves, model: Model, worker: Worker
) -> Message:
    started = time.monotonic()
    try:
        route = await route_for(caller, valves, model, worker.servers)
        summarizer = Summarizer(route, GatewayQuirks(route.window), Guess(), valves)
        async with asyncio.timeout(max(10, valves.summary_timeout_seconds)):
            await summarizer.fold("", PROBE_CHAT, 40)
    except (Fallback, TimeoutError) as error:
        failure = error if isinstance(error, Fallback) else Fallback("timeout")
        return {"reason": failure.reason, "detail": str(failure)}
    return {"route": route.name, "seconds": time.monotonic() - started}
