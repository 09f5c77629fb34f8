"""With `show_summary`, a summary is saved under the first reply of each branch that uses it."""

import re

from ..chat.identity import digest
from ..chat.turns import Chat
from ..host.caller import Caller
from ..host.facts import Facts
from ..report import counted
from .table import Summary

SHOWN_SECONDS = 90 * 86_400.0
MARKUP = re.compile(r"[&<>\]\\`*_~$|#{@]|:(?=\S)|(?<=www)\.")
# A backslash cannot escape these: together they open a formula.
FORMULA_START = re.compile(r"(?<=\\)(?=[\[(])")
CODE_INDENT = re.compile(r"^(?: {4}|\t)[ \t]*", re.MULTILINE)


def as_plain_text(text: str) -> str:
    """The dialog renders Markdown, where a link, an image or HTML would come alive."""
    text = FORMULA_START.sub("\N{ZERO WIDTH SPACE}", text)
    return CODE_INDENT.sub("  ", MARKUP.sub(r"\\\g<0>", text))


async def show_summary(
    summary: Summary, chat: Chat, caller: Caller, facts: Facts
) -> None:
    def place(prefix: str) -> str:
        return digest("shown", caller.user_id, caller.chat_id, summary.prefix, prefix)

    *earlier, here = map(place, chat.prefixes[summary.turns :][-100:])
    if any(await facts.get(*earlier)):
        return
    await facts.set(here, "shown", SHOWN_SECONDS)
    name = f"Summary of the first {counted(summary.turns, 'turn')}"
    data = {
        "source": {"id": "context_filter", "name": name},
        "document": [as_plain_text(summary.text)],
        "metadata": [{"source": "context_filter", "name": name}],
    }
    await caller.emit({"type": "source", "data": data})
