"""The input tokens that a provider reported for a reply, as the host saves them."""

import re
from typing import NamedTuple

from ..chat.messages import Message, dig

COUNT = re.compile(r"(\d{1,12})(?:\.0)?")


class Usage(NamedTuple):
    last: int  # of the reply's last request
    total: int  # of all its requests
    cached: int | None  # of the total, if the provider says


def usage_of(reply: Message) -> Usage | None:
    """The host adds up `input_tokens` and the details. The rest is the last request's."""

    def told(*paths: str) -> int | None:
        found = (COUNT.fullmatch(str(dig(reply, f"usage.{path}"))) for path in paths)
        return next((int(count[1]) for count in found if count), None)

    last = told("prompt_tokens", "input_tokens", "prompt_eval_count") or 0
    total = told("input_tokens") or last
    cached = told(
        *(f"{key}_tokens_details.cached_tokens" for key in ("prompt", "input"))
    )
    if cached is None and (cached := told("cache_read_input_tokens")) is not None:
        apart = cached + (told("cache_creation_input_tokens") or 0)  # Anthropic's way
        last, total = last + apart, total + apart
    hits = told("cache_n", "prompt_cache_hit_tokens")  # of the last request only
    if cached is None and hits is not None:
        cached = hits * total // max(1, last)
    return Usage(last, total, cached) if last else None
