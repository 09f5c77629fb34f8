"""A message list as turns and tool rounds, so that every cut falls on a legal edge."""

import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from .messages import (
    Message,
    blank,
    framed,
    images_of,
    is_tool_images,
    media_of,
    signature,
    text_of,
)
from .tokens import contents, memoized

# An assistant message, the results of its calls, then the images that they returned.
Round = list[Message]

FILE_TAGS = re.compile(r"\A<attached_files>\n.*?</attached_files>\s*", re.DOTALL)
PREFIXES: dict[int, str] = {}


class Call(NamedTuple):
    name: str
    arguments: str
    result: str


def digest(texts: Iterable[str]) -> str:
    """Identifies content. Long texts enter by checksum, which is several times faster."""
    # UTF-8 has neither of these two bytes.
    data = b"\xff".join([text.encode("utf-8", "surrogatepass") for text in texts])
    if len(data) > 4096:
        data = b"\xfe%d:%d" % (len(data), zlib.crc32(data))
    return hashlib.sha256(data).hexdigest()


def ref_of(text: str) -> str:
    """The name that recall knows a text by. Digits cost fewer tokens than hex does."""
    return f"r{int(digest([text]), 16) % 10**12:012}"


def answered(round_: Round) -> list[tuple[Message, Message]]:
    """Each call with its result, or with {}. Some providers use one id for many calls."""
    calls = round_[0].get("tool_calls")
    if not calls:
        return []
    if len(calls) == 1 and len(round_) == 2 and round_[1].get("role") == "tool":
        if calls[0].get("id") == round_[1].get("tool_call_id"):
            return [(calls[0], round_[1])]
    results: dict[object, list[Message]] = {}
    for message in round_[:0:-1]:
        if message.get("role") == "tool":
            results.setdefault(message.get("tool_call_id"), []).append(message)
    return [(call, (results.get(call.get("id")) or [{}]).pop()) for call in calls]


def unwrapped(name: str, arguments: str) -> tuple[str, str]:
    """With the host's tool search on, the real call is inside one to `call_tool`."""
    if name == "call_tool":
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(arguments):
                case {"tool_name": str(inner), "params": str(params)}:
                    return inner, params
    return name, arguments


def calls_of(round_: Round) -> list[Call]:
    return [
        Call(*unwrapped(*signature(call)), text_of(result))
        for call, result in answered(round_)
    ]


def with_calls(round_: Round, calls: list[Message]) -> Round:
    """The round with only those of `calls` that have a result; empty if nothing is left."""
    first, *rest = round_
    if calls is first.get("tool_calls") and calls:
        if [call.get("id") for call in calls] == [m.get("tool_call_id") for m in rest]:
            return round_
    if rest and first.get("function_call"):  # the older form, which API clients send
        return round_
    wanted = set(map(id, calls))
    pairs = [
        (c, result) for c, result in answered(round_) if result and id(c) in wanted
    ]
    if not pairs:
        plain = {key: value for key, value in first.items() if key != "tool_calls"}
        return [] if blank(text_of(first)) and not media_of(first) else [plain]
    whole = len(pairs) == len(first["tool_calls"])
    if whole and len(pairs) == len(rest):
        return round_
    images = [message for message in rest if whole and is_tool_images(message)]
    return [*round_of(first, pairs), *images]


def round_of(first: Message, pairs: list[tuple[Message, Message]]) -> Round:
    calls, results = zip(*pairs)
    return [first | {"tool_calls": list(calls)}, *results]


def mended(rounds: Iterable[Round]) -> list[Round]:
    """Drops half pairs and empty messages, and joins neighbouring assistant messages."""
    paired = (with_calls(r, r[0].get("tool_calls") or []) for r in rounds if r)
    sound = list(filter(None, paired))
    joined, said = [], []
    for round_ in sound:
        if len(round_) == 1 and round_ is not sound[-1]:
            said.append(text_of(round_[0]))
            continue
        if said:
            round_ = [framed(round_[0], "\n\n".join(filter(None, said))), *round_[1:]]
        joined.append(round_)
        said = []
    return joined


def flat(groups: Iterable[list[Message]]) -> list[Message]:
    return list(chain.from_iterable(groups))


class Stretch(NamedTuple):
    """Some turns in a row, and a quick hash of all that their keys cover."""

    turns: int
    fingerprint: int


@dataclass(eq=False)
class Turn:
    """`replies` is all that follows the question, from the first assistant message on."""

    question: Message
    replies: list[Message] = field(default_factory=list)
    stretch: Stretch | None = None  # the one that starts here

    @cached_property
    def rounds(self) -> list[Round]:
        """Made when asked for: most turns of a long chat are never looked into."""
        rounds: list[Round] = []
        for message in self.replies:
            if message.get("role") == "assistant":
                rounds.append([])
            rounds[-1].append(message)
        return rounds

    @property
    def loop(self) -> list[Message]:
        """Its rounds that have results."""
        return flat(round_ for round_ in self.rounds if len(round_) > 1)

    @property
    def messages(self) -> list[Message]:
        return [self.question, *self.replies]

    @cached_property
    def key(self) -> str:
        """Covers what was said and done, not what the host adds in some requests only."""
        question, *rest = contents(self.messages)[0]
        return digest([FILE_TAGS.sub("", question), *images_of(self.question), *rest])


def chained(prefix: str, turns: list[Turn]) -> str:
    for turn in turns:
        prefix = digest((prefix, turn.key))
    return prefix


def prefix_of(turns: list[Turn], count: int) -> str:
    """Identifies the first `count` turns, in every process and release. A chat comes
    again with each request, so this process remembers the stretches that it has met."""
    prefix, at = "", 0

    def after(start: tuple[str, Stretch]) -> str:
        return chained(start[0], turns[at : at + start[1].turns])

    while at < count:
        stretch = turns[at].stretch
        if stretch and at + stretch.turns <= count:
            prefix = memoized(PREFIXES, after, (prefix, stretch))
            at += stretch.turns
        else:
            prefix = chained(prefix, [turns[at]])
            at += 1
    return prefix
