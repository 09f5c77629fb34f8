"""Takes tool blocks, reasoning and status lines out of assistant text, in linear time."""

import contextlib
import html
import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from .calls import Call
from .messages import sendable

TAG_REST = r"""(?:\s(?:"[^"]*+"|'[^']*+'|[^<>"']++)*+)?>"""
DETAILS_TAG = re.compile(rf"<(?:details{TAG_REST}|/details\s*+>)", re.IGNORECASE)
ATTRIBUTE = re.compile(r"""\s(\w++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s>]++))""")
SUMMARY_TAG = re.compile(
    r"\s*+<summary>(.{0,300}?)</summary>", re.DOTALL | re.IGNORECASE
)
# What much-used pipes put in the summary of an untyped block.
PIPE_CALL = re.compile(
    r"\W*(?:(?:(?:executing|calling|running|using|used) (?:tool|function)"
    r"|(?:tool|function) (?:call|use|executed|(?P<result>result|output|error|failed)))"
    r"\W{0,3}:\W*(?P<name>[\w./:-]+)(?:\(.*\))?"
    r"|(?P<outcome>(?:(?<=🔧 )|(?=results for \w+_))results? for (?P<tool>[\w./:-]+)"
    r"|(?:\w+ )?code execution (?:result|output|error)s?|tool calls \(\d+ steps?\)))\W*",
    re.IGNORECASE,
)
PIPE_THOUGHT = re.compile(
    r"\W*(?:[🧠💭]\W*(?:thoughts?|thinking|reasoning)(?: process)?|thinking(?:…|\.\.\.)"
    r"|thought (?:\d+|\([\d.]+ ?s\)|for [\w. ]{1,20}(?:second|minute)s?))\W*",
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
FENCE = re.compile(r"^ {0,3}(?:```|~~~)", re.MULTILINE)
FENCED_END = r"(?:```|~~~)\s*+(</details>)"
ESCAPED_RESULT = re.compile(r"\s*+&quot;.*")
NO_LINES = re.compile("(?!)")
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


class Block(NamedTuple):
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

    @property
    def call(self) -> Call:
        return Call(self.name, self.read(self.arguments), self.read(self.result))


class Sample(NamedTuple):
    start: int
    end: int


class Scanner:
    def __init__(self, text: str, status: re.Pattern[str]) -> None:
        self.text, self.status = text, status
        self.found: dict[str, re.Match[str] | None] = {}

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
        """Never searches the same stretch of text twice."""
        found = self.found.get(pattern)
        if pattern not in self.found or (found and found.start() < start):
            found = re.compile(pattern, re.MULTILINE).search(self.text, start)
            self.found[pattern] = found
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

    def ending(self, start: int, body: int, escaped: bool) -> tuple[int, int]:
        """Where a block's body ends, and where the block does."""
        close = self.tags[start][1]
        # Tags inside a fenced result are not the block's own, unless it is escaped.
        first = None if escaped else self.find("</details>", body)
        if first and (fence := FENCE.search(self.text, body, first.start())):
            fenced = self.find(FENCED_END, fence.end())
            nested = self.text.count("<details", body, fence.start())
            if fenced and not nested:
                inside = len(FENCE.findall(self.text, body, first.start())) % 2
                return fenced.span(1) if inside else first.span()
        if close:
            return close.span()
        result = ESCAPED_RESULT.match(self.text, body)
        return (result.end(), result.end()) if result else (body, body)

    def details(self, start: int) -> Block | None:
        text, opened = self.text, self.tags[start][0]
        found = ATTRIBUTE.finditer(text, start, opened)
        spans = {m[1].lower(): slice(*m.span(m.lastindex or 0)) for m in found}
        kind = text[spans["type"]].lower() if "type" in spans else ""
        summary = SUMMARY_TAG.match(text, opened)
        body = summary.end() if summary else opened
        title = re.sub(r"</?\w+>", "", summary[1]).strip() if summary else ""
        pipe = None if kind else PIPE_CALL.fullmatch(title)
        if not kind and PIPE_THOUGHT.fullmatch(title):
            kind = "reasoning"
        if not (kind in BLOCK_TYPES or pipe or not kind and self.status.match(title)):
            return None
        body_end, end = self.ending(start, body, escaped=kind in BLOCK_TYPES[:2])
        inside = slice(body, body_end)
        if kind == "reasoning":
            return Block(text, start, end)
        if pipe:
            is_result = pipe["result"] or pipe["outcome"]
            sides = (None, inside) if is_result else (inside, None)
            return Block(
                text, start, end, pipe["name"] or pipe["tool"] or "tool", *sides
            )
        if kind == "code_interpreter":
            return Block(text, start, end, kind, inside, spans.get("output"), decoded)
        name = text[spans["name"]] if "name" in spans else ""
        arguments, output = spans.get("arguments"), spans.get("result", inside)
        return Block(text, start, end, name or "tool", arguments, output, decoded)


def scrub(text: str, status: re.Pattern[str]) -> tuple[str, list[Block]]:
    """The prose, and the calls that were taken out."""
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
        if isinstance(found, Sample):
            pieces[-1].append(text[found.start : found.end])
            continue
        pieces.append([])
        last = calls[-1] if calls else None
        if last and last.name == found.name and not (last.result or found.arguments):
            # A call and its result stand in two blocks.
            calls[-1] = last._replace(result=found.result)
        elif found.name:
            calls.append(found)
    runs = ["".join(run) for run in pieces]
    if len(runs[0]) == len(text):
        return text, calls
    prose = (run.rstrip().lstrip("\r\n") for run in runs)
    return "\n\n".join(filter(None, prose)), calls


def without_leading_thought(text: str) -> str:
    """Pipes put a model's reasoning in a block before its answer."""
    text = text.lstrip()
    found = next(Scanner(text, NO_LINES).scan(), None)
    is_thought = isinstance(found, Block) and not (found.start or found.name)
    return text[found.end :] if found and is_thought else text
