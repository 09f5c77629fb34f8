"""Removed calls as one line: which tools ran on what, how that went, and what came back."""

from typing import NamedTuple

from ..chat.calls import Call
from ..settings.settings import Settings
from .names import LONGEST_NAME, MOST_TARGETS, NAMED_CALLS, Names
from .records import quoted, record

MOST_TOOLS = 12
# For names; for ids once those are used up; and for commands and queries.
NAME_CHARACTERS, ID_CHARACTERS, SUBJECT_CHARACTERS = 3000, 300, 40


class Entry(NamedTuple):
    subject: str
    outcome: list[str]
    is_news: bool

    @property
    def text(self) -> str:
        came_back = f"-> {' '.join(self.outcome)}" if self.outcome else ""
        return f"{self.subject} {came_back}".strip()


def short_subject(call: Call) -> str:
    """A path that has been named, or that there is no room for, is known by its end."""
    subject = call.subject
    if subject in call.targets and "/" in subject:
        subject = "…/" + subject.rstrip("/").rpartition("/")[2]
    return quoted(subject, 60) if subject else ""


def entry_of(call: Call, names: Names, room: int) -> Entry:
    """Paths need `room`, in characters. Ids are short, and may overdraw it a little."""
    targets = [t for t in call.targets[:MOST_TARGETS] if room > 0 and names.add(t)]
    found = call.values if room > -ID_CHARACTERS else []
    values = [v for v in found if (room > 0 or "/" not in v) and names.add(v)]
    subject = "" if call.subject in targets else short_subject(call)
    ran_on = " ".join([subject, *(quoted(t, LONGEST_NAME) for t in targets)]).strip()
    outcome = [call.outcome] if call.outcome else values
    return Entry(ran_on, outcome, is_news=bool(targets or outcome))


def rest_of(unlisted: list[Call]) -> str:
    failed = sum(bool(call.outcome) for call in unlisted[:1000])
    more = f" +{len(unlisted)} more" if unlisted else ""
    return f"{more}, {failed} of them failed" if failed else more


def call_list(calls: list[Call], names: Names, room: int) -> str:
    """Each tool's newest call is named, and of the others those that bring news."""
    used = list(dict.fromkeys(call.name for call in calls))[-MOST_TOOLS:]
    tools: dict[str, list[str]] = {name: [] for name in used}
    subject_room, unlisted = SUBJECT_CHARACTERS, []
    for age, call in enumerate(reversed(calls)):
        is_newest = tools.get(call.name) == []
        is_near = call.name in tools and age < NAMED_CALLS and room > -ID_CHARACTERS
        entry = entry_of(call, names, room) if is_newest or is_near else None
        if not entry or not (is_newest or entry.is_news or subject_room > 0):
            unlisted.append(call)
            continue
        if subject_room <= 0 and not (is_newest or call.targets or call.outcome):
            entry = entry._replace(subject="")
        if entry.text not in tools[call.name]:
            tools[call.name].insert(0, entry.text)
            subject_room -= len(entry.subject)
            room -= len(entry.text)
    listed = (
        f"{quoted(n, 64)}({', '.join(filter(None, e))})" for n, e in tools.items()
    )
    return " ".join(listed) + rest_of(unlisted)


def tool_note(
    calls: list[Call],
    names: Names,
    ref: str,
    settings: Settings,
    room: int = NAME_CHARACTERS,
) -> str:
    room = min(room, NAME_CHARACTERS, settings.window.tokens // 16)
    where = f" ref={ref}" if settings.has_recall_tool else ""
    return record("tools_run", call_list(calls, names, room), where)
