"""The recall_context tool: search and paged reading of what was removed."""

import asyncio
import re
import threading

from .archive import RECALL_TOOL, Archive, Chunk, Item, readable
from .fit import RUNNING_REF
from .messages import Message
from .notes import quoted
from .tokens import count, fitting
from .turns import Turn, ref_of
from .valves import amount

ANSWER_TOKENS = 2000
HEADER_TOKENS = 60
# Sent with every request, so every word is paid for many times.
RECALL_SPEC: Message = {
    "name": RECALL_TOOL,
    "description": "Get text removed from this chat: search by query, or read a ref.",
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


def page(item: Item, offset: int) -> str:
    """One header line, then the exact text."""
    total = len(item.text)
    if offset and offset >= total:
        return f"ref={item.ref} has only {total} characters. Give a smaller offset."
    budget = ANSWER_TOKENS - HEADER_TOKENS - count(item.label)
    text = fitting(item.text[offset : offset + 6 * budget], budget)
    end = offset + len(text)
    more = f"for more, ref={item.ref} offset={end}" if end < total else "the end"
    return f"[{item.label}; characters {offset}-{end} of {total}; {more}]\n{text}"


def excerpt(chunk: Chunk) -> str:
    item, start, end = chunk
    whole = end - start == len(item.text)
    if whole and item.label in ("user", "assistant"):
        return f"{item.label}: {item.text}\n"
    where = f"ref={item.ref}" + ("" if whole else f" offset={start}")
    return f"[{item.label}; {where}]\n{item.text[start:end]}\n"


def matches(chunks: list[Chunk], ranked: list[int], offset: int) -> str:
    """The best hits that fit in one answer, in the chat's order."""
    budget = ANSWER_TOKENS - HEADER_TOKENS
    shown: dict[int, str] = {}
    for position in ranked[offset:]:
        text = excerpt(chunks[position])
        if (cost := count(text)) > budget and shown:
            break
        shown[position] = fitting(text, budget) if cost > budget else text
        budget -= cost
    end = offset + len(shown)
    more = (
        f"for more, repeat the query with offset={end}" if ranked[end:] else "no more"
    )
    header = f"[Matches {offset + 1}-{end}, oldest first; {more}]\n"
    return header + "".join(shown[position] for position in sorted(shown))


class Recall:
    """Holds one reply's messages and nothing else, so it cannot reach another chat."""

    def __init__(self, finished: list[Turn], status: re.Pattern[str]) -> None:
        self.finished, self.status = finished, status
        # The running turn as first and as last seen: a cut in the first request persists.
        self.running: list[Turn] = []
        self.named: dict[str, str] = {}  # what Fit's markers point to
        self.followed: list[Turn] | None = None
        self.archive: Archive | None = None
        self.lock = threading.Lock()

    def follow(self, running: list[Turn]) -> None:
        self.running = self.running[:1] + running

    def offered(self, body: Message, metadata: Message) -> Message | None:
        """The body with the tool, registered for the host to run. None if the name is
        taken, or if the tools are a client's, which would get a call that it cannot run.
        """
        tools, runnable = body.get("tools") or [], metadata.get("tools") or {}
        listed = any((t.get("function") or t).get("name") == RECALL_TOOL for t in tools)
        entry = {"spec": RECALL_SPEC, "callable": self.recall_context}
        if runnable.get(RECALL_TOOL) != entry:
            clients = body.get("tools") is not None and not runnable
            if clients or listed or RECALL_TOOL in runnable:
                return None
            metadata["tools"] = runnable | {RECALL_TOOL: entry}
        spec = {"type": "function", "function": RECALL_SPEC}
        return body if listed else body | {"tools": [*tools, spec]}

    async def recall_context(
        self, query: object = None, ref: object = None, offset: object = None
    ) -> str:
        start = amount(str(offset).removesuffix(".0")) or 0
        words, name = str(query or "").strip()[:1000], str(ref or "").strip()[:100]
        return await asyncio.to_thread(self.answer, words, name, start)

    def answer(self, query: str, ref: str, offset: int) -> str:
        if not query and not ref:
            return RECALL_USAGE
        with self.lock:
            archive = self.opened()
            digits = re.search(r"\d{12}", ref)
            ref = f"r{digits[0]}" if digits else ref.lower().removeprefix("ref=")
            item = archive.text(ref)
            if not item and ref in self.named:
                item = Item("text", self.named[ref], ref)
            if not query:
                unknown = f"This chat has no ref {quoted(ref, 40)}. {RECALL_USAGE}"
                return page(item, offset) if item else unknown
            ranked = archive.search(query)
            if item and (ref in archive.items or ref in archive.turns):
                within = {readable(part).ref for part in archive.turns.get(ref, [item])}
                ranked = [p for p in ranked if archive.chunks[p].item.ref in within]
            if ranked[offset:]:
                return matches(archive.chunks, ranked, offset)
            if item and not ranked:
                return page(item, offset)
            return f"No {'more ' * bool(ranked)}matches. Try other or fewer keywords."

    def opened(self) -> Archive:
        self.archive = self.archive or Archive(self.status)
        running = self.running
        if self.followed is not running:
            for turn in (self.finished if self.followed is None else []) + running:
                self.archive.add(turn)
            self.archive.turns[RUNNING_REF] = self.archive.turns[
                ref_of(running[-1].key)
            ]
            self.followed = running
        return self.archive
