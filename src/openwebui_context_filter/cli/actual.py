"""What providers reported for the saved replies, by model and month."""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..plugin.chat.messages import Message
from ..plugin.host.usage import Usage, usage_of

LAST_SECOND = 10**11  # a larger timestamp is in milliseconds


@dataclass(frozen=True)
class Actual:
    """`cached_share` is of the replies whose usage tells of the cache, if any does."""

    model: str
    month: str
    replies: int
    replies_without_usage: int
    input_tokens: int
    cached_tokens: int
    cached_share: float | None

    @classmethod
    def of(cls, model: str, month: str, replies: list[Usage | None]) -> "Actual":
        known = [usage for usage in replies if usage]
        cached = sum(usage.cached or 0 for usage in known)
        told = sum(usage.total for usage in known if usage.cached is not None)
        total, share = sum(u.total for u in known), cached / told if told else None
        without = len(replies) - len(known)
        return cls(model, month, len(replies), without, total, cached, share)


def month_of(reply: Message) -> str:
    """In UTC. Empty if it is not saved."""
    try:
        stamp = float(reply["timestamp"])
        seconds = stamp / 1000 if stamp > LAST_SECOND else stamp
        return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m}"
    except (LookupError, TypeError, ValueError, OverflowError, OSError):
        return ""


class Ledger:
    """A cloned or shared chat repeats replies that were paid for once."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.usages = defaultdict[tuple[str, str], list[Usage | None]](list)

    def add(self, replies: Iterable[Message], default_model: str) -> None:
        for reply in replies:
            key = f"{reply.get('id')} {reply.get('timestamp')}"
            if not (reply.get("id") and reply.get("timestamp") and key in self.seen):
                self.seen.add(key)
                model = str(reply.get("model") or default_model)
                self.usages[model, month_of(reply)].append(usage_of(reply))

    @property
    def rows(self) -> list[Actual]:
        return [Actual.of(*key, self.usages[key]) for key in sorted(self.usages)]
