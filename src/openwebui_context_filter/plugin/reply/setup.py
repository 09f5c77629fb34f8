"""Works out a reply's Settings from the valves, the model and the caller."""

import asyncio
import logging
from functools import partial

from ..chat.identity import digest
from ..chat.messages import Message, dig, text_of
from ..chat.packing import packed
from ..chat.turns import Reading
from ..host.caller import Caller
from ..host.catalog import listed, listed_names, model_of
from ..host.routing import is_same
from ..host.saved import rag_template
from ..recall.tool import RECALL_SPEC
from ..report import log
from ..settings.models import Model
from ..settings.rules import bad_lines, idle_patterns, valves_for
from ..settings.settings import Settings
from ..settings.valves import Valves, checked
from ..settings.windows import GUESSED, LEARNED, LessonKeys, Window, window_of
from .agent import AGENT_VALVES
from .lessons import lesson_keys
from .worker import Worker

BULKY_FIELDS = ("messages", "tools", "files", "metadata")
MOST_CHARACTERS, MOST_MESSAGES = 100_000_000, 100_000


def valves_of(site: Valves, model: Model, caller: Caller) -> tuple[Valves, list[str]]:
    """Those in force for this model and caller, and what is wrong with them."""
    valves = caller.own_valves.applied_to(
        valves_for(site, model.names + caller.patterns)
    )
    if valves.mode == "agent":
        valves = valves.model_copy(update=AGENT_VALVES)
    return checked(valves)


async def problems_of(site: Valves, model: Model, caller: Caller) -> list[str]:
    """Only an admin's request pays for a look at the model list."""
    valves, problems = valves_of(site, model, caller)
    name = "" if valves.summary_base_url or is_same(valves) else valves.summary_model
    problems += bad_lines(site)
    if caller.is_admin and caller.version:
        if name and not await listed(caller, name):
            problems.append(f"summary_model {name!r} is not in the model list")
        if site.model_settings or site.no_summary_models:
            names = await listed_names(caller) | set(model.names)
            problems += await asyncio.to_thread(list, idle_patterns(site, names))
    return list(dict.fromkeys(problems))


async def window_for(
    site: Valves,
    model: Model,
    caller: Caller,
    worker: Worker,
    opening: str,
    is_used: bool,
) -> tuple[Window, LessonKeys]:
    """`opening` tells conversations apart. `is_used` says that a request follows."""
    served = await worker.servers.served(caller, model, may_load=is_used)
    reported = window_of(model, checked(site)[0], served, caller.patterns)
    keys = lesson_keys(caller, model, reported, opening)
    lessons = zip(await worker.facts.get(*keys), (LEARNED, LEARNED, GUESSED))
    taught = [Window(int(tokens), source) for tokens, source in lessons if tokens]
    return min([reported, *taught], key=lambda window: window.tokens), keys


async def settings_for(
    site: Valves, body: Message, caller: Caller, worker: Worker, final: bool
) -> Settings:
    model, messages = await model_of(caller, caller.model, body), body["messages"]
    valves, _ = valves_of(site, model, caller)
    opening = next((text_of(m)[-200:] for m in messages if m.get("role") == "user"), "")
    window, lessons = await window_for(
        site, model, caller, worker, opening, valves.mode != "off"
    )
    characters = await asyncio.to_thread(sum, map(len, map(text_of, messages)))
    oversize = characters > MOST_CHARACTERS or len(messages) > MOST_MESSAGES
    if oversize:
        log("oversize", logging.WARNING, characters=characters)
    takes_tools = body.get("tools") or model.takes_tools or valves.recall == "always"
    wants_recall = final and takes_tools and valves.recall != "never" and not oversize
    has_recall = bool(wants_recall) and caller.can_offer(body, RECALL_SPEC)
    gets_tools = not final and caller.adds_tools(body)
    gets_native_tools = gets_tools and caller.calls_natively
    has_tools = bool(body.get("tools")) or has_recall or gets_native_tools
    # Tool specs, files and the whole tool loop come after `inlet`.
    headroom = max(window.tokens // 3, 6000) if gets_tools else window.tokens // 10
    return Settings(
        valves,
        model,
        window,
        lessons,
        is_final=final,
        has_tools=has_tools,
        # Bedrock refuses calls in the history of a request that has no tools.
        keeps_chosen_calls=has_tools or not caller.version,
        has_recall_tool=has_recall,
        has_documents=caller.has_documents(body),
        is_oversize=oversize,
        restores_cap=() < caller.version <= (0, 11, 0) and bool(model.address),
        later_system=caller.later_system(messages[0], model.params),
        headroom=headroom if caller.version and not final else 0,
        whole_documents=(whole := caller.whole_documents),
        template=await rag_template(caller) if whole else "",
        cache_id=digest("cache", caller.user_id, caller.chat_id or opening)[:32],
        forced_tool=str(dig(body, "tool_choice.function.name")),
        parameters=str({k: v for k, v in body.items() if k not in BULKY_FIELDS}),
    )


def reading_for(settings: Settings, caller: Caller) -> Reading:
    valves = settings.valves
    hints = caller.hints(settings.later_system, settings.is_final)
    obeys = bool(caller.chat_id) and valves.manages_history
    reading = Reading(valves.status_pattern, hints, obeys=obeys)
    pack = partial(packed, has_recall=settings.has_recall_tool)
    return reading._replace(pack=pack) if valves.pack_results else reading
