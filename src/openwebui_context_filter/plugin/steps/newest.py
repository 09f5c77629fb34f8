"""Fit's first claim: the newest round's results, and the last question and reply."""

from collections.abc import Callable
from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import Message, flat, text_of, with_text
from ..chat.rounds import Round
from ..settings.settings import Settings
from .notes import Names, result_record, tool_note
from .records import LEAST_CLIP_TOKENS, clipped, level, with_images_within
from .view import NO_REPLY, RUNNING_REF, Event, View

MOST_QUOTED_RESULTS = 8


def last_exchange(view: View) -> list[Message]:
    """Without the question's images and note, which rank lower."""
    return flat(
        [{"content": text_of(e.question)}, *e.replies] for e in view.exchanges[-1:]
    )


def newest_messages(view: View) -> list[Message]:
    newest = view.rounds[-1].messages if view.rounds else []
    remark = [m for m in [view.last_remark] if m and m not in newest]
    return [*last_exchange(view), *remark, *newest, {"content": view.postscript}]


def with_newest_texts(view: View, edit: Callable[[str], str]) -> View:
    def edited(message: Message) -> Message:
        if message is view.last_remark:
            return message
        return with_text(message, edit(text_of(message)))

    last = [
        each._replace(
            question=edited(each.question), replies=[*map(edited, each.replies)]
        )
        for each in view.exchanges[-1:]
    ]
    rounds = view.rounds[:-1] + [round_.edited(edited) for round_ in view.rounds[-1:]]
    return replace(view, exchanges=(*view.exchanges[:-1], *last), rounds=rounds)


def size_without_texts(view: View, limit: int, settings: Settings) -> int:
    return settings.ruler.size(
        newest_messages(with_newest_texts(view, lambda _: "")), limit
    )


def with_sendable_calls(
    view: View, limit: int, settings: Settings
) -> tuple[View, list[Call]]:
    """A call keeps its arguments whole or goes, since models copy a marker in arguments
    into real files. Also returns those that went."""
    if not view.rounds or not (newest := view.rounds[-1]).calls:
        return view, []
    ruler, older, kept = settings.ruler, view.rounds[:-1], set[Call]()
    free = limit - size_without_texts(
        replace(view, rounds=[*older, newest.with_calls([])]), limit, settings
    )
    free -= sum(
        min(ruler.size([m], limit), LEAST_CLIP_TOKENS) for m in last_exchange(view)
    )
    # The first call may carry the round's signature; after it, the newest matter most.
    for call in newest.calls[:1] + newest.calls[:0:-1]:
        asked, answer = call.messages
        cost = ruler.size([asked], free) + min(
            ruler.size([answer], LEAST_CLIP_TOKENS), LEAST_CLIP_TOKENS
        )
        is_slight = (
            not kept and len(call.arguments) < 200
        )  # its note would be no shorter
        if cost <= free or is_slight:
            kept.add(call)
            free -= cost
    sendable = newest.with_calls([call for call in newest.calls if call in kept])
    if not kept:
        sendable = Round(
            NO_REPLY if newest.remark else {"role": "assistant"}, remark=newest.remark
        )
    elif sendable.images:
        sendable = replace(
            sendable,
            images=with_images_within(sendable.images, free * 2 // 3, settings),
        )
    return replace(view, rounds=[*older, sendable]), [
        c for c in newest.calls if c not in kept
    ]


def shrink_newest(view: View, limit: int, share: float, settings: Settings) -> View:
    """Long texts keep their head and tail, in this `share` of the room that is left."""
    view, unsent = with_sendable_calls(view, limit, settings)
    quoted_calls = unsent[-MOST_QUOTED_RESULTS:]
    if unsent:
        note = tool_note(unsent, Names(), RUNNING_REF, settings)
        view = replace(view, postscript=f"The last calls are too large to show: {note}")
    messages = [m for m in newest_messages(view)[:-1] if m is not view.last_remark]
    texts = [*map(text_of, messages), *(call.result for call in quoted_calls)]
    free = limit - size_without_texts(view, limit, settings) - 12 * len(quoted_calls)
    sizes = [settings.ruler.count(text, limit) for text in texts]
    # With the bulk of arguments or images gone, the texts may need no cut.
    cap = level(sizes, free if sum(sizes) <= free else int(free * share))
    view = with_newest_texts(view, lambda text: clipped(text, cap, settings))
    records = [result_record(call, cap, settings) for call in quoted_calls]
    view = replace(view, postscript="\n".join([view.postscript, *records]))
    return view.told(
        Event.TEXTS_SHORTENED, sum(size > max(cap, LEAST_CLIP_TOKENS) for size in sizes)
    )
