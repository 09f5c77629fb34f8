"""Whether a provider's error says that a request was too long, and what the limit is."""

import re
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

LEAST_LIMIT = 2047  # smaller numbers are status codes, years and counts of other things
UNICODE_ESCAPE = re.compile(r"\\{1,4}u([0-9a-fA-F]{4})")
# Addresses, error codes, and by how much a limit was passed.
ASIDES = re.compile(r"https?://\S+|(?:\bcode\W+|\bby )\d+")
NUMBER = re.compile(
    r"(?<![\w.-])(\d{1,3}(?:,\d{3}){1,2}|\d{1,8})(k?)(?![\w-]|\.\d)( ?(?:byte|char|pixel))?",
    re.ASCII,
)
NAMES_CONTEXT = re.compile("context|ctx|上下文")
NAMES_INPUT = re.compile(
    rf"{NAMES_CONTEXT.pattern}|input|prompt|message(?: |s\b(?![.\[]\w))|seq|输入"
)
NAMES_OUTPUT = re.compile(r"(?:max(?:imum)?|output|completion|new|budget)[ _]?tokens")
NAMES_LENGTH = re.compile(r"token|length|long|window|context.size|ctx|长|上下文")
NAMES_EXCESS = re.compile("exceed|too l|reduce|maximum|超|过长")
NAMES_RATE = re.compile(r"rate.?limit|per (?:min|hour|day)|quota")


class Excess(NamedTuple):
    """In the provider's own tokens. 0 is for what its error does not say."""

    limit: int = 0
    requested: int = 0


def is_quoted(limit: int, texts: Iterable[str]) -> bool:
    """An error may quote the request, and what someone typed proves no limit."""
    thousands = f"{limit // 1000}k" if limit % 1000 == 0 else str(limit)
    written = re.compile(rf"(?:{limit}|{limit:,}|{thousands})(?!\d)", re.IGNORECASE)
    return any(map(written.search, texts))


def numbers_in(error: str) -> dict[int, re.Match[str]]:
    """Those that may count tokens, each with its first place."""
    found: dict[int, re.Match[str]] = {}
    other_units = set()
    for match in list(NUMBER.finditer(error))[:20]:
        number = int(match[1].replace(",", "")) * (1000 if match[2] else 1)
        found.setdefault(number, match)
        other_units |= {number} if match[3] else set()
    return {number: found[number] for number in found.keys() - other_units - {0}}


def roundness(number: int) -> int:
    """Windows are round, give or take a token, and the sizes of requests are not."""
    steps = [*(2**power for power in range(21)), 1000, 10_000, 100_000]
    return max(step for step in steps if (number + 1) % step <= 2)


def compared(numbers: list[int], cap: int) -> Excess:
    """The limit is the smaller of the two largest numbers, unless a third, such as the
    output cap, lifts that one past the other. A sum stands for its parts."""
    groups = (group for size in (2, 3) for group in combinations(numbers, size))
    parts = next((group for group in groups if sum(group) == max(numbers)), ())
    large = [n for n in numbers if n >= LEAST_LIMIT and n not in parts]
    larger, *rest = sorted([n for n in large if n != cap] or large, reverse=True)
    if not rest:
        return Excess(larger)
    smaller = rest[0]
    total = smaller + max({0, *numbers} - {larger, smaller})
    if total > larger and roundness(larger) > roundness(smaller):
        return Excess(larger, total)
    return Excess(smaller, larger)


def excess_in(error: str, cap: int = 0) -> Excess | None:
    """None for any other error. `cap` is the output that the request asked for."""
    # JSON may spell a sign or a letter as an escape, once more for each gateway on the way.
    error = UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), error[:20_000])
    error = ASIDES.sub("", error.lower())
    if not NAMES_LENGTH.search(error):
        return None
    numbers = numbers_in(error)
    large = sum(number >= LEAST_LIMIT for number in numbers)
    # Waiting helps, unless this request by itself is more than the rate allows.
    if NAMES_RATE.search(error) and large != 2:
        return None
    if not large:
        is_about_input = NAMES_INPUT.search(error) and not NAMES_OUTPUT.search(error)
        return Excess() if is_about_input and NAMES_EXCESS.search(error) else None
    excess = compared(list(numbers), cap)
    start, end = numbers[excess.limit].span()
    near = error[max(0, start - 60) : end + 20]
    if excess.limit < cap:
        return excess if NAMES_CONTEXT.search(near) else None
    if NAMES_OUTPUT.search(error, 0, end + 20):
        return excess if NAMES_INPUT.search(near) else None
    counts_tokens = re.search(r"\btoken(?:s| limit)", error)
    return excess if counts_tokens or NAMES_INPUT.search(error) else None
