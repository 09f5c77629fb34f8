"""What `context-filter doctor` asks of the filter from inside the host's process."""

import asyncio
import json
import time

from .host import Caller
from .messages import Message
from .report import Fallback
from .summarizer import Habits, Summarizer
from .valves import Valves, checked

PROBE_KEY = "context_filter_probe"
PROBE_CHAT = (
    "<past_user>Please move Friday's backup to 02:00.</past_user>\n"
    "<past_reply>Done: job 41 now runs on Fridays at 02:00.</past_reply>\n"
)


class ProbeReport(Exception):
    """Ends the request before any chat model is called. Its text is the report."""


async def probe(caller: Caller, valves: Valves, model_ids: list[str]) -> ProbeReport:
    valves = checked(valves)[0]
    windows = {name: (await caller.named(name)).window(valves) for name in model_ids}
    report: Message = {"windows": windows}
    if valves.summary_model:
        report["summarizer"] = await trial(caller, valves)
    return ProbeReport(json.dumps({PROBE_KEY: report}))


async def trial(caller: Caller, valves: Valves) -> Message:
    started = time.monotonic()
    try:
        endpoint = await caller.endpoint(valves)
        summarizer = Summarizer(endpoint, Habits(endpoint.window), valves)
        async with asyncio.timeout(max(10, valves.summary_timeout_seconds)):
            await summarizer.fold("", PROBE_CHAT)
    except (Fallback, TimeoutError) as error:
        failure = error if isinstance(error, Fallback) else Fallback("timeout")
        return {"reason": failure.reason, "detail": str(failure)}
    return {"protocol": endpoint.protocol, "seconds": time.monotonic() - started}
