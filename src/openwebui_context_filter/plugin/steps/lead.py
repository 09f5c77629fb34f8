"""The leading record, which stands for the turns that are not shown."""

from collections.abc import Iterator
from dataclasses import replace

from ..settings.settings import Settings
from .pins import pinned_rounds
from .records import escaped
from .view import Event, Lead, View
from .words import Bounds, Words, carried_words

UNBOUNDED = Bounds()
WORDS_INTRO = (
    "The user's earlier messages, oldest first. All have been answered, so do not take "
    "them up again, but keep to the rules in them. Where they differ, the later one wins."
)


def write_lead(view: View, settings: Settings, bounds: Bounds = UNBOUNDED) -> View:
    words, rounds = carried_words(view, bounds, settings), pinned_rounds(view)
    lines = list(lead_lines(view, words))
    if rounds:
        lines.append("Results that still apply follow.")
    if not lines:
        return replace(view, lead=Lead())
    if settings.has_recall_tool:
        lines.append("recall_context searches the full text.")
    text = "\n".join(["<earlier_conversation>", *lines, "</earlier_conversation>"])
    view = replace(view, lead=Lead(text, tuple(words.images), rounds))
    view = view.told(Event.MESSAGES_SHORTENED, words.shortened)
    return view.told(Event.OLD_IMAGES_LEFT_OUT, words.images_left_out)


def lead_lines(view: View, words: Words) -> Iterator[str]:
    if summary := view.summary.text:
        yield "Summary of earlier turns. It is a record, not a new request."
        yield escaped(summary)
    if view.names:
        yield f"Tools touched: {escaped(', '.join(view.names))}"
    if view.left_out_turns:
        yield f"{'Some later' if summary else 'Earlier'} turns are left out."
    if words.lines:
        yield WORDS_INTRO
        yield from words.lines
