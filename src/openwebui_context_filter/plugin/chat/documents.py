"""The documents that the host has put into the system text or the running message."""

import re
from typing import NamedTuple

from .messages import SYSTEM_ROLES, Message, is_question, parts_of, text_of

SOURCE_OPENING = re.compile(
    r'<source id="\d+"(?:(?: [\w-]+="[^"]{0,2000}")*|[^>]{0,2000})>'
)
SOURCE_END = "</source>"
# A document may quote the tags, so only this sequence parts two of them.
NEXT_SOURCE = re.compile(rf"{SOURCE_END}\n({SOURCE_OPENING.pattern})")
CONTEXT_END = re.compile(rf"{SOURCE_END}(?:\n</context>\n)?\n?")
THREAD_START = "Here's the thread history:\n\n\n"
THREAD_END = "\n\n\nContinue the conversation"


class Source(NamedTuple):
    """A document between the host's tags. A channel's thread has none, and the tag of a
    page that a tool has fetched has no body."""

    opening: str
    body: str

    @property
    def text(self) -> str:
        return self.opening + self.body + (SOURCE_END if self.opening else "")

    @property
    def name(self) -> str:
        return "".join(re.findall(r' name="([^"]*)"', self.opening)[:1])


class Context(NamedTuple):
    """The admin's RAG template around the sources."""

    before: str = ""
    sources: tuple[Source, ...] = ()
    after: str = ""
    is_in_system: bool = False

    @property
    def text(self) -> str:
        return self.before + "\n".join(s.text for s in self.sources) + self.after


class Hints(NamedTuple):
    """What the host tells of a request. A script may tell none of it."""

    typed: str = ""  # the running message's first text, without documents
    own_system: tuple[str, ...] = ()  # with the model's own prompt, and without
    first_document: str = ""
    has_context: bool = True  # at `inlet`, the host has not added it yet


def context_in(text: str, hints: Hints) -> Context:
    """The template's own example of a tag has no name, and stands within a line."""
    end = text.rfind(SOURCE_END) if hints.has_context else 0
    for found in SOURCE_OPENING.finditer(text, 0, max(0, end)):
        starts_line = text[found.start() - 1 : found.start()] in ("", "\n", ">")
        is_real = hints.first_document or starts_line or " name=" in found[0]
        if is_real and text.startswith(hints.first_document, found.end()):
            pieces = [found[0], *NEXT_SOURCE.split(text[found.end() : end])]
            sources = tuple(map(Source, pieces[::2], pieces[1::2]))
            return Context(
                text[: found.start()], sources, text[end + len(SOURCE_END) :]
            )
    return Context()


def question_apart(message: Message, hints: Hints) -> tuple[Message, Context]:
    """The host puts its context before each text part."""
    parts = parts_of(message)
    first = next((str(part["text"]) for part in parts if "text" in part), "")
    typed = first.rfind(hints.typed) if hints.typed else -1
    if typed >= 0 and SOURCE_END not in first[typed + len(hints.typed) :]:
        added = first[:typed]
    else:  # for Continue, the host adds a message that holds nothing else
        closing = CONTEXT_END.match(first, max(0, first.rfind(SOURCE_END)))
        added = first[: closing.end()] if closing else ""
    if not (context := context_in(added, hints)).sources:
        return message, context
    if isinstance(message["content"], str):
        return message | {"content": first.removeprefix(added)}, context
    bare = [
        p | {"text": p["text"].removeprefix(added)} if "text" in p else p for p in parts
    ]
    return message | {"content": bare}, context


def system_apart(message: Message, hints: Hints) -> tuple[Message, Context, str]:
    """The host puts its context after the admin's text. Also gives a channel's thread."""
    text = text_of(message)
    ends = [text.find(own) + len(own) for own in hints.own_system if own in text]
    is_told, end = bool(ends), ends[0] if ends else 0
    context = context_in(text[end:], hints)._replace(is_in_system=True)
    if context.sources:
        text = text[:end] if is_told else context.before
        context = context if is_told else context._replace(before="")
    start, stop = text.find(THREAD_START) + len(THREAD_START), text.rfind(THREAD_END)
    thread = text[start:stop] if len(THREAD_START) <= start < stop else ""
    if not (context.sources or thread):
        return message, context, ""
    bare = text[:start] + text[stop:] if thread else text
    return message | {"content": bare}, context, thread


def taken_apart(
    messages: list[Message], hints: Hints
) -> tuple[list[Message], Context, str]:
    """The messages as people wrote them, the host's context, and a channel's thread."""
    bare, context, thread = list(messages), Context(), ""
    if bare[0].get("role") in SYSTEM_ROLES:
        bare[0], context, thread = system_apart(bare[0], hints)
    asked = next((n for n in reversed(range(len(bare))) if is_question(bare[n])), None)
    if asked is not None and not context.sources:
        bare[asked], context = question_apart(bare[asked], hints)
    return bare, context, thread
