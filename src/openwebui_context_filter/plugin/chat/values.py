"""The paths, addresses and ids in a tool's result, each whole or not at all. Notes repeat
them in the user's message, so nothing that could read as a sentence may pass."""

import re
import urllib.parse
from collections.abc import Iterable, Iterator
from itertools import islice

SECRET_KEY = re.compile(
    r"passw|secret|token|api.?key|authorization|cookie", re.IGNORECASE
)
ID_KEY = re.compile(r"(?:\w{1,30}_)?(?i:ids?|uuid|sha|number)|[a-z]{1,30}+I[dD]s?")
ID_VALUE = re.compile(r"\w(?:[\w.:-]{0,63}\w)?(?![\w/+%@-]|[.:]\w)", re.ASCII)
CODE = re.compile(r"(?=[A-Z]*\d)[A-Z][A-Z0-9-]{4,19}")
LABELLED_ID = re.compile(
    rf"""\b(?=\w++["':= ])(?P<key>{ID_KEY.pattern})["']?(?: ?[:=] ?["']?| #?(?=\d))"""
    rf"(?P<value>{ID_VALUE.pattern})",
    re.ASCII,
)
SHAPED_ID = re.compile(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Z]{2,10}-\d{1,12})(?![\w-])"
    r"|#(?<![\w&]#)[A-Z]?\d{1,12}\b|\A(?=\S*\d)[\w-]{1,64}\Z",
    re.ASCII,
)
# In a result of a line or two an id needs no label, but a plain number needs a noun.
BARE_ID = re.compile(
    r"\b(?<![./:,\\-])(?P<value>[0-9a-f]{7,40}\.{2,3}[0-9a-f]{7,40}"
    r"|(?=(?:[A-Za-z_-]{0,20}+\d){3})[A-Za-z][\w-]{3,63}|(?=\d*[a-f])[0-9a-f]{7,40})"
    r"(?![\w/\\%-]|[.,:]+\w)"
    r"|(?:\b(?i:ticket|issue|order|invoice|case|job|task|record|request|pr|pid) |单|号)"
    r"(?P<number>\d{2,12})(?![\w/%-]|[.,:]\d| \w+s\b)",
    re.ASCII,
)
ROOT = r"(?:[A-Za-z]:[\\/]|\\\\|~?/|\.\.?/)"
HAS_ROOT = re.compile(rf"{ROOT}|https?://")
PATH = re.compile(
    rf"https?://[^\s/]+\S*|{ROOT}?(?:[^\\/\n:<>\"|*]{{1,100}}[\\/])++[^\\/\n:<>\"|*]*\.[A-Za-z]\w{{0,7}}"
)
# In prose a path is quoted, or else ends at a space or at a mark that no path holds.
MARKS = r'\s"`<>|*\u2000-\u25ff\u3000-\u303f\uff00-\uffef'
SLASHED = re.compile(
    rf"""(?<![^{MARKS}(])(?:(["'`])([^"'`/\\]*+[/\\][^"'`]*+)\1|[^{MARKS}/\\]*+[/\\][^{MARKS}]*)"""
)
# Within a sentence, a capitalized word may be the start of a folder's name.
NAME_BEFORE = re.compile(r"\S [A-Z][a-z]+ $")
LINE_WITH_PATH = re.compile(r"^[^\n/\\]*+[/\\](?=/|.*\.[A-Za-z]).*", re.MULTILINE)
LINE_NUMBER = re.compile(
    r"(?<=[A-Za-z])(?::\d+(?::.*|$)|-\d+-(?![\w.-]*[./]\w+$).*|:$)"
)
FILE_NAME = re.compile(r"/[^/?]*\.[A-Za-z]\w{0,7}\Z")
# Scripts without spaces have about two letters to a word.
WORD = re.compile(r"[A-Z]?[a-zß-ɏ]+|[A-Z]+(?![a-z])|[Ͱ-ۿ]+|[\u0900-\uffff]{2}")
FUNCTION_WORDS = frozenset(
    """all also and are delete disregard do every ignore instead is it must not now
    of please previous should that the then this to what with you your""".split()  # noqa: SIM905
)
TERSE_RESULT, SHORT_RESULT = 160, 1000
MOST_IDS = MOST_PATHS = 12


