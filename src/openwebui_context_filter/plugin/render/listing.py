"""Removed calls as one line: which tools ran on what, how that went, and what came back."""

from itertools import groupby
from os.path import commonprefix

from ..chat.calls import Call
from ..settings.settings import Settings
from .names import LONGEST_NAME, MOST_TARGETS, NAMED_CALLS, Names
from .text import quoted, record

SUBJECT_CHARACTERS = 60
# The last are always named; an earlier one only if it failed or brings a new name.
LAST_CALLS = 4


def short_subject(call: Call, others: list[Call]) -> str:
    """From where it differs from those that begin alike. A path is known by its end."""
    subject = call.subject
    if subject in call.targets and "/" in subject:
        return quoted("…/" + subject.rstrip("/").rpartition("/")[2], SUBJECT_CHARACTERS)
    alike = (commonprefix([subject, c.subject]) for c in others if c.subject != subject)
    same = max(alike, key=len, default="")
    if len(subject) > SUBJECT_CHARACTERS and len(same) > SUBJECT_CHARACTERS // 2:
        subject = "…" + subject[max(same.rfind("\n") + 1, len(same) - 20) :]
    return quoted(subject, SUBJECT_CHARACTERS) if subject else ""


def entry_of(call: Call, names: Names, last: list[Call]) -> str | None:
    targets = [target for target in call.targets[:MOST_TARGETS] if names.add(target)]
    found = [call.outcome] if call.outcome else list(filter(names.add, call.values))
    if not (targets or found or call in last):
        return None
    words = [quoted(target, LONGEST_NAME) for target in targets]
    if call.subject not in targets and (call in last or call.outcome):
        words.insert(0, short_subject(call, last))
    words += ["->", *(quoted(value, LONGEST_NAME) for value in found)] if found else []
    return " ".join(words).strip()


def call_list(calls: list[Call], names: Names, room: int) -> str:
    """In their order. The newest are named first, until `room` characters are used."""
    entries: list[tuple[str, str]] = []
    unlisted, last = calls[:-NAMED_CALLS], calls[-LAST_CALLS:]
    for call in reversed(calls[-NAMED_CALLS:]):
        entry = entry_of(call, names, last) if room > 0 or not entries else None
        if entry is None:
            unlisted.append(call)
        else:
            entries.append((quoted(call.name, 64), entry))
            room -= len(call.name) + len(entry)
    runs = groupby(reversed(entries), lambda each: each[0])
    listed = [
        f"{name}({', '.join(dict.fromkeys(e for _, e in run))})" for name, run in runs
    ]
    if unlisted:
        failed = sum(bool(call.outcome) for call in unlisted[:1000])
        listed.append(
            f"+{len(unlisted)} more" + (f", {failed} of them failed" if failed else "")
        )
    return " ".join(listed)


def tool_note(calls: list[Call], names: Names, ref: str, settings: Settings) -> str:
    where = f" ref={ref}" if settings.has_recall_tool else ""
    return record("tools_run", call_list(calls, names, settings.note_characters), where)
