"""The notes that stand in for removed calls. A model that sees no trace of its calls
repeats them, and one that sees stubs in its own replies imitates them, so a note goes
on the user's message."""

import re

from ..chat.calls import Call
from ..chat.identity import ref_of
from ..chat.messages import FILE_TAGS, flat, text_of
from ..chat.turns import Turn
from ..select.selection import Selection
from ..settings.settings import Settings
from .listing import tool_note
from .names import LONGEST_NAME, Names
from .text import OWN_TAG, clipped, escaped, quoted, record


def note_of(index: int, chosen: Selection, names: Names) -> str:
    """Blocks are always scrubbed, so the results of those that are kept are quoted."""
    turn, settings = chosen.chat.finished[index], chosen.settings
    gone = [c for c in turn.calls if not (chosen.keeps(c) and c.is_replayable)]
    records = answer_records(gone, chosen.longest_message, settings)
    if settings.valves.tool_notes and chosen.has_notes and turn.calls:
        # A lone result has its own ref. A turn's ref lists those of its parts.
        is_lone = len(turn.calls) == 1 and turn.calls[0].answer
        ref = ref_of(turn.calls[0].result) if is_lone else turn.ref(index)
        records += [tool_note(gone, names, ref, settings)] if gone else []
        records += [] if settings.has_documents else cited(turn)
    blocks = (call for call in gone if not call.sent and chosen.keeps(call))
    return "\n".join([*records, *map(result_record, blocks)])


def cited(turn: Turn) -> list[str]:
    """Which page or file each [n] of the reply was. The host numbers a chat's documents
    first, and a request does not tell how many an earlier turn had."""
    names = dict.fromkeys(flat(call.sources for call in turn.calls))
    if not names or FILE_TAGS.match(text_of(turn.question)):
        return []
    used = re.findall(r"\d+", " ".join(re.findall(r"\[[\d, ]+\]", turn.answer)))
    told = {str(n): quoted(name, LONGEST_NAME) for n, name in enumerate(names, 1)}
    listed = " ".join(f"[{n}] {name}" for n, name in told.items() if n in used)
    return [record("cited", listed)] if listed else []


def answer_records(calls: list[Call], tokens: int, settings: Settings) -> list[str]:
    """What the user answered when the model asked, with what it asked."""
    records = []
    for call in filter(lambda call: call.users_answer, calls):
        answer = escaped(clipped(call.users_answer, tokens, settings), OWN_TAG)
        question = " ".join(value for key, value in call.inputs if key == "question")
        to = f" to={quoted(question, 300)}" if question else ""
        records.append(f"<user_answer{to}>{answer}</user_answer>")
    return records


def result_record(call: Call) -> str:
    """A result that must be shown where its call cannot be."""
    return record("tool_result", call.result, f" name={quoted(call.name, 64)}")
