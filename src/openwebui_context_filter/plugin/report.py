"""Log lines, and the named reasons for a fallback."""

import logging
import traceback
from contextvars import ContextVar

LOGGER = logging.getLogger("context_filter")
# The chat, user and model that log lines are about. A task inherits them.
LOG_IDS: ContextVar[dict[str, str]] = ContextVar("log_ids")
# One wording for the log, the status line and `doctor`. Nothing that a gateway sent is
# ever shown: its errors can quote the key or the chat.
REASONS = {
    "bad_valves": "a valve is wrong",
    "no_summary_models": "this model is in no_summary_models",
    "no_connection": "no connection; set summary_base_url",
    "model_unknown": "summary_model is not in the model list",
    "model_is_arena": "summary_model is an arena",
    "direct_connection": "summary_model is a user's direct connection",
    "connection_disabled": "the summarizer's connection is off",
    "connection_incomplete": "the summarizer's connection is incomplete",
    "own_api": "summary_base_url is Open WebUI itself",
    "cooling_down": "the summarizer failed a moment ago",
    "withdrawn": "the chat was deleted, or its summary is no longer allowed",
    "too_small": "the older turns cost too little to be worth removing",
    "busy": "too many summaries are queued",
    "timeout": "the summarizer is too slow",
    "unreachable": "the summarizer cannot be reached",
    "tls_failed": "the summarizer's certificate is not trusted",
    "proxy_failed": "the proxy to the summarizer failed",
    "key_refused": "the summarizer refused the key",
    "rate_limited": "the summarizer is rate limited",
    "gateway_error": "the summarizer answered with an error",
    "overflow": "the summarizer's window is too small",
    "unreadable": "the summarizer's answer is unreadable",
    "empty": "the summary was empty",
    "cut_off": "the summary was cut off",
    "too_long": "the summary was too long",
    "refused": "the summarizer declined",
    "unrelated": "the summarizer's answer was not a summary",
    "tool_syntax": "the summary was a tool call",
    "internal_error": "an internal error",
}


class Fallback(Exception):
    """Why there is no new summary. `wait` is how long the gateway asked for."""

    def __init__(
        self, reason: str, status: int = 0, wait: float = 0, cause: str = ""
    ) -> None:
        words = cause or REASONS[reason]
        super().__init__(words + (f" (HTTP {status})" if status >= 300 else ""))
        self.reason, self.status, self.wait = reason, status, wait

    @property
    def is_wanted(self) -> bool:
        """Whether it is someone's wish, not a failure."""
        return self.reason in ("no_summary_models", "withdrawn")


class Skip(Fallback):
    """No call was made."""


def log(event: str, level: int = logging.INFO, **fields: object) -> None:
    if LOGGER.isEnabledFor(level):
        fields |= {k: v for k, v in LOG_IDS.get({}).items() if k not in fields}
        pairs = (f"{name}={one_line(value)}" for name, value in fields.items())
        line = " | ".join([logging.getLevelName(level), event, *pairs])
        LOGGER.log(level, "[ContextFilter] %s", line)


def one_line(value: object) -> str:
    return "".join(c if c.isprintable() and c != "|" else " " for c in str(value)[:200])


def log_fallback(failure: Fallback) -> None:
    event = "cache_skip" if isinstance(failure, Skip) else "compress_failed"
    level = logging.INFO if failure.is_wanted else logging.WARNING
    log(event, level, reason=failure.reason, detail=failure)


def log_error(event: str, error: BaseException) -> None:
    """Names the kind and the place only: a message or traceback can hold chat text."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_code.co_name}:{line}" for frame, line in frames]
    log(event, logging.ERROR, error=type(error).__name__, at=" ".join(places[-4:]))


def short(tokens: int) -> str:
    if tokens >= 1_000_000:
        return f"{tokens / 1e6:.1f}M"
    return f"{tokens / 1000:.{tokens < 10_000:d}f}k" if tokens >= 1000 else str(tokens)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
