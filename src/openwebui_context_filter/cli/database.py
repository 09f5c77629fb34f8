"""Reads a webui.db: its chats, its models and the filter's stored valves."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..plugin.chat.messages import Message, dig
from .exports import INVALID, Unreadable
from .site import Site

OUR_VALVES = (
    "SELECT valves FROM function WHERE instr(content, '[ContextFilter]') "
    "ORDER BY is_active DESC, updated_at DESC"
)


def is_database(file: BinaryIO) -> bool:
    start = file.read(16)
    file.seek(0)
    return start == b"SQLite format 3\0"


def rows_of(path: Path, query: str) -> Iterator[Message]:
    address = f"{path.resolve().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as db:
        db.text_factory = lambda data: data.decode(errors="replace")
        db.row_factory = sqlite3.Row
        yield from map(dict, db.execute(query))


def rows_if_any(path: Path, query: str) -> list[Message]:
    """A copy that holds only the chats is still replayed."""
    try:
        return list(rows_of(path, query))
    except sqlite3.Error:
        return []


def decoded(column: Any) -> Any:
    try:
        return json.loads(column or "null")
    except (ValueError, TypeError, RecursionError):
        return INVALID


def database_records(path: Path) -> Iterator[Any]:
    names = {u["id"]: u["name"] for u in rows_if_any(path, "SELECT id, name FROM user")}
    try:
        for row in rows_of(path, "SELECT * FROM chat"):
            chat, name = decoded(row.get("chat")), names.get(row.get("user_id"))
            yield chat if chat is INVALID else row | {"chat": chat, "user_name": name}
    except sqlite3.Error as error:
        yield Unreadable(f"and all after it cannot be read from the database ({error})")


def database_site(path: Path) -> Site:
    models = rows_if_any(path, "SELECT id, name, base_model_id, meta FROM model")
    entries = {row["id"]: model_entry(row) for row in models}
    if not (functions := rows_if_any(path, OUR_VALVES)):
        return Site("default", {}, entries)
    stored = decoded(functions[0]["valves"]) or {}
    if not isinstance(stored, dict):  # ENABLE_VALVE_ENCRYPTION
        return Site("unreadable", {}, entries)
    return Site("stored", {k: v for k, v in stored.items() if v is not None}, entries)


def model_entry(row: Message) -> Message:
    """As the host's model list gives it."""
    has_tools = dig(decoded(row["meta"]), "capabilities.builtin_tools") is not False
    info = {"base_model_id": row["base_model_id"], "builtin_tools": has_tools}
    return {"id": row["id"], "name": row["name"], "info": info}
