"""Reads what a gateway answered, in any protocol, as a summary or a named failure."""

import contextlib
import email.utils
import json
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from .messages import parts_of, sendable, text_of
from .models import dig
from .report import Fallback

OVERFLOW = re.compile(
    r"context[ _]?(?:length|window|size|limit)|(?:prompt|input) is too long|too[ _]large"
    r"|exceeds? the (?:configured limit|maximum number of tokens)|maximum prompt length"
    r"|reduce the length|max input tokens|prompt contains",
    re.IGNORECASE,
)
LIMIT = re.compile(
    r"(?:maximum (?:context|prompt) length(?: is|:)|configured limit of|tokens >|\+ \d+ >"
    r"|tokens allowed|context size|n_ctx\W{0,3}:|context length of only|input tokens="
    r"|model with|\): limit) ?\(?(\d{3,8})",
    re.IGNORECASE,
)
RETRY_DELAY = re.compile(r"(?:retryDelay\W+|(?:retry|again) in )(\d+(?:\.\d+)?)(m?s)")
THINK_TAG = r"(?:think|thinking|analysis|reasoning|thought)"
THINK_OPEN = re.compile(rf"\s*<{THINK_TAG}>", re.IGNORECASE)
THINK_CLOSE = re.compile(rf"(?<![`\"'])</{THINK_TAG}>(?![`\"'])", re.IGNORECASE)
TOOL_SYNTAX = re.compile(
    r"(?:```\w*\s*)?(?:<[|｜]?\W?(?:\w+:)?(?:tool[_▁ ]?(?:call|use|code)|function|invoke|DSML)"
    r"|<details type=|\[TOOL_CALLS\]|<\|python_tag|<\|(?:channel|start)\|>"
    r"""|\[?\s*\{\s*"(?:tool_calls?"|name"[^{]{0,200}"(?:arguments|parameters)"))""",
    re.IGNORECASE,
)
# Small models copy the tags of the prompt.
SUMMARY_WRAPPER = re.compile(r"\A\s*+<\w{0,9}summary>|</\w{0,9}summary>\s*+\Z")
REFUSAL = re.compile(r"(?:I['’]m sorry|Sorry,|I (?:can['’]t|cannot|am unable)).{0,200}")


class Overflow(Fallback):
    """The request was too large. `limit` is the window, if the gateway told it."""

    def __init__(self, limit: int = 0) -> None:
        super().__init__("overflow")
        self.limit = limit


class Answer(NamedTuple):
    text: str
    finish: str
    prompt_tokens: int
    completion_tokens: int


def retry_delay(headers: Mapping[str, str], body: str) -> float:
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with contextlib.suppress(KeyError, ValueError):
        date = email.utils.parsedate_to_datetime(headers["retry-after"])
        return date.timestamp() - time.time()
    told = RETRY_DELAY.search(body)
    return float(told[1]) / (1000 if told[2] == "ms" else 1) if told else 0


def failure_of(status: int, headers: Mapping[str, str], body: str) -> Fallback:
    """Matches on the raw body, since every gateway nests its errors in its own way."""
    body = re.sub(r"\\{1,4}u003e", ">", body[:20_000])
    if status in (401, 403):
        return Fallback("key_refused", status)
    if status == 407:
        return Fallback("proxy_failed", status)
    if status == 413 or OVERFLOW.search(body) or (status == 400 and not body.strip()):
        limit = LIMIT.search(body)
        return Overflow(int(limit[1]) if limit else 0)
    limited = status == 429 or "too many tokens" in body.lower()
    wait = max(0, min(retry_delay(headers, body), 3600))
    return Fallback("rate_limited" if limited else "gateway_error", status, wait)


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


def chat_answer(events: list[Any]) -> tuple[str, str]:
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


def responses_answer(events: list[Any]) -> tuple[str, str]:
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
    cut = dig(ends[0], "status") == "incomplete" or of_type("incomplete", "type")
    return text, "length" if cut else "stop"


def read_answer(body: str, protocol: str) -> Answer:
    events = events_of(body.lstrip("\ufeff"))
    if not events:
        raise Fallback("unreadable" if body.strip() else "empty")
    for event in events:
        error = any(dig(event, f"{at}error") for at in ("", "response.", "choices."))
        if error or {dig(event, "type"), dig(event, "object")} & {
            "error",
            "response.failed",
        }:
            raise failure_of(200, {}, json.dumps(event))

    def used(*paths: str) -> int:
        values = (dig(event, path) for event in reversed(events) for path in paths)
        return next((value for value in values if isinstance(value, int)), 0)

    def usage(chat: str, responses: str, ollama: str) -> int:
        return used(
            f"usage.{chat}", f"usage.{responses}", f"response.usage.{responses}", ollama
        )

    return Answer(
        *(responses_answer if protocol == "responses" else chat_answer)(events),
        usage("prompt_tokens", "input_tokens", "prompt_eval_count"),
        usage("completion_tokens", "output_tokens", "eval_count"),
    )


def without_thinking(text: str) -> str:
    """Drops a leading block of reasoning. Tags that the summary quotes stay."""
    close = THINK_CLOSE.search(text)
    if THINK_OPEN.match(text):
        return text[close.end() :] if close else ""
    if not close or re.search(f"<{THINK_TAG}>", text[: close.start()], re.IGNORECASE):
        return text
    # Some templates open the block themselves. A tag between words is a quotation.
    quotation = re.fullmatch(r" <.*>[ .,]", text[close.start() - 1 : close.end() + 1])
    return text if quotation else text[close.end() :]


def summary_text(answer: Answer) -> str:
    text = (
        SUMMARY_WRAPPER.sub("", without_thinking(answer.text)).replace("\0", "").strip()
    )
    if answer.finish in ("length", "max_tokens"):
        raise Fallback("cut_off")
    if answer.finish in ("content_filter", "error") or REFUSAL.fullmatch(text):
        raise Fallback("refused")
    if not re.search(r"\w", text):
        raise Fallback("empty")
    if TOOL_SYNTAX.match(text):
        raise Fallback("tool_syntax")
    return sendable(text)
