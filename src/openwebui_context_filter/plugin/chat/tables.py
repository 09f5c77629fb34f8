"""Whether a document is a table, a part of which must not pass for the whole."""

from typing import NamedTuple

from .documents import Source

SAMPLE_LINES = 30


class Rows(NamedTuple):
    header_end: int
    rows: int


def table_of(source: Source) -> Rows | None:
    """Most lines of a table have as many separators as its header, and are no sentences.
    The host writes each field of a CSV file on a line of its own, after its column."""
    body = source.body
    *lines, _ = body[:20_000].split("\n", SAMPLE_LINES)
    if source.name.lower().endswith(".csv") and len(lines) > 1 and ": " in lines[1]:
        if (rows := body.count(f"\n{lines[1].partition(': ')[0]}: ")) > 1:
            return Rows(0, rows)
    for separator in "\t|;,":
        counts = [0 if line.endswith(".") else line.count(separator) for line in lines]
        usual = max(counts, key=counts.count, default=0)
        if usual and counts.count(usual) > max(5, len(lines) * 2 // 3):
            first = counts.index(usual) + 1
            first += not "".join(lines[first : first + 1]).strip("|-: \r")  # Markdown
            end = sum(len(line) + 1 for line in lines[:first])
            return Rows(end, sum(separator in row for row in body[end:].split("\n")))
    return None
