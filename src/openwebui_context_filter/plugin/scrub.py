"""Takes tool blocks, reasoning and status lines out of assistant text, in linear time."""

import contextlib
import html
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .messages import sendable
from .turns import Call

TAG_REST = r"""(?:\s(?:"[^"]*+"|'[^']*+'|[^<>"']++)*+)?>"""
DETAILS_TAG = re.compile(rf"<(?:details{TAG_REST}|/details\s*+>)", re.IGNORECASE)
ATTRIBUTE = re.compile(r"""\s(\w++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s>]++))""")
SUMMARY_TAG = re.compile(
    r"\s*+<summary>(.{0,300}?)</summary>", re.DOTALL | re.IGNORECASE
)
# What a pipe puts in the summary of an untyped block: "🔧 Executing Tool: bash".
PIPE_TITLE = re.compile(
    r"\W*(?:(?:executing|calling|running|using|used) (?:tool|function)"
    r"|(?:tool|function) (?:call|use|executed|(?P<result>result|output|error|failed)))"
    r"\W{0,3}:\W*(?P<name>[\w./:-]+)(?:\(.*\))?\W*",
    re.IGNORECASE,
)
BLOCK_OPENING = re.compile(
    r"<(?:(?P<details>(?i:details)\b)"
    rf"|(?P<tag>think|thinking|code_interpreter|code_interpreter_output){TAG_REST})"
)
# Each branch starts with a literal, which lets the search skip ahead quickly.
OPENING = re.compile(rf"``*+|~~~~*+|{BLOCK_OPENING.pattern}")
FENCE_LEAD = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d+[.)])[ \t]++)*+")  # quotes, list items
INDENT = re.compile(r"(?: {4}|\t)[ \t]*")
UNINDENTED_LINE = re.compile(r"\n {0,3}\S")
FENCED_END = re.compile(r"```\s*+(</details>)")
ESCAPED_RESULT = re.compile(r"\s*+&quot;.*")
BLOCK_TYPES = ("tool_calls", "reasoning", "code_interpreter")


def decoded(text: str) -> str:
    """Undoes the host's JSON inside HTML."""
    # The quotes first: unescape makes a Python call for each, and JSON is full of them.
    text = html.unescape(text.strip().replace("&quot;", '"').replace("&#x27;", "'"))
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            return sendable(str(json.loads(text)))
    return text


def unfenced(text: str) -> str:
    start, end = text.find("\n", text.find("```")) + 1, text.rfind("\n```")
    return text[start:end] if 0 < start <= end else text.strip()


@dataclass
class Block:
    """Reasoning (no name) or a call, as places in its text: bodies are large."""

    text: str
    start: int
    end: int
    name: str = ""
    arguments: slice | None = None
    result: slice | None = None
    decode: Callable[[str], str] = unfenced

    def read(self, span: slice | None) -> str:
        return self.decode(self.text[span]) if span else ""

    @cached_property
    def call(self) -> Call:
        return Call(self.name, self.read(self.arguments), self.read(self.result))

    @property
    def glance(self) -> Call:
        """The call with a long result cut and only its start decoded: enough for a note."""
        span = self.result
        if not span or span.stop - span.start <= 4000:
            return self.call
        raw = self.text[span.start : span.start + 4000]
        start = self.decode(raw[:500])
        return Call(self.name, self.read(self.arguments), start + raw[500:])


class Sample(NamedTuple):
    start: int
    end: int


