"""The recall_context tool: search and paged reading of what was removed."""

import asyncio
import re
import threading
from dataclasses import replace

from ..chat.messages import Message, media_of, text_of
from ..chat.tokens import CL100K
from ..chat.turns import Turn
from ..settings.settings import Settings
from ..settings.typed import amount
from ..steps.records import quoted
from ..steps.sources import sources_of
from ..steps.view import RUNNING_REF, View
from .archive import RECALL_TOOL, Archive, Item, decoded_arguments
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
RECALL_USAGE = (
    "Give a query (keywords as they would appear in the text) to search this chat, "
    "or a ref from a note, marker or search result to read it."
)


def page(item: Item, ref: str, offset: int, tokens: int) -> str:
    """One header line, then the exact text. The host shows an image's data as the image."""
    total = len(item.text)
    if item.label == "image":
        is_shown = item.text.startswith(("data:image/", "http"))
        return item.text if is_shown else "That is neither text nor an image."
    if offset and offset >= total:
        return f"ref={ref} has only {total} characters. Give a smaller offset."
    header = PAGE_HEADER_TOKENS + CL100K.count(item.label)
    budget = max(PAGE_HEADER_TOKENS, tokens - header)
    text = CL100K.start_of(item.text[offset:], budget)
    end = offset + len(text)
    more = f"for more, ref={ref} offset={end}" if end < total else "the end"
    return f"[{item.label}; characters {offset}-{end} of {total}; {more}]\n{text}"


def shown_text(view: View) -> str:
    calls = [*view.kept, *(call for round_ in view.rounds for call in round_.calls)]
    return "\n".join([*map(text_of, view.messages), *map(decoded_arguments, calls)])


class Recall:
    """Holds one reply's messages and nothing else, so it cannot reach another chat."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # The first request is kept too, because the host builds on its cut form.
        self.unread: list[tuple[View, Turn]] = []
        self.sent: View | None = None
        self.archive: Archive | None = None
        self.lock = threading.Lock()

    def follow(self, whole: View, running: Turn, sent: View) -> None:
        self.unread, self.sent = [*self.unread[:1], (whole, running)], sent

    async def recall_context(
        self, query: object = None, ref: object = None, offset: object = None
    ) -> str:
        start = amount(str(offset).removesuffix(".0")) or 0
        words, name = str(query or "").strip()[:1000], str(ref or "").strip()[:100]
        return await asyncio.to_thread(self.answer, words, name, start)

    def answer(self, query: str, ref: str, offset: int) -> str:
        digits = re.search(r"\d{12}", ref)
        ref = f"r{digits[0]}" if digits else ref.lower().removeprefix("ref=")
        if not self.sent or not (query or ref):
            return RECALL_USAGE
        with self.lock:
            archive = self.opened()
            item = archive.read(ref)
            if query:
                shown = shown_text(self.sent)
                found = search(*archive.searchable(ref), query, offset, shown)
                where = f" in ref={ref}; leave out the query to read it" if item else ""
                return found or f"No matches{where}. Try other or fewer keywords."
        if not item:
            return f"This chat has no ref {quoted(ref, 40)}. {RECALL_USAGE}"
        tokens = min(self.settings.window.tokens // 8, MOST_PAGE_TOKENS)
        return page(item, ref, offset, tokens)

    def opened(self) -> Archive:
        archive = self.archive = self.archive or Archive()
        unread, self.unread = self.unread, []
        for view, running in unread:
            for number, turn in enumerate(view.finished):
                if turn.ref(number) not in archive.turns:
                    archive.add_turn(turn.ref(number), turn)
            archive.add(Item("summary", view.summary.text, searchable=False))
            for source in sources_of(view, self.settings):
                names = re.findall(r' name="([^"]*)"', source.opening)
                label = f"document {quoted(names[0], 60)}" if names else "document"
                archive.add(Item(label, source.body))
            # Without the question's words, which would be their own best match.
            unasked = {"role": "user", "content": media_of(running.question)}
            archive.add_turn(RUNNING_REF, replace(running, question=unasked))
        return archive
