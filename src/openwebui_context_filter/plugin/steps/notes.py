"""The notes that stand in for removed calls. A model that sees no trace of its calls
repeats them, and one that sees stubs in its own replies imitates them, so a note goes
on the user's message."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, filterfalse, islice
from typing import NamedTuple

from ..chat.calls import Call
from ..chat.identity import ref_of
from ..chat.turns import Turn
from ..chat.values import unlabelled
from ..settings.settings import Settings
from .records import OWN_TAG, clipped, escaped, quoted, record
from .view import Exchange, View

NOTE_CALLS, NOTE_TOOLS, MOST_TARGETS = 60, 12, 8
SUBJECT_CHARACTERS, VALUE_CHARACTERS, ID_CHARACTERS = 40, 3000, 300
CARRIED_CHARACTERS, CARRIED_TURNS, SEARCHED_TURNS = 1800, 10, 100


class Names:
    """The paths and ids that a request has named so far."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.known: set[str] = set()
        for value in values:
            self.add(value)

    def add(self, value: str) -> bool:
        """Whether it is new. A path also names its folders, and the ends of itself."""
        steps = unlabelled(value).removeprefix("./").rstrip("/").split("/")
        if "/".join(steps) in self.known:
            return False
        self.known.update("/".join(steps[at:]) for at in range(len(steps)))
        self.known.update("/".join(steps[:at]) for at in range(2, len(steps)))
        return True


def short_subject(call: Call) -> str:
    """A path that has been named, or that there is no room for, is known by its end."""
    subject = call.subject
    if subject in call.targets and "/" in subject:
        subject = "…/" + subject.rstrip("/").rpartition("/")[2]
    return quoted(subject, 60) if subject else ""


class Entry(NamedTuple):
    """One call in a note: what it ran on, and what came of it."""

    subject: str
    outcome: list[str]
    is_news: bool

    def __str__(self) -> str:
        return " ".join(
            [self.subject, *["->"] * bool(self.outcome), *self.outcome]
        ).strip()


def entry_of(call: Call, names: Names, room: int) -> Entry:
    """Paths need `room`, in characters. Ids are short, and may overdraw it a little."""
    targets = [t for t in call.targets[:MOST_TARGETS] if room > 0 and names.add(t)]
    found = call.values if room > -ID_CHARACTERS else []
    values = [v for v in found if (room > 0 or "/" not in v) and names.add(v)]
    subject = [short_subject(call)] * (call.subject not in [*targets, ""])
    subject += [quoted(target, 400) for target in targets]
    outcome = [call.outcome] * bool(call.outcome) + values
    return Entry(" ".join(subject), outcome, bool(targets or outcome))


def call_list(calls: list[Call], names: Names, room: int) -> str:
    """Which tools ran on what, how that went, and the paths and ids that came back. Each
    tool's newest call is named, and of the others those that bring news."""
    tools: dict[str, list[str]] = {call.name: [] for call in calls}
    tools = dict(list(tools.items())[-NOTE_TOOLS:])
    wordy, unlisted = SUBJECT_CHARACTERS, []
    for age, call in enumerate(reversed(calls)):
        entries = tools.get(call.name)
        if entries is None or (entries and age >= NOTE_CALLS):
            unlisted.append(call)
            continue
        entry = entry_of(call, names, room)
        if entries and (room <= -ID_CHARACTERS or not (entry.is_news or wordy > 0)):
            unlisted.append(call)
            continue
        if entries and wordy <= 0 and not (call.targets or call.outcome):
            entry = entry._replace(subject="")
        if str(entry) not in entries:
            entries.insert(0, str(entry))
            wordy, room = wordy - len(entry.subject), room - len(entries[0])
    listed = [
        f"{quoted(name, 64)}({', '.join(filter(None, on))})"
        for name, on in tools.items()
    ]
    failed = sum(bool(call.outcome) for call in unlisted[:1000])
    more = f"+{len(unlisted)} more" + f", {failed} of them failed" * bool(failed)
    return " ".join(listed + [more] * bool(unlisted))


