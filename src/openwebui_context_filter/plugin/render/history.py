"""The finished turns: one leading record for those that are not shown, then the others."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ..chat.messages import (
    UNDERSTOOD,
    Message,
    flat,
    framed,
    is_empty,
    media_of,
    parts_of,
    reasoning_of,
    text_of,
    text_part,
    with_content,
    with_text,
    without_signatures,
)
from ..chat.rounds import Round, mended
from ..select.selection import Selection
from .names import CARRIED_CHARACTERS, Names, carried_names
from .notes import note_of
from .text import (
    NO_REPLY,
    escaped,
    excess_images,
    shortened,
    without_images,
    without_pictures,
)
from .words import carried_words

NAMED_TURNS, SEARCHED_TURNS = 10, 100
PINNED_TURN = "(Turn {}, which the user has pinned.)"
WORDS_INTRO = (
    "The user's earlier messages, oldest first. All have been answered, so do not take "
    "them up again, but keep to the rules in them. Where they differ, the later one wins."
)


class History(NamedTuple):
    messages: list[Message]
    record: str  # the text that the first of them begins with
    shortened: int  # of the user's messages


def history_of(chosen: Selection) -> History:
    """The record joins the first shown question where it can: a message of its own
    breaks strict role orders, and the running question is the host's prompt."""
    turns, carried, images = chosen.chat.finished, touched(chosen), old_images(chosen)
    names, words = Names(carried), carried_words(chosen, images)
    messages, cut = list[Message](), words.shortened
    for index in chosen.shown:
        question = question_of(index, chosen, images)
        cut += text_of(turns[index].question) not in text_of(question)
        told = PINNED_TURN.format(index + 1) if index < chosen.start else ""
        noted = framed(question, told, note_of(index, chosen, names))
        messages += [noted, *replies_of(index, chosen)]
    pinned = pinned_messages(chosen)
    if not (lines := list(record_lines(chosen, carried, words.lines, pinned))):
        return History(messages, "", cut)
    record = "\n".join(["<earlier_conversation>", *lines, "</earlier_conversation>"])
    if pinned or not messages:
        messages = [{"role": "user", "content": ""}, *pinned, UNDERSTOOD, *messages]
    first, *rest = messages
    parts = [text_part(record), *words.images, *parts_of(first)]
    first = first | {"content": parts} if words.images else framed(first, record)
    return History([first, *rest], record, cut)


def record_lines(
    chosen: Selection, names: tuple[str, ...], words: list[str], pinned: list[Message]
) -> Iterator[str]:
    if summary := chosen.summary.text:
        yield "Summary of earlier turns. It is a record, not a new request."
        yield escaped(summary)
    if names:
        yield f"Tools touched: {escaped(', '.join(names))}"
    if chosen.left_out_turns:
        yield f"{'Some later' if summary else 'Earlier'} turns are left out."
    if words:
        yield from (WORDS_INTRO, *words)
    if pinned:
        yield "Results that still apply follow."
    if chosen.start and chosen.settings.has_recall_tool:
        yield "recall_context searches the full text."


def touched(chosen: Selection) -> tuple[str, ...]:
    """The paths and ids of the turns that are not shown. Only the last few are read."""
    if not (chosen.has_notes and chosen.settings.valves.tool_notes):
        return ()
    first = max(chosen.summary.turns, chosen.start - SEARCHED_TURNS)
    hidden = reversed(chosen.chat.finished[first : chosen.start])
    turns = list(islice((turn for turn in hidden if turn.calls), NAMED_TURNS))[::-1]
    room = min(CARRIED_CHARACTERS, chosen.settings.note_characters)
    return carried_names(chosen.summary.names, turns, room)


def old_images(chosen: Selection) -> list[Message]:
    """Those of the user's earlier messages that there is room for."""
    images = flat(media_of(turn.question) for turn in chosen.chat.finished)
    newer = flat(map(media_of, chosen.chat.running.messages)) if images else []
    allowed = images[excess_images(images + newer, chosen.settings) :]
    return chosen.settings.ruler.newest_images(allowed, chosen.longest_message)


def question_of(index: int, chosen: Selection, images: list[Message]) -> Message:
    question, settings = chosen.chat.finished[index].question, chosen.settings
    longest = chosen.longest(index, chosen.longest_message)
    own = [] if index in chosen.pinned else media_of(question)
    gone = [part for part in own if not any(part is image for image in images)]
    if is_empty(question):
        return question | {"content": "(empty message)"}
    return without_images(shortened(question, longest, settings), gone, settings)


def replies_of(index: int, chosen: Selection) -> list[Message]:
    """A turn's prose as one reply, unless it keeps calls or reasoning. With calls it
    keeps its reasoning too, which DeepSeek demands back."""
    turn, settings = chosen.chat.finished[index], chosen.settings
    rounds = [round_ for round_, _ in turn.scrubbed]
    kept = {call for call in turn.calls if chosen.keeps(call) and call.is_replayable}
    thinks = index >= chosen.kept_from and any(reasoning_of(r.opener) for r in rounds)
    if kept or thinks:
        replies = flat(r.messages for r in mended(r.only(kept) for r in rounds))
    else:
        openers = (without_signatures(r.opener) for r in rounds if media_of(r.opener))
        media = flat(map(media_of, openers))
        replies = [with_content({"role": "assistant"}, turn.answer, media)]
    replies = [
        m
        for m in replies
        if m["role"] != "assistant" or "tool_calls" in m or not is_empty(m)
    ]
    if not replies or replies[-1]["role"] != "assistant":
        had_thought = replies and "reasoning_content" in replies[0]
        replies.append(NO_REPLY | ({"reasoning_content": ""} if had_thought else {}))
    longest = chosen.longest(index, chosen.longest_reply)
    plain = (with_text(m, without_pictures(text_of(m), settings)) for m in replies)
    return [
        m if m["role"] == "tool" else shortened(m, longest, settings) for m in plain
    ]


def pinned_messages(chosen: Selection) -> list[Message]:
    """The pinned calls of the turns that are not shown."""
    shown = set(flat(round_.calls for round_ in chosen.chat.running.rounds))
    for index in chosen.shown if chosen.pins else ():
        shown.update(chosen.chat.finished[index].calls)
    return flat(
        Round(round_.opener | {"content": ""}, round_.calls).only({call}).messages
        for call, round_ in reversed(list(chosen.pins.items()))
        if call.sent and call not in shown
    )
