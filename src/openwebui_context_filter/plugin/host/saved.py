"""What the host has saved: a chat's branches and this filter's valves."""

import asyncio
import contextlib
import inspect
from collections.abc import Iterable, Iterator

from ..chat.blocks import scrub
from ..chat.commands import command_in
from ..chat.identity import prefixes_of
from ..chat.messages import Message, text_of, with_content
from ..chat.turns import Reading, between_clears, parse
from ..settings.valves import Valves, migrated
from .caller import Caller
from .connections import host_user
from .version import internal


def branches_of(saved: dict[str, Message], turns: int) -> Iterable[list[Message]]:
    """Those that differ within their first turns, and only to that depth."""
    parents, branches = {message.get("parentId") for message in saved.values()}, {}
    for leaf in saved.keys() - parents:
        path = internal("utils.misc", "get_message_list")(saved, leaf)
        questions = [n for n, m in enumerate(path) if m.get("role") == "user"]
        path = path[: questions[turns]] if turns < len(questions) else path
        branches[id(path[-1])] = path
    return branches.values()


async def with_pictures(caller: Caller, saved: Message) -> Message:
    """As the host sends it, since a question's pictures are part of its hash."""
    pictures = [
        {"type": "image_url", "image_url": {"url": file["url"]}}
        for file in saved.get("files") or []
        if any(str(file.get(k)).startswith("image") for k in ("type", "content_type"))
        if not file.get("url", "http").startswith("http")  # nothing is downloaded
    ]
    if saved.get("role") != "user" or not pictures:
        return saved
    sent = with_content(saved, text_of(saved), pictures)
    read = internal("utils.middleware", "convert_url_images_to_base64")
    takes_user = "user" in inspect.signature(read).parameters
    await read({"messages": [sent]}, *[host_user(caller)] * takes_user)
    return sent


def prefixes_on(branch: list[Message]) -> Iterator[str]:
    """With its empty replies and without: hosts differ in which they send."""
    replay = internal("utils.middleware", "process_messages_with_output")
    filled = [m for m in branch if m.get("content") or m.get("output")]
    for messages in [branch] if filled == branch else [branch, filled]:
        for part in between_clears(parse(replay(messages), Reading(obeys=True))):
            for wish in {"", *part.wishes}:
                yield from prefixes_of((turn.key for turn in part.turns), wish)


def prefixes_in(saved: dict[str, Message], turns: int) -> set[str]:
    # With a command, a summary depends on later turns, or begins with one.
    is_steered = any(command_in(message).name for message in saved.values())
    branches = branches_of(saved, len(saved) if is_steered else turns)
    return {prefix for branch in branches for prefix in prefixes_on(branch)}


async def living_prefixes(caller: Caller, turns: int) -> set[str]:
    """The hashes of every branch of the saved chat, to this depth. Empty if it cannot be
    read: a summary that is wrongly given up is only made again."""
    with contextlib.suppress(Exception):
        chats = internal("models.chats", "Chats")
        saved = await chats.get_messages_map_by_chat_id(caller.chat_id)
        sent = {key: await with_pictures(caller, m) for key, m in saved.items()}
        return await asyncio.to_thread(prefixes_in, sent, turns)
    return set()


def answer_in(reply: Message, valves: Valves) -> str:
    """The prose of the reply that `outlet` is given. Its `output` is what is replayed."""
    said = [item for item in reply.get("output") or [] if item.get("type") == "message"]
    return scrub("\n\n".join(map(text_of, said or [reply])), valves.status_pattern)[0]


async def save_migrated_valves(caller: Caller) -> None:
    """So that the Valves page shows what is in force."""
    with contextlib.suppress(Exception):
        functions = internal("models.functions", "Functions")
        stored = await functions.get_function_valves_by_id(caller.function_id) or {}
        if (valves := migrated(stored)) != stored:
            await functions.update_function_valves_by_id(caller.function_id, valves)


async def saved_valves(caller: Caller, known: Valves) -> Valves:
    """As they are now: the host hands them to a filter only with a request. A function
    that has been switched off or deleted has the defaults, which summarize nothing."""
    if caller.version and caller.function_id:
        with contextlib.suppress(Exception):
            functions = internal("models.functions", "Functions")
            function = await functions.get_function_by_id(caller.function_id)
            stored = await functions.get_function_valves_by_id(caller.function_id) or {}
            given = {name: value for name, value in stored.items() if value is not None}
            return Valves(**given) if function and function.is_active else Valves()
    return known


async def rag_template(caller: Caller) -> str:
    with contextlib.suppress(Exception):
        own = str(await caller.setting("rag.template", "RAG_TEMPLATE"))
        return own if own.strip() else str(internal("config", "DEFAULT_RAG_TEMPLATE"))
    return ""
