"""The checklist of `context-filter doctor`."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from .. import __version__
from ..plugin.host import REQUEST_HOOK_SINCE, version_of
from ..plugin.messages import Message
from ..plugin.models import dig
from ..plugin.probe import PROBE_KEY
from .common import valve_problems
from .install import is_current
from .server import FUNCTION, FUNCTION_ID, Server, filters_of

INSTALL = "Run `context-filter install --url URL --model ID`."
RIVAL = re.compile(
    r"(context|history|conversation|messages).{0,30}(compress|compact|clip|trim|truncat|prun)"
    r"|(compress|compact|clip|trim|truncat|prun|summari[sz])\w*.{0,30}(context|history|conversat)"
    r"|auto.?compact|context.?(filter|manager)",
    re.IGNORECASE,
)
FIXES = {
    "key_refused": "Correct the key of the summarizer's connection, or summary_api_key.",
    "proxy_failed": "Correct HTTP_PROXY and HTTPS_PROXY in Open WebUI's environment, or add "
    "the summarizer's host to NO_PROXY there.",
    "tls_failed": "Add the certificate to the trust store of the Open WebUI machine.",
    "unreachable": "Check that the address can be reached from the Open WebUI machine.",
    "timeout": "Pick a faster summary_model, or raise summary_timeout_seconds.",
    "cut_off": "Raise summary_max_tokens, or pick a model that thinks less.",
}
OTHER_FIX = "Check summary_model and its connection in Admin Settings > Connections."


@dataclass
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""


def either(name: str, ok: object, good: str, bad: str, fix: str) -> Check:
    return Check(name, True, good) if ok else Check(name, False, bad, fix)


def probed(server: Server, ids: list[str]) -> Message | None:
    """The filter answers with an error, which every version saves on the reply. So the
    probe runs in a chat of its own, deleted at once."""
    reply = str(uuid.uuid4())
    history = {
        "currentId": reply,
        "messages": {reply: {"id": reply, "role": "assistant"}},
    }
    chat = {"chat": {"title": "Context Filter check", "history": history}}
    chat_id = server.send("POST", "/api/v1/chats/new", json=chat).json().get("id")
    try:
        question = {"role": "user", "content": "Say OK."}
        body = {
            "model": ids[0],
            "messages": [question],
            "chat_id": chat_id,
            "id": reply,
        }
        answer = server.send(
            "POST", "/api/chat/completions", json=body | {PROBE_KEY: ids}
        )
        saved = server.find(f"/api/v1/chats/{chat_id}")
    finally:
        server.send("DELETE", f"/api/v1/chats/{chat_id}")
    told = dig(answer.json(), "detail") if answer.status_code == 400 else None
    error = str(told or dig(saved, f"chat.history.messages.{reply}.error.content"))
    return (
        dict(json.loads(error)[PROBE_KEY])
        if error.startswith(f'{{"{PROBE_KEY}')
        else None
    )


def probe_checks(report: Message | None) -> Iterator[Check]:
    if report is None:
        fix = "Look in Open WebUI's log: another filter may have stopped the request."
        yield Check("runs", False, "the filter did not answer a test request", fix)
        return
    alike = defaultdict(list)
    for name, (tokens, source) in report["windows"].items():
        alike[tokens, source].append(name)
    for (tokens, source), names in alike.items():
        name = ", ".join(names)
        assumed = " (assumed; if wrong, add a model_windows line)" * (
            source == "context_window"
        )
        yield Check("window", True, f"{name}: {tokens:,} tokens from {source}{assumed}")
    trial = report.get("summarizer")
    if trial is None:
        yield Check(
            "summarizer", True, "none set, so old turns are left out, not summarized"
        )
    elif "reason" in trial:
        detail = f"{trial['detail']} [{trial['reason']}]"
        yield Check("summarizer", False, detail, FIXES.get(trial["reason"], OTHER_FIX))
    else:
        detail = f"answered over {trial['protocol']} in {trial['seconds']:.1f} s"
        yield Check("summarizer", True, detail)


def rivals(server: Server, attached: list[Message]) -> list[str]:
    beside = {name for model in attached for name in filters_of(model)}
    found = [
        f"the filter {other['id']}"
        for other in server.find("/api/v1/functions/") or []
        if other["type"] == "filter"
        and other["is_active"]
        and other["id"] != FUNCTION_ID
        if other["is_global"] or other["id"] in beside
        if RIVAL.search(
            f"{other['id']} {other['name']} {dig(other, 'meta.description')}"
        )
    ]
    if dig(server.find("/api/v1/chats/config"), "ENABLE_CONTEXT_COMPACTION"):
        found.append("the built-in context compaction")
    return found


def checks(server: Server) -> Iterator[Check]:
    in_loop = version_of(server.version) >= REQUEST_HOOK_SINCE
    gets = (
        "Fit in the tool loop, recall"
        if in_loop
        else "Fit once a turn; recall needs 0.11.2"
    )
    yield either(
        "host",
        version_of(server.version) >= (0, 9, 1),
        f"Open WebUI {server.version}: strip, summaries, {gets}",
        f"Open WebUI {server.version} is too old",
        "Upgrade to 0.9.1 or later.",
    )
    function = server.find(FUNCTION)
    yield either(
        "installed", function, FUNCTION_ID, f"no function {FUNCTION_ID}", INSTALL
    )
    if not function:
        return
    current, active = is_current(function), function["is_active"]
    yield either(
        "current", current, __version__, f"the code differs from {__version__}", INSTALL
    )
    switch = "Switch it on in Admin Panel > Functions."
    yield either("active", active, "switched on", "the function is inactive", switch)
    models = [model for model in server.models().values() if not model.get("arena")]
    attached = [
        m for m in models if function["is_global"] or FUNCTION_ID in filters_of(m)
    ]
    ids = [model["id"] for model in attached]
    where = "every model" if function["is_global"] else ", ".join(ids)
    yield either("attached", ids, where, "to no model", INSTALL)
    problems = valve_problems(server.valves())
    fix = "Correct it under the function's Valves."
    yield either("valves", not problems, "valid", "; ".join(problems), fix)
    others = rivals(server, attached)
    yield either(
        "alone",
        not others,
        "nothing else shortens these chats",
        f"also running: {', '.join(others)}",
        "Switch that off: what it removes first cannot be summarized or recalled.",
    )
    # Otherwise the test request would reach a chat model.
    if active and ids and PROBE_KEY in function["content"]:
        yield from probe_checks(probed(server, ids))
