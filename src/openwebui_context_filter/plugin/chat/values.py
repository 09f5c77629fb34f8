"""The paths, addresses and ids in a tool's result. Notes repeat them in the user's
message, so nothing that could read as a sentence may pass."""

import re
import urllib.parse
from collections.abc import Iterator
from itertools import islice

SECRET_KEY = re.compile(
    r"passw|secret|token|api.?key|authorization|cookie", re.IGNORECASE
)
ID_KEY = r"(?:\w{1,30}_)?(?i:ids?|uuid|sha|number)|[a-z]{1,30}+I[dD]s?"
ID_VALUE = r"\w(?:[\w.:-]{0,63}\w)?(?![\w/+%@-]|[.:]\w)"
LABELLED_ID = re.compile(
    rf"""\b(?=\w++["':= ])(?P<key>{ID_KEY})["']?(?: ?[:=] ?["']?| #?(?=\d))"""
    rf"(?P<value>{ID_VALUE})",
    re.ASCII,
)
JSON_ID = re.compile(
    rf'"(?:(?P<key>{ID_KEY})": ?"?(?P<value>{ID_VALUE})(?=["\s,}}])(?! \w)'
    r'|(?=[A-Z]*\d)(?P<code>[A-Z][A-Z0-9-]{4,19})"(?!:))',
    re.ASCII,
)
SHAPED_ID = re.compile(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Z]{2,10}-\d{1,12})(?![\w-])"
    r"|#(?<![\w&]#)[A-Z]?\d{1,12}\b|\A(?=\S*\d)[\w-]{1,64}\Z",
    re.ASCII,
)
# In a result of a line or two an id needs no label, but a plain number needs a noun.
BARE_ID = re.compile(
    r"\b(?<![./:,-])(?P<value>[0-9a-f]{7,40}\.{2,3}[0-9a-f]{7,40}"
    r"|(?=(?:[A-Za-z_-]{0,20}+\d){3})[A-Za-z][\w-]{3,63}|(?=\d*[a-f])[0-9a-f]{7,40})"
    r"(?![\w/%-]|[.,:]+\w)"
    r"|(?:\b(?i:ticket|issue|order|invoice|case|job|task|record|request|pr|pid) |单|号)"
    r"(?P<number>\d{2,12})(?![\w/%-]|[.,:]\d| \w+s\b)",
    re.ASCII,
)
# Starts with a literal, which lets the search skip ahead quickly.
FROM_A_SLASH = re.compile(r"/(?:/[\w.-]{1,99}+:\d{2,5})?[\w./@~+%#?=&-]*+", re.ASCII)
BEFORE_A_SLASH = re.compile(r":s?ptth|[\w.@~-]{0,60}", re.ASCII)  # read backwards
FILE_NAME = re.compile(r"/[^/?]*\.[A-Za-z]\w{0,7}\Z")
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
FUNCTION_WORDS = frozenset(
    """all also and are delete disregard do every ignore instead is it me must my not now
    of please previous should that the then this to what with you your""".split()  # noqa: SIM905
)
TERSE_RESULT, SHORT_RESULT = 160, 1000
MOST_IDS = MOST_PATHS = 12


def is_sentence(value: str, most_words: int) -> bool:
    """Whether words stand in a row in it, however they are joined."""
    value = urllib.parse.unquote(value)
    words = WORD.findall(value)
    if len(words) >= 3 and len(FUNCTION_WORDS.intersection(map(str.lower, words))) > 1:
        return True
    if not value.isascii():
        return True  # some scripts need no spaces for a sentence
    for step in value.split("/"):
        if len(step) > 3 * most_words:
            spoken = [w for w in WORD.findall(step) if len(w) > 2]
            # A random id has letters too, but its words cover little of it.
            wordy = len(spoken) > most_words and 5 * len("".join(spoken)) > 3 * len(
                step
            )
            if wordy or max(map(len, spoken), default=0) > 20:
                return True
    return False


def paths_in(text: str) -> Iterator[str]:
    """Paths of files, and web addresses."""
    seen = set()
    for found in FROM_A_SLASH.finditer(text):
        if not 3 < len(rest := found[0].rstrip(".")) <= 300 or rest in seen:
            continue
        seen.add(rest)
        if rest.startswith("//") or FILE_NAME.search(rest):
            before = text[max(0, found.start() - 60) : found.start()].rpartition("\\n")[
                2
            ]
            lead = BEFORE_A_SLASH.match(before[::-1])
            path = (lead[0][::-1] if lead else "") + rest
            path = (
                path[2:] if path.startswith(("a/", "b/")) and "/" in path[2:] else path
            )  # a diff's
            is_whole = (
                path.startswith("http") if rest.startswith("//") else "/" in path[1:]
            )
            has_secret = "?" in path and SECRET_KEY.search(path.partition("?")[2])
            if is_whole and not has_secret and not is_sentence(path, most_words=5):
                yield path


def ids_in(result: str) -> Iterator[str]:
    if result.startswith(("{", "[")):
        for found in JSON_ID.finditer(result):
            yield found["code"] or f"{found['key']}={found['value']}"
    if len(result) <= SHORT_RESULT:
        labelled = [f"{m['key']}={m['value']}" for m in LABELLED_ID.finditer(result)]
        yield from (ids := labelled + SHAPED_ID.findall(result.strip()))
        if not ids and len(result) <= TERSE_RESULT and not SECRET_KEY.search(result):
            yield from (m["value"] or m["number"] for m in BARE_ID.finditer(result))


def unlabelled(value: str) -> str:
    """`order_id=7` and `7` name the same thing."""
    label, equals, rest = value.partition("=")
    return rest if equals and label.isidentifier() else value


def values_in(result: str) -> list[str]:
    ids: dict[str, str] = {}
    for found in ids_in(result):
        value = unlabelled(found)
        if value not in ids and value not in ("null", "None", "true", "false"):
            if not is_sentence(found.replace("=", "/"), most_words=3):
                ids[value] = found
            if len(ids) == MOST_IDS:
                break
    return [*ids.values(), *islice(paths_in(result), MOST_PATHS)]
