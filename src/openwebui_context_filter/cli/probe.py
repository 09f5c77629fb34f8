"""Asks the installed filter what it sees from inside the host's process."""

import json
import uuid
from typing import Any

from ..plugin.chat.messages import dig
from ..plugin.reply.probe import PROBE_KEY
from .answers import Answer, NewChat
from .server import Server, json_of


class ModelReport(Answer):
    """`settings` holds only the valves that model_settings changes."""

    tokens: int
    source: str
    known: bool
    ollama: bool
    tool_tokens: int
    settings: dict[str, Any]
    clock: str = ""
    uncached: str = ""


class Answered(Answer):
    route: str
    seconds: float


class Failed(Answer):
    reason: str
    detail: str


class Report(Answer):
    models: dict[str, ModelReport]
    problems: list[str]
    summarizer: Answered | Failed | None = None


def probe(server: Server, ids: list[str]) -> Report | None:
    """None if no report came, or one of another release."""
    error = provoked_error(server, ids)
    try:
        return Report.model_validate(json.loads(error)[PROBE_KEY])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def provoked_error(server: Server, ids: list[str]) -> str:
    """The filter answers with an error, which every version saves on the reply. So the
    probe runs in a chat of its own, deleted at once."""
    reply = str(uuid.uuid4())
    history = {
        "currentId": reply,
        "messages": {reply: {"id": reply, "role": "assistant"}},
    }
    form = {"chat": {"title": "Context Filter check", "history": history}}
    chat = server.read(server.send("POST", "/api/v1/chats/new", json=form), NewChat)
    body = {
        "model": ids[0],
        "messages": [{"role": "user", "content": "Say OK."}],
        "chat_id": chat.id,
        "id": reply,
        PROBE_KEY: ids,
    }
    try:
        answer = server.send("POST", "/api/chat/completions", json=body)
        saved = server.find(f"/api/v1/chats/{chat.id}", object)
    finally:
        server.send("DELETE", f"/api/v1/chats/{chat.id}")
    told = dig(json_of(answer), "detail") if answer.status_code == 400 else None
    return str(told or dig(saved, f"chat.history.messages.{reply}.error.content"))
