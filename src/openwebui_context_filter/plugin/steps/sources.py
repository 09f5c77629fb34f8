"""Finds the documents that the host has put into the system text or the running message."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ..chat.messages import FILE_TAGS, Message, parts_of, text_of
from ..settings.settings import Settings
from .view import View

SOURCE_OPENING = re.compile(
    r'<source id="\d+"(?: [\w-]+="[^"]{0,2000}")*>|<source id="\d+"[^>]{0,2000}>'
)
SOURCE_END = "</source>"
THREAD_START, THREAD_END = (
    "Here's the thread history:\n\n\n",
    "\n\n\nContinue the conversation",
)


class Source(NamedTuple):
    opening: str
    body: str
    closing: str

    @property
    def text(self) -> str:
        return "".join(self)


def sources_in(text: str, settings: Settings) -> Iterator[tuple[int, Source]]:
    """Each with where it starts. What the user and the admin typed is not looked into."""
    start = text.find(THREAD_START) + len(THREAD_START)
    if (
        start >= len(THREAD_START)
        and (end := text.rfind(THREAD_END)) > start
        and not text.endswith(settings.typed or "\0")
    ):
        yield start, Source("", text[start:end], "")
    else:
        own = settings.own_system.removeprefix(settings.later_system).strip()
        end = text.find(own) + len(own) if own and own in text else 0
    stop = len(text.removesuffix(settings.typed))
    openings = [*SOURCE_OPENING.finditer(text, end, stop), None]
    for opening, following in pairwise(openings):
        if opening:
            # A document may quote the closing tag, and so may the question after it.
            limit = following.start() if following else stop
            closing = text.rfind(f"{SOURCE_END}\n</context>", opening.end(), limit)
            closing = (
                closing if closing > 0 else text.rfind(SOURCE_END, opening.end(), limit)
            )
            if closing > 0:
                yield opening.start(), Source(
                    opening[0], text[opening.end() : closing], SOURCE_END
                )


def hosts_messages(view: View) -> list[Message]:
    return [*view.head, view.last_remark or view.question]


def sources_of(view: View, settings: Settings) -> list[Source]:
    texts = (
        str(p.get("text") or "") for m in hosts_messages(view) for p in parts_of(m)
    )
    return list(
        dict.fromkeys(s for text in texts for _, s in sources_in(text, settings))
    )


def with_sources(
    view: View, rewrite: Callable[[Source], str], settings: Settings
) -> View:
    def in_text(text: str) -> str:
        pieces, position = [], 0
        for start, source in sources_in(text, settings):
            pieces += [text[position:start], rewrite(source)]
            position = start + sum(map(len, source))
            position += not pieces[-1] and text.startswith("\n", position)
        return "".join([*pieces, text[position:]])

    def in_message(message: Message) -> Message:
        if not any(message is own for own in hosts_messages(view)):
            return message
        if isinstance(message.get("content"), str):
            return message | {"content": in_text(message["content"])}
        parts = [
            p | {"text": in_text(str(p["text"]))} if p.get("text") else p
            for p in parts_of(message)
        ]
        return message | {"content": parts}

    return replace(
        view,
        head=[*map(in_message, view.head)],
        question=in_message(view.question),
        rounds=[r.edited(in_message) if r.remark else r for r in view.rounds],
    )


def typed_question(view: View, settings: Settings) -> str:
    """The running message without the documents before it."""
    text = text_of(view.last_remark or view.question).rpartition(SOURCE_END)[2]
    return FILE_TAGS.sub(
        "", settings.typed or text.rpartition("</context>")[2].lstrip()
    )