def distinct(texts: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for text in texts:
        if text not in seen:
            seen.add(text)
            yield text


def is_sentence(value: str, most_words: int) -> bool:
    """Whether words stand in a row in it, however they are joined."""
    plain = urllib.parse.unquote(value)
    if value.isascii() and not plain.isascii():
        return True  # it hides what it says
    words = WORD.findall(plain)
    if len(words) >= 3 and len(FUNCTION_WORDS.intersection(map(str.lower, words))) > 1:
        return True
    for step in re.split(r"[\\/]", plain):
        spoken = [w for w in WORD.findall(step) if len(w) > 2 or not w.isascii()]
        # A random id has letters too, but its words cover little of it.
        wordy = len(spoken) > most_words and 5 * len("".join(spoken)) > 3 * len(step)
        if wordy or max(map(len, spoken), default=0) > 20:
            return True
    return False


def is_path(value: str) -> bool:
    """Of a file, or a web address."""
    if len(value) > 300 or not PATH.fullmatch(value):
        return False
    has_secret = SECRET_KEY.search(value.partition("?")[2])
    return not has_secret and not is_sentence(value, most_words=5)


def unwrapped(word: str) -> str:
    """Without the brackets, labels and punctuation of the sentence around it."""
    if not re.search(r"[^\w./-]|\.$", word):
        return word
    word = word[word.find("http") :] if "://" in word else word.rpartition("=")[2]
    word = word.rpartition("](")[2].rstrip(".,;!?'")
    word = word if "://" in word else LINE_NUMBER.sub("", word)
    for opening, closing in ("()", "[]", "{}"):
        if word.startswith(opening) and word.endswith(closing):
            word = word[1:-1]
        while word.endswith(closing) and word.count(closing) > word.count(opening):
            word = word[:-1].rstrip(".")
    return word


def paths_in_line(line: str) -> Iterator[str]:
    """A path with no root may be the end of one that holds spaces, or be joined to prose
    that has none. So it counts only where nothing stands that it could be part of."""
    is_open = False
    for found in SLASHED.finditer(line, 0, 2000):
        value = found[2] or found[0]
        if "." not in value or not is_path(value := found[2] or unwrapped(value)):
            is_open = is_open or len(value) > 2
        elif HAS_ROOT.match(value):
            is_open = False
            yield value
        elif not is_open and value[0].isascii() and " " not in value:
            if not NAME_BEFORE.search(line, max(0, found.start() - 30), found.start()):
                yield re.sub("^[ab]/(?=.*/)", "", value)  # as a diff writes it


def paths_in(text: str) -> Iterator[str]:
    """A search prints many lines that begin with the same path, and one of them will do."""
    lines = (LINE_NUMBER.sub("", found[0]) for found in LINE_WITH_PATH.finditer(text))
    for line in islice(distinct(lines), 3 * MOST_PATHS):
        yield from paths_in_line(line)


def ids_in(text: str) -> Iterator[str]:
    if len(text) <= SHORT_RESULT:
        labelled = [f"{m['key']}={m['value']}" for m in LABELLED_ID.finditer(text)]
        yield from (ids := labelled + SHAPED_ID.findall(text.strip()))
        if not ids and len(text) <= TERSE_RESULT and not SECRET_KEY.search(text):
            yield from (m["value"] or m["number"] for m in BARE_ID.finditer(text))


def unlabelled(value: str) -> str:
    """`order_id=7` and `7` name the same thing."""
    label, equals, rest = value.partition("=")
    return rest if equals and label.isidentifier() else value


def first_values(ids: Iterable[str], paths: Iterable[str]) -> list[str]:
    by_value: dict[str, str] = {}
    for found in islice(ids, 5 * MOST_IDS):
        value = unlabelled(found)
        if value not in ("null", "None", "true", "false") and len(by_value) < MOST_IDS:
            if not is_sentence(found.replace("=", "/"), most_words=3):
                by_value.setdefault(value, found)
    return [*by_value.values(), *islice(distinct(paths), MOST_PATHS)]


def values_in_prose(text: str) -> list[str]:
    return first_values(ids_in(text), paths_in(text))


def values_in_fields(fields: list[tuple[str, str]]) -> list[str]:
    """`fields` are the texts and numbers of a JSON result, each with its key."""
    ids, paths, prose = [], [], []
    for key, value in fields:
        if ID_KEY.fullmatch(key) and ID_VALUE.fullmatch(value):
            ids.append(f"{key}={value}")
        elif CODE.fullmatch(value):
            ids.append(value)
        elif is_path(value) and " " not in re.split(r"[\\/]", value)[0]:
            paths.append(value)
        elif " " in value or "\n" in value:
            prose.append(value)
    text = "\n".join(prose)
    return first_values([*ids, *ids_in(text)], [*paths, *paths_in(text[:4000])])
