"""Reads the records of an export one at a time, so that memory follows the largest chat."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

READ_CHARACTERS = 1 << 20
MOST_CHAT_CHARACTERS = 1 << 29
HALF_TOKEN = re.compile(r"[\w\\.+-]{0,12}")  # such as `tru` or `\ud83d\ude0`
SPACE = re.compile(r"\s*")
DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a record. `reason` completes "Record 3 ..."."""

    reason: str


INVALID = Unreadable("is not valid JSON")
CUT_OFF = Unreadable("is cut off")
TOO_DEEP = Unreadable("is nested too deeply")
TOO_LARGE = Unreadable("is larger than the limit of 512 MB")


def may_go_on(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend the error."""
    half_token = HALF_TOKEN.fullmatch(error.doc, error.pos)
    return bool(half_token) or "Unterminated" in error.msg


class JsonRecords:
    """The items of JSON arrays, and the values that stand alone or one a line."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.position = file, "", 0

    def __iter__(self) -> Iterator[Any]:
        in_array = False
        while True:
            indent = self.skip_space().rpartition("\n")[2]
            mark = self.text[self.position : self.position + 1]
            if not mark:
                break
            if mark in (",]" if in_array else "["):
                in_array, self.position = mark != "]", self.position + 1
                continue
            record = self.decode()
            if isinstance(record, Unreadable) and not self.skip_record(len(indent)):
                hides_others = in_array and record != CUT_OFF
                rest = ", and nothing after it can be read" if hides_others else ""
                yield Unreadable(record.reason + rest)
                return
            yield record
        if in_array:
            yield CUT_OFF

    def read_more(self) -> bool:
        rest = self.text[self.position :]
        more = self.file.read(max(READ_CHARACTERS, len(rest)))
        self.text, self.position = rest + more, 0
        return bool(more)

    def skip_space(self) -> str:
        skipped = ""
        while space := SPACE.match(self.text, self.position):
            skipped, self.position = skipped + space[0], space.end()
            if self.position < len(self.text) or not self.read_more():
                break
        return skipped

    def decode(self) -> Any:
        while len(self.text) - self.position <= MOST_CHAT_CHARACTERS:
            try:
                value, self.position = DECODER.raw_decode(self.text, self.position)
                return value
            except json.JSONDecodeError as error:
                if not may_go_on(error):
                    return INVALID
                if not self.read_more():
                    return CUT_OFF if self.text[:1] == "{" else INVALID
            except ValueError:  # a number of thousands of digits
                return INVALID
            except RecursionError:
                return TOO_DEEP
        return TOO_LARGE

    def skip_record(self, indent: int) -> bool:
        """Moves to the next line that opens a value no deeper than `indent`, if any."""
        opening = re.compile(rf"\n[ \t]{{0,{indent}}}[\[{{]")
        while not (found := opening.search(self.text, self.position)):
            self.position = max(self.position, len(self.text) - indent - 1)
            if not self.read_more():
                return False
        self.position = found.start()
        return True


def export_records(file: BinaryIO) -> Iterator[Any]:
    """Each is decoded JSON of any shape, or `Unreadable`."""
    start = file.read(4)
    file.seek(0)
    text = io.TextIOWrapper(file, json.detect_encoding(start), "replace")
    return iter(JsonRecords(text))
