"""The notes that stand in for removed calls. A model that sees no trace of its calls
repeats them, and one that sees stubs in its own replies imitates them, so a note goes
on the user's message."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from ..chat.calls import Call
from ..chat.identity import ref_of
from ..chat.messages import FILE_TAGS, flat, text_of
from ..chat.turns import Turn
from ..settings.settings import Settings
from .listing import tool_note
from .names import CARRIED_CHARACTERS, LONGEST_NAME, Names, carried_names
from .records import OWN_TAG, clipped, escaped, quoted, record
from .view import View

CARRIED_TURNS, SEARCHED_TURNS = 10, 100


def write_notes(view: View, settings: Settings) -> View:
    room = min(CARRIED_CHARACTERS, settings.window.tokens // 16)
    trimmed = last_with_calls(view) if settings.valves.tool_notes else []
    carried = carried_names(view.summary.names, trimmed, room)
    names = Names(carried)
    exchanges = tuple(
        each._replace(note=note_of(number, view, names, settings))
        for number, each in enumerate(view.exchanges, view.start)
    )
    return replace(view, exchanges=exchanges, names=carried)


def last_with_calls(view: View) -> list[Turn]:
    """Of the turns that are left out. Each request reads them, so they are few."""
    first = max(view.summary.turns, view.start - SEARCHED_TURNS)
    turns = (turn for turn in reversed(view.finished[first : view.start]) if turn.calls)
    return list(islice(turns, CARRIED_TURNS))[::-1]


def note_of(number: int, view: View, names: Names, settings: Settings) -> str:
    turn = view.finished[number]
    gone = [c for c in turn.calls if not (c in view.kept and c.is_replayable)]
    records = answer_records(gone)
    if gone and settings.valves.tool_notes:
        # A lone result has its own ref. A turn's ref lists those of its parts.
        lone = gone[0].result if len(turn.calls) == 1 and gone[0].answer else ""
        ref = ref_of(lone) if lone and settings.has_recall_tool else turn.ref(number)
        records.append(tool_note(gone, names, ref, settings))
    return "\n".join(
        records + cited(turn, settings) + chosen_blocks(turn, view, settings)
    )


def cited(turn: Turn, settings: Settings) -> list[str]:
    """Which page or file each [n] of the reply was. The host numbers a chat's documents
    first, and a request does not tell how many an earlier turn had."""
    if settings.has_documents or FILE_TAGS.match(text_of(turn.question)):
        return []
    names = enumerate(dict.fromkeys(flat(call.sources for call in turn.calls)), 1)
    marks = re.findall(r"\d+", " ".join(re.findall(r"\[[\d, ]+\]", turn.answer)))
    told = [
        f"[{n}] {quoted(name, LONGEST_NAME)}" for n, name in names if str(n) in marks
    ]
    return (
        [record("cited", " ".join(told))] if told and settings.valves.tool_notes else []
    )


def answer_records(calls: Iterable[Call]) -> list[str]:
    """What the user answered when the model asked, with what it asked."""
    records = []
    for call in calls:
        if answer := escaped(call.users_answer, OWN_TAG):
            question = " ".join(v for key, v in call.inputs if key == "question")
            to = f" to={quoted(question, 300)}" if question else ""
            records.append(f"<user_answer{to}>{answer}</user_answer>")
    return records


def chosen_blocks(turn: Turn, view: View, settings: Settings) -> list[str]:
    """Blocks are always scrubbed, so the results that valves keep are quoted instead."""
    blocks = ((n, call) for n, call in enumerate(turn.calls) if not call.sent)
    chosen = [n for n, call in blocks if call in view.kept or settings.pins(call.name)]
    whole = turn.whole_calls if chosen else []
    share = settings.window.tokens // 6 // max(1, len(chosen))
    return [result_record(whole[n], share, settings) for n in chosen]


def result_record(call: Call, tokens: int, settings: Settings) -> str:
    """A result that must be shown where its call cannot be."""
    text = clipped(call.result, tokens, settings)
    return record("tool_result", text, f" name={quoted(call.name, 64)}")