def tool_note(
    calls: list[Call],
    names: Names,
    ref: str,
    settings: Settings,
    most: int = VALUE_CHARACTERS,
) -> str:
    most = min(most, VALUE_CHARACTERS, settings.window.tokens // 16)
    return record(
        "tools_run",
        call_list(calls, names, most),
        f" ref={ref}" * settings.has_recall_tool,
    )


def result_record(call: Call, tokens: int, settings: Settings) -> str:
    """A result that must be shown where its call cannot be."""
    text = clipped(call.result, tokens, settings)
    return record("tool_result", text, f" name={quoted(call.name, 64)}")


def answer_records(calls: Iterable[Call]) -> list[str]:
    """What the user answered when the model asked, with what it asked."""
    records = []
    for call in calls:
        if answer := call.users_answer:
            asked = " ".join(value for key, value in call.inputs if key == "question")
            to = f" to={quoted(asked, 300)}" * bool(asked)
            records.append(f"<user_answer{to}>{escaped(answer, OWN_TAG)}</user_answer>")
    return records


def chosen_blocks(turn: Turn, view: View, settings: Settings) -> list[str]:
    """Blocks are always scrubbed, so the results that valves keep are quoted instead."""
    wanted = [
        not call.sent and (call in view.kept or settings.pins(call.name))
        for call in turn.calls
    ]
    calls = (
        [call for call, want in zip(turn.whole_calls, wanted) if want]
        if any(wanted)
        else []
    )
    share = settings.window.tokens // 6 // max(1, len(calls))
    return [result_record(call, share, settings) for call in calls]


def note_of(
    number: int, each: Exchange, view: View, names: Names, settings: Settings
) -> str:
    calls = each.turn.calls
    gone = [call for call in calls if not (call in view.kept and call.is_replayable)]
    records = answer_records(gone)
    if gone and settings.valves.tool_notes:
        # A lone result has its own ref. A turn's ref lists those of its parts.
        lone = (
            settings.has_recall_tool
            and len(calls) == 1
            and calls[0].answer
            and calls[0].result
        )
        ref = ref_of(lone) if lone else each.turn.ref(number)
        records.append(tool_note(gone, names, ref, settings))
    return "\n".join(records + chosen_blocks(each.turn, view, settings))


def carried_names(
    earlier: Iterable[str], turns: list[Turn], most: int
) -> tuple[str, ...]:
    """The files, addresses and ids that tools touched, the most recent last."""

    def newest_first() -> Iterator[str]:
        for turn in reversed(turns):
            calls = turn.calls[::-1][:NOTE_CALLS]
            targets = (quoted(t, 400) for c in calls for t in c.targets[:MOST_TARGETS])
            values = (value for call in calls for value in call.values)
            # Away from its call, a number with no label says nothing.
            yield from filterfalse(str.isdigit, chain(targets, values))
        yield from reversed(list(earlier))

    names, carried = Names(), []
    for value in filter(names.add, newest_first()):
        if (most := most - len(value) - 2) < 0:
            break
        carried.append(value)
    return tuple(reversed(carried))


def write_notes(view: View, settings: Settings) -> View:
    # This is done for each request, so it looks only at the last turns that used tools.
    left_out = view.finished[
        max(view.summary.turns, view.start - SEARCHED_TURNS) : view.start
    ]
    with_calls = (
        t for t in reversed(left_out) if settings.valves.tool_notes and t.calls
    )
    trimmed = list(islice(with_calls, CARRIED_TURNS))[::-1]
    most = min(CARRIED_CHARACTERS, settings.window.tokens // 16)
    carried = carried_names(view.summary.names, trimmed, most)
    names = Names(carried)
    exchanges = tuple(
        each._replace(note=note_of(number, each, view, names, settings))
        for number, each in enumerate(view.exchanges, view.start)
    )
    return replace(view, exchanges=exchanges, names=carried)
