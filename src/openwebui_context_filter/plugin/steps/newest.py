"""Fit's first claim: the newest round's results, and the last question and reply."""

from collections.abc import Callable
from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import Message, text_of, with_text
from ..chat.rounds import Round
from ..settings.settings import Settings
from .listing import tool_note
from .names import Names
from .notes import result_record
from .records import LEAST_CLIP_TOKENS, clipped, level, with_images_within
from .view import NO_REPLY, RUNNING_REF, Event, View

MOST_QUOTED_RESULTS, RECORD_TOKENS = 8, 12
SLIGHT_CHARACTERS = 200  # of arguments whose note would be no shorter


def last_exchange(view: View) -> list[Message]:
    """Without the question's images and note, which rank lower."""
    if not view.exchanges:
        return []
    last = view.exchanges[-1]
    return [{"content": text_of(last.question)}, *last.replies]


def newest_messages(view: View) -> list[Message]:
    """With the running message, wherever among the rounds it stands."""
    newest = view.rounds[-1].messages if view.rounds else []
    if view.last_remark and view.last_remark not in newest:
        newest = [view.last_remark, *newest]
    return [*last_exchange(view), *newest, {"content": view.postscript}]


def shrink_newest(view: View, limit: int, share: float, settings: Settings) -> View:
    """Long texts keep their head and tail, in this `share` of the room that is left."""
    view, unsent = with_sendable_calls(view, limit, settings)
    cuttable = [m for m in newest_messages(view) if m is not view.last_remark]
    if unsent:
        note = tool_note(unsent, Names(), RUNNING_REF, settings)
        view = replace(view, postscript=f"The last calls are too large to show: {note}")
    unsent = unsent[-MOST_QUOTED_RESULTS:]
    texts = [*map(text_of, cuttable), *(call.result for call in unsent)]
    sizes = [settings.ruler.count(text, limit) for text in texts]
    free = room_for_texts(view, limit, settings) - RECORD_TOKENS * len(unsent)
    # With the bulk of arguments or images gone, the texts may need no cut.
    cap = level(sizes, free if sum(sizes) <= free else int(free * share))
    view = with_newest_texts(view, lambda text: clipped(text, cap, settings))
    records = [result_record(call, cap, settings) for call in unsent]
    view = replace(view, postscript="\n".join([view.postscript, *records]))
    cut = sum(size > max(cap, LEAST_CLIP_TOKENS) for size in sizes)
    return view.told(Event.TEXTS_SHORTENED, cut)


def with_newest_texts(view: View, edit: Callable[[str], str]) -> View:
    def edited(message: Message) -> Message:
        if message is view.last_remark:
            return message
        return with_text(message, edit(text_of(message)))

    exchanges = (*view.exchanges[:-1], *(e.edited(edited) for e in view.exchanges[-1:]))
    rounds = view.rounds[:-1] + [round_.edited(edited) for round_ in view.rounds[-1:]]
    return replace(view, exchanges=exchanges, rounds=rounds)


def room_for_texts(view: View, limit: int, settings: Settings) -> int:
    bare = with_newest_texts(view, lambda _: "")
    return limit - settings.ruler.size(newest_messages(bare), limit)


def with_sendable_calls(
    view: View, limit: int, settings: Settings
) -> tuple[View, list[Call]]:
    """A call keeps its arguments whole or goes, since models copy a marker in arguments
    into real files. Also returns those that went."""

    def least_size(message: Message) -> int:
        return min(ruler.size([message], LEAST_CLIP_TOKENS), LEAST_CLIP_TOKENS)

    if not view.rounds or not view.rounds[-1].calls:
        return view, []
    ruler, (*older, newest), kept = settings.ruler, view.rounds, set[Call]()
    without_calls = replace(view, rounds=[*older, newest.with_calls([])])
    free = room_for_texts(without_calls, limit, settings)
    free -= sum(map(least_size, last_exchange(view)))
    # The first call may carry the round's signature; after it, the newest matter most.
    for call in newest.calls[:1] + newest.calls[:0:-1]:
        asked, answer = call.messages
        cost = ruler.size([asked], free) + least_size(answer)
        if cost <= free or (not kept and len(call.arguments) < SLIGHT_CHARACTERS):
            kept.add(call)
            free -= cost
    round_ = newest.with_calls([call for call in newest.calls if call in kept])
    if not kept:
        opener = NO_REPLY if newest.remark else {"role": "assistant"}
        round_ = Round(opener, remark=newest.remark)
    elif round_.images:
        images = with_images_within(round_.images, free * 2 // 3, settings)
        round_ = replace(round_, images=images)
    unsent = [call for call in newest.calls if call not in kept]
    return replace(view, rounds=[*older, round_]), unsent
