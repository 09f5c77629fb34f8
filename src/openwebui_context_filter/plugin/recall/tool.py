"""The recall_context tool: search and paged reading of what was removed."""

import asyncio
import re
import threading
from dataclasses import replace
from typing import NamedTuple

from ..chat.calls import RECALL_TOOL
from ..chat.messages import (
    TOOL_IMAGES,
    Message,
    dig,
    flat,
    media_of,
    text_of,
    with_content,
    with_text,
)
from ..chat.rounds import Round
from ..chat.tokens import CL100K
from ..chat.turns import Chat
from ..render.text import quoted
from ..render.view import RUNNING_REF, View
from ..settings.typed import amount
from .archive import Archive, Item, decoded_arguments
from .search import search

MOST_PAGE_TOKENS, PAGE_HEADER_TOKENS = 16_000, 50
# Sent with every request, so every word is paid for many times.
RECALL_SPEC: Message = {
    "name": RECALL_TOOL,
    "description": "Get text removed from this chat: keyword search, or read a ref.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": "string"},
            "ref": {"type": "string"},
            "offset": {"type": "integer"},
        },
    },
}
RECALL_ARGUMENTS = ("query", "ref", "offset")
RECEIPT = re.compile(r"[\w, ]+ shown to the model\.")
RECALL_USAGE = (
    "Give a query (keywords as they would appear in the text) to search this chat, "
    "or a ref from a note, marker or search result to read it."
)


class Recalled(NamedTuple):
    """The host saves a tool's result in the chat, where a copy of a message would outlive
    its deletion. So the result is only the `receipt`, and the model is sent the rest.
    """

    receipt: str
    text: str
    images: tuple[Message, ...] = ()


def told(text: str) -> Recalled:
    return Recalled(text, text)


def page(item: Item, ref: str, offset: int, tokens: int) -> Recalled:
    """One header line, then the exact text."""
    total = len(item.text)
    if item.label == "image":
        if item.text.startswith(("data:image/", "http")):
            image = {"type": "image_url", "image_url": {"url": item.text}}
            return Recalled("An image was shown to the model.", "It follows.", (image,))
        return told("That is neither text nor an image.")
    if offset and offset >= total:
        return told(f"ref={ref} has only {total} characters. Give a smaller offset.")
    header = PAGE_HEADER_TOKENS + CL100K.count(item.label)
    budget = max(PAGE_HEADER_TOKENS, tokens - header)
    text = CL100K.start_of(item.text[offset:], budget)
    end = offset + len(text)
    more = f"for more, ref={ref} offset={end}" if end < total else "the end"
    return Recalled(
        f"{len(text):,} characters were shown to the model.",
        f"[{item.label}; characters {offset}-{end} of {total}; {more}]\n{text}",
    )


def shown_text(view: View) -> str:
    calls = [*view.chosen.kept, *flat(round_.calls for round_ in view.chosen.rounds)]
    return "\n".join([*map(text_of, view.messages), *map(decoded_arguments, calls)])


class Recall:
    """Holds one reply's last request and nothing else, so it cannot reach another chat."""

    def __init__(self) -> None:
        self.sent: View | None = None
        self.summary = ""  # as it was before any cut
        self.archived: View | None = None
        self.archive = Archive()
        self.answers: dict[tuple[str, str, int], Recalled] = {}
        self.lock = threading.Lock()

    async def recall_context(
        self, query: object = None, ref: object = None, offset: object = None
    ) -> str:
        return (await asyncio.to_thread(self.answer, query, ref, offset)).receipt

    def answered(self, chat: Chat) -> Chat:
        """With each receipt of the running turn replaced by what it stands for."""
        last = chat.turns[-1]
        if not last.may_call(RECALL_TOOL.__eq__):
            return chat
        last = last.with_rounds(list(map(self.with_answers, last.rounds)))
        return replace(chat, turns=[*chat.turns[:-1], last])

    def with_answers(self, round_: Round) -> Round:
        calls, images = list(round_.calls), media_of(round_.images or {})
        for place, call in enumerate(calls):
            if call.name == RECALL_TOOL and RECEIPT.fullmatch(call.result):
                found = self.answer(*(dig(call.parsed, k) for k in RECALL_ARGUMENTS))
                answer = with_text(call.answer or {}, found.text)
                calls[place] = replace(call, result=found.text, answer=answer)
                images += found.images
        shown = with_content({"role": "user"}, TOOL_IMAGES, images) if images else None
        return replace(round_, calls=tuple(calls), images=shown)

    def answer(self, query: object, ref: object, offset: object) -> Recalled:
        """The same each time, so that later rounds repeat it."""
        name = str(ref or "").strip()[:100]
        digits = re.search(r"\d{12}", name)
        name = f"r{digits[0]}" if digits else name.lower().removeprefix("ref=")
        start = amount(str(offset).removesuffix(".0")) or 0
        asked = str(query or "").strip()[:1000], name, start
        with self.lock:
            if asked not in self.answers:
                found = self.answers[asked] = self.looked_up(*asked)
                # Fit may shorten it, and its marker must lead somewhere.
                self.archive.add(Item("a look-up", found.text, searchable=False))
            return self.answers[asked]

    def looked_up(self, query: str, ref: str, offset: int) -> Recalled:
        if not self.sent or not (query or ref):
            return told(RECALL_USAGE)
        if self.archived is not self.sent:
            self.take_in(self.sent)
        item = self.archive.read(ref)
        if query:
            text, matches = search(
                self.archive, ref, query, offset, shown_text(self.sent)
            )
            if matches:
                were = "match was" if matches == 1 else "matches were"
                return Recalled(f"{matches} {were} shown to the model.", text)
            where = f" in ref={ref}; leave out the query to read it" if item else ""
            return told(text or f"No matches{where}. Try other or fewer keywords.")
        if not item:
            return told(f"This chat has no ref {quoted(ref, 40)}. {RECALL_USAGE}")
        window = self.sent.chosen.settings.window.tokens
        return page(item, ref, offset, min(window // 8, MOST_PAGE_TOKENS))

    def take_in(self, view: View) -> None:
        archive, chat, self.archived = self.archive, view.chosen.chat, view
        for index, turn in enumerate(chat.finished):
            if turn.ref(index) not in archive.turns:
                archive.add_turn(turn.ref(index), index + 1, turn)
        archive.add(Item("summary", self.summary, searchable=False))
        for source in chat.documents:
            archive.add(Item(f"document {quoted(source.name, 60)}", source.body))
        # Without the question's words, which would be their own best match.
        unasked = {"role": "user", "content": media_of(chat.running.question)}
        running = replace(chat.running, came=unasked)
        archive.add_turn(RUNNING_REF, len(chat.finished) + 1, running)
