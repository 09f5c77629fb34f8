"""Text as an admin types it: amounts, patterns and ids."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

AMOUNT = re.compile(
    r"(?:(?P<whole>\d{1,3}(?:[,._'\s]\d{3}){1,3}|\d{1,10})"
    r"|(?P<number>\d{1,6}(?:[.,]\d{1,2}|\.\d{3})?)\s*(?P<unit>[km]))(?:\s*tokens)?",
    re.IGNORECASE,
)


def amount(text: str) -> int | None:
    """Reads 128000, 128,000, 128k or 1.5M."""
    match = AMOUNT.fullmatch(text.strip())
    if not match:
        return None
    if match["whole"]:
        return int(re.sub(r"\D", "", match["whole"]))
    scale = 1000 if match["unit"] in "kK" else 1_000_000
    return round(float(match["number"].replace(",", ".")) * scale)


def trimmed(text: str) -> str:
    return text.replace("\ufeff", "").strip()


def unquoted(text: str) -> str:
    return text.strip().strip("\"'`").strip()


@lru_cache(maxsize=256)
def globs(text: str, separators: str = "\r\n,") -> re.Pattern[str]:
    """Matches a whole string, in any letter case, against a list of glob patterns."""
    patterns = filter(None, map(trimmed, re.split(f"[{separators}]", text)))
    # Brackets are literal: they are common in status lines and model names.
    either = "|".join(fnmatch.translate(p.replace("[", "[[]")) for p in patterns)
    return re.compile(either or "(?!)", re.IGNORECASE)


def match_ignoring_case(typed: str, ids: Collection[str]) -> str:
    """The id that `typed` differs from in letter case alone, if only one does."""
    alike = [name for name in ids if name.lower() == typed.lower()]
    return alike[0] if len(alike) == 1 else typed


def nearest(typed: str, known: Iterable[str], cutoff: float = 0) -> str:
    """Empty if none is as like it as `cutoff` asks."""
    names = {name.lower(): name for name in known}
    found = difflib.get_close_matches(typed.lower(), names, n=1, cutoff=cutoff)
    return names[found[0]] if found else ""


def nearest_hint(typed: str, known: Iterable[str]) -> str:
    return f"; the nearest is {name!r}" if (name := nearest(typed, known)) else ""
