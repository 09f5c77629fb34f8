"""Reads the chats of an export one at a time, so that memory follows the largest chat."""

import contextlib
import io
import json
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from .common import Problem

READ_CHARACTERS = 1 << 20
MOST_CHAT_CHARACTERS = 1 << 29
SPACE = re.compile(r"\s*")
DECODER = json.JSONDecoder(strict=False)


class Values:
    """The items of JSON arrays, and the values that stand alone or one a line."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.position = file, "", 0

    def read_more(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > MOST_CHAT_CHARACTERS:
            raise Problem("One chat in the file is larger than the limit of 512 MB.")
        more = self.file.read(max(READ_CHARACTERS, len(rest)))
        self.text, self.position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        while True:
            space = SPACE.match(self.text, self.position)
            self.position = space.end() if space else self.position
            if self.position < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, self.position = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                if error.pos < len(self.text) - 12 and "Unterminated" not in error.msg:
                    raise Problem(
                        "The file is not valid JSON, so not a chat export."
                    ) from None
                if not self.read_more():
                    raise Problem(
                        "The file is cut off or ends wrongly; export the chats again."
                    ) from None
            else:
                return value

    def __iter__(self) -> Iterator[Any]:
        in_array = False
        while (mark := self.peek()) or in_array:
            if mark and mark in (",]" if in_array else "["):
                in_array, self.position = mark != "]", self.position + 1
            elif mark in "{":
                yield self.value()
            else:
                found = f"it has {mark!r} where a chat's JSON should begin"
                raise Problem(f"The file is not an Open WebUI chat export: {found}.")


def database_records(path: Path) -> Iterator[Any]:
    address = f"{path.resolve().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as db:
        for title, chat in db.execute("SELECT title, chat FROM chat"):
            yield {"title": title, "chat": json.loads(chat or "null")}


def records(path: Path, file: BinaryIO) -> Iterator[Any]:
    start = file.read(16)
    file.seek(0)
    try:
        if start == b"SQLite format 3\0":
            yield from database_records(path)
        else:
            yield from Values(
                io.TextIOWrapper(file, json.detect_encoding(start), "replace")
            )
    except RecursionError:
        raise Problem("The file is nested too deeply to be a chat export.") from None
    except (sqlite3.Error, ValueError):
        raise Problem("The file is damaged, or is not from Open WebUI.") from None
