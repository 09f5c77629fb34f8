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
from typing import Any, NamedTuple

Message = dict[str, Any]
# An assistant message, the results of its calls, then the images that they returned.
Round = list[Message]

NO_QUESTION = {"role": "user", "content": "(The chat begins.)"}
UNDERSTOOD = {"role": "assistant", "content": "Understood."}
TOOL_IMAGES = "Here are the images from the tool results above."
FILE_TAGS = re.compile(r"\A<attached_files>\n.*?</attached_files>\s*", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str
    result: str


def parts_of(message: Message) -> list[Message]:
    content = message.get("content")
    if isinstance(content, list):
        return [p if isinstance(p, dict) else text_part(str(p)) for p in content]
    return [text_part(str(content))] if content else []


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in parts_of(message) if part.get("text"))


def media_of(message: Message) -> list[Message]:
    return [part for part in parts_of(message) if "text" not in part]


def blank(text: str) -> bool:
    return not text or text.isspace()


def sendable(text: str) -> str:
    """Decoded JSON can hold half a surrogate pair, which providers and databases refuse."""
    return text.encode(errors="replace").decode()


def with_text(message: Message, text: str) -> Message:
    """A copy that says `text` and keeps its images."""
    media = media_of(message)
    return message | {"content": [text_part(text), *media] if media else text}


def framed(message: Message, before: str = "", after: str = "") -> Message:
    """A copy with text added around what it says."""
    if not before and not after:
        return message
    content = message.get("content")
    if isinstance(content, list):
        parts = [text_part(before), *parts_of(message), text_part(after)]
        return message | {"content": [p for p in parts if p.get("text") != ""]}
    texts = filter(None, (before, text_of(message), after))
    return message | {"content": "\n\n".join(texts)}


def is_tool_images(message: Message) -> bool:
    """Whether the host, not the user, wrote this user message."""
    listed = message.get("role") == "user" and isinstance(message.get("content"), list)
    return listed and text_of(message).startswith(TOOL_IMAGES)


def is_question(message: Message) -> bool:
    """Whether a turn starts here."""
    return message.get("role") == "user" and not is_tool_images(message)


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


def signature(call: Message) -> tuple[str, str]:
    function = call.get("function") or {}
    return str(function.get("name") or "tool"), str(function.get("arguments") or "")


def answered(round_: Round) -> list[tuple[Message, Message]]:
    """Each call with its result, or with {}. Some providers use one id for many calls."""
    results: dict[object, list[Message]] = {}
    for message in round_[:0:-1]:
        if message.get("role") == "tool":
            results.setdefault(message.get("tool_call_id"), []).append(message)
    calls = round_[0].get("tool_calls") or ()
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


@dataclass(eq=False)
class Turn:
    """`replies` is all that follows the question, from the first assistant message on."""

    question: Message
    replies: list[Message] = field(default_factory=list)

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
        texts = [FILE_TAGS.sub("", text_of(self.question))]
        for part in media_of(self.question):
            image = part.get("image_url")
            texts.append(str(image.get("url") if isinstance(image, dict) else part))
        for message in self.replies:
            if message.get("role") != "user":
                texts.append(text_of(message))
                for call in message.get("tool_calls") or ():
                    texts += signature(call)
        return digest(texts)


class Chat(NamedTuple):
    head: list[Message]
    turns: list[Turn]


def parse(messages: list[Message]) -> Chat:
    """Splits off the standing instructions. The last of the turns is the running one."""
    head: list[Message] = []
    turns: list[Turn] = []
    replies: list[Message] = []
    for message in messages:
        role = message.get("role")
        if role == "assistant":
            if not turns:
                turns.append(Turn(dict(NO_QUESTION), replies))
            replies.append(message)
        elif role in ("system", "developer"):
            head.append(message)
        elif role != "tool" and is_question(message):
            turns.append(Turn(message, replies := []))
        elif replies:
            replies.append(message)
    unanswered = len(turns) > 1 and turns[0].replies in ([], [UNDERSTOOD])
    if unanswered and text_of(turns[0].question).startswith("# AGENTS.md"):
        head += carrier(turns.pop(0).question)
    return Chat(head, turns)


def carrier(message: Message) -> list[Message]:
    """A turn of its own for a user message that asks nothing."""
    return [message, dict(UNDERSTOOD)]
