"""Reads what a gateway answered, in any protocol."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ..chat.messages import dig, parts_of, text_of
from ..report import Fallback
from .errors import failure_of

Reader = Callable[[list[Any]], tuple[str, str]]


class Answer(NamedTuple):
    text: str
    finish: str
    prompt_tokens: int
    completion_tokens: int


def events_of(body: str) -> list[Any]:
    """One object, or a stream of them. The body tells which; its header often lies."""
    with contextlib.suppress(ValueError):
        return [json.loads(body)]
    events, decoder, position = [], json.JSONDecoder(), 0
    starts = re.compile(r"^(?:data:)? *(?=\{)", re.MULTILINE)
    while start := starts.search(body, position):
        try:
            event, position = decoder.raw_decode(body, start.end())
        except ValueError:
            raise Fallback("unreadable") from None
        events.append(event)
    return events


def chat_text(events: list[Any]) -> tuple[str, str]:
    """Chat Completions, or Ollama's own /api/chat."""
    text, finish, whole = "", "", False
    for event in events:
        message = dig(event, "choices.message") or dig(event, "message")
        whole |= bool(message) and dig(event, "done") is not False
        message = message or dig(event, "choices.delta") or {}
        text += "".join(p["text"] for p in parts_of(message) if p.get("type") == "text")
        if message.get("tool_calls") or message.get("function_call"):
            raise Fallback("tool_syntax")
        if message.get("refusal"):
            raise Fallback("refused")
        finish = (
            dig(event, "choices.finish_reason") or dig(event, "done_reason") or finish
        )
    return text, str(finish or ("stop" if whole or not text else "length")).lower()


def responses_text(events: list[Any]) -> tuple[str, str]:
    def of_type(kind: str, key: str) -> list[Any]:
        return [dig(e, key) for e in events if dig(e, "type") == f"response.{kind}"]

    ends = of_type("completed", "response") + of_type("incomplete", "response")
    ends += [event for event in events if dig(event, "output") is not None]
    if not ends:
        return "", "length"
    items = dig(ends[0], "output") or of_type("output_item.done", "item")
    if any(item.get("type") == "function_call" for item in items):
        raise Fallback("tool_syntax")
    said = [text_of(item) for item in items if item.get("type") == "message"]
    text = "\n".join(said) or "".join(of_type("output_text.delta", "delta"))
    is_whole = dig(ends[0], "status") in (None, "completed")
    return text, "stop" if is_whole and not of_type("incomplete", "type") else "length"


def is_error(event: Any) -> bool:
    kinds = (dig(event, "type"), dig(event, "object"))
    told = any(dig(event, f"{at}error") for at in ("", "response.", "choices."))
    return told or "error" in kinds or "response.failed" in kinds


def read_answer(body: str, reader: Reader) -> Answer:
    def usage(chat: str, responses: str, ollama: str) -> int:
        paths = f"usage.{chat} usage.{responses} response.usage.{responses} {ollama}"
        values = (dig(e, path) for e in reversed(events) for path in paths.split())
        return next((value for value in values if isinstance(value, int)), 0)

    try:
        if not (events := events_of(body.lstrip("\ufeff"))):
            raise Fallback("unreadable" if body.strip() else "empty")
        if error := next(filter(is_error, events), None):
            raise failure_of(200, {}, json.dumps(error))
        return Answer(
            *reader(events),
            usage("prompt_tokens", "input_tokens", "prompt_eval_count"),
            usage("completion_tokens", "output_tokens", "eval_count"),
        )
    except (AttributeError, TypeError, RecursionError):
        raise Fallback("unreadable") from None
