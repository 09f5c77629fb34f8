"""Reads a provider's error as an overflow, a rate limit or another named failure."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping

from ..report import Fallback
from .overflow import excess_in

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


def failure_of(
    status: int, headers: Mapping[str, str], body: str, cap: int = 0
) -> Fallback:
    """Reads the raw body, since every gateway nests its errors in its own way."""
    body = body[:20_000]
    if status in (401, 403):
        return Fallback("key_refused", status)
    if status == 407:
        return Fallback("proxy_failed", status)
    if excess := excess_in(body, cap):
        return Overflow(excess.limit)
    if status == 413 or (status == 400 and not body.strip()):
        return Overflow()
    limited = status == 429 or "too many tokens" in body.lower()
    wait = max(0, min(retry_delay(headers, body), 3600))
    return Fallback("rate_limited" if limited else "gateway_error", status, wait)
