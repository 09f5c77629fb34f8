"""What a provider charges for a chat's requests, in tokens at the full input price."""

import json
from dataclasses import astuple, dataclass
from typing import NamedTuple

from ..plugin.chat.messages import Message, text_of
from ..plugin.chat.tokens import CL100K

CACHED_PRICE = 0.1


@dataclass(frozen=True)
class Bill:
    """`before` is without the filter; `after` is with it, `summarizer` included. The
    `comparable` pair leaves out the requests that overflow without the filter."""

    requests: int = 0
    before: int = 0
    after: int = 0
    summarizer: int = 0
    summary_calls: int = 0
    overflows_before: int = 0
    overflows_after: int = 0
    comparable_before: int = 0
    comparable_after: int = 0

    def __add__(self, other: "Bill") -> "Bill":
        return Bill(*map(sum, zip(astuple(self), astuple(other))))

    @property
    def extra(self) -> int:
        """Above zero where the filter does not pay."""
        return self.after - self.before


@dataclass(frozen=True)
class Charge:
    """One request."""

    message_tokens: int
    tool_tokens: int
    billed: int

    def overflows(self, window: int) -> bool:
        return self.message_tokens + self.tool_tokens > window


class Prefix(NamedTuple):
    """A request up to and including `message`."""

    message: Message
    key: int
    tokens: int

    def then(self, message: Message) -> "Prefix":
        # Not the whole message: a cache mark that moves changes no token.
        calls = repr(message.get("tool_calls") or None)
        tokens = CL100K.size([message])
        key = hash((self.key, message.get("role"), text_of(message), calls, tokens))
        return Prefix(message, key, self.tokens + tokens)


class Provider:
    """Charges one chat's requests, with a cache that keeps every prefix it was sent."""

    def __init__(self) -> None:
        self.cached: set[int] = set()
        self.previous: list[Prefix] = []

    def charge(self, body: Message) -> Charge:
        self.previous = prefixes = self.prefixes_of(body)
        hits = (p.tokens for p in reversed(prefixes) if p.key in self.cached)
        discount = next(hits, 0) * (1 - CACHED_PRICE)
        self.cached.update(prefix.key for prefix in prefixes)
        tools, whole = prefixes[0].tokens, prefixes[-1].tokens
        return Charge(whole - tools, tools, round(whole - discount))

    def prefixes_of(self, body: Message) -> list[Prefix]:
        """The tools come first. What the previous request began with is not read again."""
        tools = json.dumps(body["tools"]) if body.get("tools") else ""
        prefixes = [Prefix({}, hash((body["model"], tools)), CL100K.count(tools))]
        if self.previous[:1] == prefixes:
            for known, message in zip(self.previous[1:], body["messages"]):
                if known.message is not message and known.message != message:
                    break
                prefixes.append(known)
        for message in body["messages"][len(prefixes) - 1 :]:
            prefixes.append(prefixes[-1].then(message))
        return prefixes
