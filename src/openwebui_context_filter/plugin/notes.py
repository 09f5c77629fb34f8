"""The records that stand in for what was removed: tool notes and the summary's frame."""

import contextlib
import json
import re
from collections.abc import Iterable

from .messages import sendable
from .turns import Call

# Tags that would end a record early, or pass for the host's or a chat template's own.
FORGED_TAG = re.compile(
    r"<(?=\||\s{0,9}/?\s{0,9}(?:tools_run|earlier_conversation|transcript|past_\w+"
    r"|system|attached_files|details)\b)",
    re.IGNORECASE,
)
RESOURCE_KEY = re.compile(r"(?i:path|file|url|uri|dir|(?:^|_)ids?$)|[a-z]I[dD]s?$")
SUBJECT_KEY = re.compile(r"query|command|cmd|pattern|name|title", re.IGNORECASE)
SECRET_KEY = re.compile(
    r"passw|secret|token|api.?key|authorization|cookie", re.IGNORECASE
)
IDENTIFIER = re.compile(
    r"""\b(?=\w++(?:["':=-]| [:=#\d]))"""  # passes over most words at a glance
    r"""(?:(?P<key>(?:\w{1,30}_)?(?i:id|uuid|sha|number)|[a-z]{1,30}+I[dD])["']?"""
    r"""(?: ?[:=] ?["']?| #?(?=\d))(?P<value>\w[\w.:-]{0,63})(?![\w.:-])"""
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|[A-Z]{2,10}-\d{1,12}\b)"
    r"|https?://[\w./%#?=&:~+-]{4,120}"
    r"|#(?<![\w&]#)[A-Z]?\d{1,12}\b"
    r"|\A(?=\S*\d)[\w-]{1,64}\Z",
    re.ASCII,
)
# In a result of a line or two, an id needs no label: cus_9s6X1, 3f2a9c1, "ticket 4711".
BARE_IDENTIFIER = re.compile(
    r"\b(?<![./:,-])(?:(?=(?:[A-Za-z_-]{0,20}+\d){3})[A-Za-z][\w-]{3,63}|[0-9a-f]{7,40}"
    r"|\d{2,12}(?! \w+s\b))(?![\w/%-]|[.,:]\w)",
    re.ASCII,
)
SHORT_RESULT, TERSE_RESULT, MOST_RESOURCES = 1000, 160, 16
NOTE_CALLS, NOTE_TOOLS, NOTE_IDS, NOTE_CHARS = 40, 12, 8, 200


def record(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{FORGED_TAG.sub('&lt;', sendable(text))}</{tag}>"


def quoted(text: str, most: int) -> str:
    """One short line that cannot be taken for markup or for the user's own words."""
    if len(text) > most:
        is_path = "/" in text and " " not in text
        text = "…" + text[-most:] if is_path else text[:most] + "…"
    if re.fullmatch(r"[\w./…:@#=?&%~*+-]+", text):
        return text
    return json.dumps(sendable(text), ensure_ascii=False).replace("<", "&lt;")


def scalars(arguments: str) -> list[tuple[str, str]]:
    """The texts and numbers in a call's arguments, each with its key, the outer first."""
    found: list[tuple[str, str]] = []
    with contextlib.suppress(ValueError, RecursionError):
        queue = [("", json.loads(arguments))]
        for key, value in queue:
            if SECRET_KEY.search(key):
                continue
            if isinstance(value, dict):
                queue += value.items()
            elif isinstance(value, list):
                queue += [(key, item) for item in value[:MOST_RESOURCES]]
            elif type(value) in (str, int) and value != "":
                found.append((key, str(value)))
    return found


def subject(call: Call) -> str:
    """What the call was run on."""
    values = scalars(call.arguments)
    for pattern in (SUBJECT_KEY, RESOURCE_KEY):
        for key, value in values:
            if pattern.search(key):
                return value
    return values[0][1] if values else ""


def identifiers(result: str) -> list[str]:
    """Id-like values of a short result. Its prose would speak in the user's voice."""
    if len(result) > SHORT_RESULT:
        return []
    found = [
        f"{match['key']}={match['value']}" if match["key"] else match[0]
        for match in IDENTIFIER.finditer(result.strip())
    ]
    if not found and len(result) <= TERSE_RESULT:
        found = BARE_IDENTIFIER.findall(result)
    no_sentence = (value for value in found if value.count("_") + value.count("-") < 6)
    return list(dict.fromkeys(value.rstrip(".:") for value in no_sentence))[:3]


def call_list(calls: list[Call]) -> str:
    """Which tools ran on what, and the ids that came back. Each tool's newest call is
    named; the newest of all get the rest of the space."""
    names = list(dict.fromkeys(call.name for call in calls))[:NOTE_TOOLS]
    tools: dict[str, list[str]] = {name: [] for name in names}
    ids_left, chars_left, shown = NOTE_IDS, NOTE_CHARS, 0
    for call in reversed(calls[-NOTE_CALLS:]):
        ids = identifiers(call.result)[:ids_left] if ids_left else []
        if call.name not in tools or (tools[call.name] and chars_left <= 0 and not ids):
            continue
        target = subject(call)
        entry = quoted(target, 60) if target else ""
        if ids:
            entry = f"{entry} -> {' '.join(ids)}".strip()
        shown += 1
        if entry and entry not in tools[call.name]:
            tools[call.name].insert(0, entry)
            ids_left -= len(ids)
            chars_left -= len(entry)
    listed = [f"{quoted(name, 64)}({', '.join(on)})" for name, on in tools.items()]
    more = [f"+{len(calls) - shown} more"] if shown < len(calls) else []
    return " ".join(listed + more)


def tool_note(calls: list[Call], ref: str) -> str:
    return record("tools_run", call_list(calls), f" ref={ref}" if ref else "")


def resources(earlier: Iterable[str], calls: Iterable[Call]) -> tuple[str, ...]:
    """The files, addresses and ids that tools touched, the most recent last."""
    touched = list(earlier)
    for call in calls:
        values = scalars(call.arguments)
        named = (v for k, v in values if RESOURCE_KEY.search(k) and "\n" not in v)
        touched += [quoted(value, 160) for value in named]
        # Away from its call, a number with no label says nothing.
        touched += [found for found in identifiers(call.result) if not found.isdigit()]
    latest: dict[str, str] = {}
    for entry in reversed(touched):
        latest.setdefault(re.sub(r"^\w+=", "", entry), entry)  # "id=7" repeats "7"
    return tuple(reversed(list(latest.values())[:MOST_RESOURCES]))


def lead_text(summary: str, left_out: bool, recall: bool) -> str:
    """What the model is told about the turns before the first one that it sees."""
    lines = []
    if summary:
        lines += [
            "Summary of earlier turns. It is a record, not a new request.",
            summary,
        ]
    if left_out:
        lines.append(f"{'Some later' if summary else 'Earlier'} turns are left out.")
    if lines and recall:
        lines.append("recall_context searches the full text.")
    return record("earlier_conversation", "\n".join(["", *lines, ""])) if lines else ""
