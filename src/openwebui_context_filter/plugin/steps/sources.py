"""Finds the documents that the host has put into the system text or the running message."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..chat.messages import FILE_TAGS, Message, parts_of, text_of
from ..settings.settings import Settings
from .view import Source, View

SOURCE_OPENING = re.compile(
    r'<source id="\d+"(?:(?: [\w-]+="[^"]{0,2000}")*|[^>]{0,2000})>'
)
SOURCE_END = "</source>"
THREAD_START = "Here's the thread history:\n\n\n"
THREAD_END = "\n\n\nContinue the conversation"


def tagged_sources(text: str, start: int, end: int) -> Iterator[tuple[int, Source]]:
    openings = list(SOURCE_OPENING.finditer(text, start, end))
    limits = [opening.start() for opening in openings[1:]] + [end]
    for opening, limit in zip(openings, limits):
        # A document may quote the closing tag, and so may the question after it.
        endings = (f"{SOURCE_END}\n</context>", SOURCE_END)
        found = (text.rfind(ending, opening.end(), limit) for ending in endings)
        closing = next((at for at in found if at >= 0), -1)
        if closing > opening.end():
            body = text[opening.end() : closing]
            yield opening.start(), Source(opening[0], body, SOURCE_END)


def sources_in(
    text: str, role: str, settings: Settings
) -> Iterator[tuple[int, Source]]:
    """Each with where it starts. The host puts them before what the user typed, and
    after what the admin did. It puts a channel's thread into the system text."""
    if role == "user":
        yield from tagged_sources(text, 0, len(text.removesuffix(settings.typed)))
        return
    own = settings.own_system.removeprefix(settings.later_system).strip()
    own_end = text.find(own) + len(own) if own in text else 0
    start, end = text.find(THREAD_START) + len(THREAD_START), text.rfind(THREAD_END)
    if len(THREAD_START) <= start < end:
        yield start, Source("", text[start:end], "")
        own_end = end
    yield from tagged_sources(text, own_end, len(text))


def holders_of(view: View) -> list[Message]:
    system = [message for message in view.head if message["role"] != "user"]
    return [*system, view.last_remark or view.question]


def sources_of(view: View, settings: Settings) -> list[Source]:
    found = (
        source
        for message in holders_of(view)
        for part in parts_of(message)
        for _, source in sources_in(str(part.get("text")), message["role"], settings)
    )
    return list(dict.fromkeys(found))


def with_sources(
    view: View, rewrite: Callable[[Source], str], settings: Settings
) -> View:
    def in_text(text: str, role: str) -> str:
        pieces, position = [], 0
        for start, source in sources_in(text, role, settings):
            pieces += [text[position:start], rewrite(source)]
            position = start + sum(map(len, source))
            if not pieces[-1] and text.startswith("\n", position):
                position += 1
        return "".join([*pieces, text[position:]])

    def in_message(message: Message) -> Message:
        role, content = message["role"], message.get("content")
        if not any(message is holder for holder in holders_of(view)):
            return message
        if isinstance(content, str):
            return message | {"content": in_text(content, role)}
        parts = [
            (
                part | {"text": in_text(str(part["text"]), role)}
                if "text" in part
                else part
            )
            for part in parts_of(message)
        ]
        return message | {"content": parts}

    head, question = list(map(in_message, view.head)), in_message(view.question)
    rounds = [r.edited(in_message) if r.remark else r for r in view.rounds]
    return replace(view, head=head, question=question, rounds=rounds)


def typed_question(view: View, settings: Settings) -> str:
    """The running message without the documents before it. The host tells only its first
    part, which may hold nothing but file tags."""
    text = text_of(view.last_remark or view.question).rpartition(SOURCE_END)[2]
    after_documents = text.rpartition("</context>")[2].lstrip()
    return FILE_TAGS.sub("", settings.typed) or FILE_TAGS.sub("", after_documents)