class Scanner:
    def __init__(self, text: str, status: re.Pattern[str]) -> None:
        self.text, self.status = text, status
        self.missing: set[str] = set()

    @cached_property
    def tags(self) -> dict[int, tuple[int, re.Match[str] | None]]:
        """For each opening details tag, where it ends and the tag that closes it."""
        tags: dict[int, tuple[int, re.Match[str] | None]] = {}
        opened = []
        for tag in DETAILS_TAG.finditer(self.text):
            if self.text[tag.start() + 1] != "/":
                opened.append(tag.start())
                tags[tag.start()] = tag.end(), None
            elif opened:
                start = opened.pop()
                tags[start] = tags[start][0], tag
        return tags

    def find(self, pattern: str, start: int) -> re.Match[str] | None:
        """Never looks twice for what is not there."""
        if pattern in self.missing:
            return None
        found = re.compile(pattern, re.MULTILINE).search(self.text, start)
        if not found:
            self.missing.add(pattern)
        return found

    def scan(self) -> Iterator[Block | Sample]:
        position = 0
        while opening := OPENING.search(self.text, position):
            found = self.read(opening)
            position = found.end if found else opening.end()
            if found:
                yield found

    def read(self, opening: re.Match[str]) -> Block | Sample | None:
        start, end = opening.span()
        before = self.text[max(0, start - 13) : start].rpartition("\n")[2]
        if opening["details"]:
            block = self.details(start) if start in self.tags else None
            if block and INDENT.fullmatch(before):
                if not UNINDENTED_LINE.search(self.text, start, block.end):
                    return Sample(start, block.end)
            return block
        if tag := opening["tag"]:
            if before or not (close := self.find(f"</{tag}>", end)):
                return None
            name = "code_interpreter" if tag.startswith("code") else ""
            body = slice(end, close.start())
            code, output = (None, body) if tag.endswith("output") else (body, None)
            return Block(self.text, start, close.end(), name, code, output, str.strip)
        bar, line = opening[0], self.text[end : end + 1000].partition("\n")[0]
        if len(bar) >= 3 and FENCE_LEAD.fullmatch(before) and "`" not in line:
            closing = rf"\n[ \t>]*+{bar[0]}{{{min(len(bar), 12)},}}+[ \t\r]*+$"
            close = self.find(closing, end)
            return Sample(start, close.end()) if close else None
        # Inline code is short and on one line; a stray backtick must not hide a block.
        length = line.find(bar)
        return Sample(start, end + length + len(bar)) if length >= 0 else None

    def details(self, start: int) -> Block | None:
        text = self.text
        opened, close = self.tags[start]
        found = ATTRIBUTE.finditer(text, start, opened)
        spans = {m[1].lower(): slice(*m.span(m.lastindex or 0)) for m in found}
        kind = text[spans["type"]].lower() if "type" in spans else ""
        summary = SUMMARY_TAG.match(text, opened)
        body = summary.end() if summary else opened
        title = re.sub(r"</?\w+>", "", summary[1]).strip() if summary else ""
        pipe = None if kind else PIPE_TITLE.fullmatch(title)
        if not (kind in BLOCK_TYPES or pipe or not kind and self.status.match(title)):
            return None
        if close:
            body_end, end = close.span()
            if kind not in BLOCK_TYPES[:2] and text.count("```", body, body_end) == 1:
                # That closing tag is part of a fenced result.
                later = self.find(FENCED_END.pattern, body_end)
                body_end, end = later.span(1) if later else (body_end, end)
        else:
            result = ESCAPED_RESULT.match(text, body)
            body_end = end = result.end() if result else body
        inside = slice(body, body_end)
        if kind == "reasoning":
            return Block(text, start, end)
        if pipe:
            sides = (None, inside) if pipe["result"] else (inside, None)
            return Block(text, start, end, pipe["name"], *sides)
        if kind == "code_interpreter":
            return Block(text, start, end, kind, inside, spans.get("output"), decoded)
        name = text[spans["name"]] if "name" in spans else ""
        arguments, output = spans.get("arguments"), spans.get("result", inside)
        return Block(text, start, end, name or "tool", arguments, output, decoded)


def scrub(
    text: str, status: re.Pattern[str], keep: Callable[[str], bool] = lambda name: False
) -> tuple[str, list[Block]]:
    """The prose, and the calls that were taken out. Calls that `keep` names stay."""
    if not BLOCK_OPENING.search(text):
        if not any(map(status.match, map(str.strip, text.splitlines()))):
            return text, []
    pieces: list[list[str]] = [[]]  # runs of kept text; a block stood between two runs
    calls: list[Block] = []
    position = 0
    for found in [*Scanner(text, status).scan(), Sample(len(text), len(text))]:
        if isinstance(found, Sample) and "\n" not in text[found.start : found.end]:
            if found.start < len(text):
                continue  # inline code is part of its line
        lines = text[position : found.start].splitlines(keepends=True)
        pieces[-1] += [line for line in lines if not status.match(line.strip())]
        position = found.end
        if isinstance(found, Sample) or (found.name and keep(found.name)):
            pieces[-1].append(text[found.start : found.end])
            continue
        pieces.append([])
        last = calls[-1] if calls else None
        if last and last.name == found.name and not (last.result or found.arguments):
            last.result = found.result  # a call and its result in two blocks
        elif found.name:
            calls.append(found)
    runs = ["".join(run) for run in pieces]
    if len(runs[0]) == len(text):
        return text, calls
    prose = (run.rstrip().lstrip("\r\n") for run in runs)
    return "\n\n".join(filter(None, prose)), calls
