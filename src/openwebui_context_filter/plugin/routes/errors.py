"""Reads a provider's error as an overflow, a rate limit or another named failure."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping

from ..report import Fallback

OVERFLOW = re.compile(
    r"context[ _]?(?:length|window|size|limit)|(?:prompt|input|request) (?:is )?too long"
    r"|too[ _]large|maximum prompt length|reduce the length|max input tokens|prompt contains"
    r"|exceed\w* (?:the |model |max )*(?:configured limit|maximum number of tokens|token limit"
    r"|maximum (?:allowed|input) (?:input )?length|length)|range of input length"
    r"|token count of \d+ exceeds|max_new_tokens\W+must be <="
    r"|tokens[a-z ]{0,20} cannot exceed"
    r"|(?:长度|上下文).{0,9}超[过出]|超[过出].{0,9}(?:长度|上下文)",
    re.IGNORECASE,
)
LIMIT = re.compile(
    r"(?:(?:context|prompt|allowed(?: input)?) length(?: is| of(?: only)?|:)?|limit of|tokens >"
    r"|\+ \d+ >|tokens allowed|context (?:size|window)(?: is| of)?|n_ctx\W{0,3}:|input tokens="
    r"|model with|\): limit|token limit:?|should be \[\d+,|must be <=|cannot exceed) ?\(?"
    r"(\d{1,3}(?:,\d{3}){1,2}|\d{3,8})",
    re.IGNORECASE,
)
RATE_LIMIT = re.compile(
    r"rate.?limit|per (?:min|hour|day)|\bT[Pp][MD]\b|quota|too many", re.IGNORECASE
)
UNICODE_ESCAPE = re.compile(r"\\{1,4}u([0-9a-fA-F]{4})")
RETRY_DELAY = re.compile(r"(?:retryDelay\W+|(?:retry|again) in )(\d+(?:\.\d+)?)(m?s)")


class Overflow(Fallback):
    """The request was too large. `limit` is the window, if the gateway told it."""

    def __init__(self, limit: int = 0) -> None:
        super().__init__("overflow")
        self.limit = limit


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


def unescaped(error: str) -> str:
    """JSON may spell a sign or a letter as an escape, once more for each gateway on the way."""
    return UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), error)


def stated_limits(text: str) -> list[int]:
    return [int(limit.replace(",", "")) for limit in LIMIT.findall(unescaped(text))]


def stated_limit(error: str) -> int:
    return next(iter(stated_limits(error)), 0)


def failure_of(status: int, headers: Mapping[str, str], body: str) -> Fallback:
    """Matches on the raw body, since every gateway nests its errors in its own way."""
    body = unescaped(body[:20_000])
    if status in (401, 403):
        return Fallback("key_refused", status)
    if status == 407:
        return Fallback("proxy_failed", status)
    if status == 413 or OVERFLOW.search(body) or (status == 400 and not body.strip()):
        return Overflow(stated_limit(body))
    limited = status == 429 or "too many tokens" in body.lower()
    wait = max(0, min(retry_delay(headers, body), 3600))
    return Fallback("rate_limited" if limited else "gateway_error", status, wait)
