"""The notes that stand in for removed calls. A model that sees no trace of its calls
repeats them, and one that sees stubs in its own replies imitates them, so a note goes
on the user's message."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..chat.calls import Call
from ..chat.identity import ref_of
from ..chat.turns import Turn
from ..chat.values import unlabelled
from ..settings.settings import Settings
from .records import OWN_TAG, clipped, escaped, quoted, record
from .view import Exchange, View

NOTE_CALLS, NOTE_TOOLS = 60, 12
SUBJECT_CHARACTERS, VALUE_CHARACTERS = 60, 3000
CARRIED_CHARACTERS, CARRIED_TURNS = 1800, 10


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


def described(call: Call, names: Names) -> tuple[str, list[str]]:
    """What it was run on, and the new values that it returned."""
    subject, new = call.subject, [t for t in call.targets[:8] if names.add(t)]
    shown = [short_subject(call)] * (subject not in [*new, ""])
    shown += [quoted(target, 400) for target in new]
    return " ".join(shown), list(filter(names.add, call.values))


def call_list(calls: list[Call], names: Names, most: int) -> str:
    """Which tools ran on what, how that went, and the paths and ids that came back.
    The newest calls come first for the space, of which `most` characters are for names.
    """
    tools: dict[str, list[str]] = {call.name: [] for call in calls}
    tools = dict(list(tools.items())[-NOTE_TOOLS:])
    wordy, listed = SUBJECT_CHARACTERS, 0
    for age, call in enumerate(reversed(calls)):
        if call.name not in tools or (age >= NOTE_CALLS and tools[call.name]):
            continue
        known = len(names.known)
        subject, values = (
            described(call, names) if most > 0 else (short_subject(call), [])
        )
        is_news = call.outcome or len(names.known) > known or not tools[call.name]
        if not is_news and wordy <= 0:
            continue
        if values and not call.targets and wordy <= 0:
            subject = ""
        outcome = [call.outcome] * bool(call.outcome)
        entry = " ".join(
            [subject, *["->"] * bool(values or outcome), *outcome, *values]
        )
        entry, listed = entry.strip(), listed + 1
        if entry not in tools[call.name]:
            tools[call.name].insert(0, entry)
            wordy -= len(subject)
            most -= len(entry)
    written = [
        f"{quoted(name, 64)}({', '.join(filter(None, on))})"
        for name, on in tools.items()
    ]
    return " ".join(written + [f"+{len(calls) - listed} more"] * (listed < len(calls)))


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
        for turn in reversed(turns[-CARRIED_TURNS:]):
            calls = turn.calls[::-1][:NOTE_CALLS]
            yield from (quoted(t, 400) for call in calls for t in call.targets[:8])
            # Away from its call, a number with no label says nothing.
            yield from (v for call in calls for v in call.values if not v.isdigit())
        yield from reversed(list(earlier))

    names, carried = Names(), []
    for value in filter(names.add, newest_first()):
        if (most := most - len(value) - 2) < 0:
            break
        carried.append(value)
    return tuple(reversed(carried))


def write_notes(view: View, settings: Settings) -> View:
    trimmed = (
        view.finished[view.summary.turns : view.start] * settings.valves.tool_notes
    )
    most = min(CARRIED_CHARACTERS, settings.window.tokens // 16)
    carried = carried_names(view.summary.names, trimmed, most)
    names = Names(carried)
    exchanges = tuple(
        each._replace(note=note_of(number, each, view, names, settings))
        for number, each in enumerate(view.exchanges, view.start)
    )
    return replace(view, exchanges=exchanges, names=carried)
