"""The claim of the newest round's results, and of the last question and reply."""

from dataclasses import replace

from ..chat.calls import Call
from ..chat.messages import Message, media_of, text_of
from ..chat.rounds import Round
from ..render.history import replies_of
from ..render.text import (
    LEAST_CLIP_TOKENS,
    NO_REPLY,
    clipped,
    fair_cap,
    shortened,
    with_images_within,
)
from ..select.selection import Selection

MOST_QUOTED_RESULTS, UNSENT_NOTE_TOKENS = 8, 150
SLIGHT_CHARACTERS = 200  # of arguments whose note would be no shorter


def without_traffic(chosen: Selection) -> Selection:
    """With no calls or reasoning in its finished turns, but for its pins."""
    return replace(chosen, kept=frozenset(), kept_from=len(chosen.chat.finished))


def stripped(chosen: Selection) -> Selection:
    return replace(without_traffic(chosen), pins={}, pinned=())


def last_exchange(chosen: Selection) -> list[Message]:
    """Without the question's images and note, which rank lower."""
    if (last := len(chosen.chat.finished) - 1) < chosen.start:
        return []
    asked = {"content": text_of(chosen.chat.finished[last].question)}
    question = shortened(asked, chosen.longest_last, chosen.settings)
    return [question, *replies_of(last, stripped(chosen))]


def newest_round(chosen: Selection) -> list[Message]:
    """Without the running message, which is never cut."""
    return replace(chosen.rounds[-1], remark=None).messages if chosen.rounds else []


def newest_messages(chosen: Selection) -> list[Message]:
    return [*last_exchange(chosen), *newest_round(chosen)]


def shrink_newest(chosen: Selection, grant: int) -> Selection:
    """Calls that have no room go. Long texts then keep their head and tail."""
    settings, ruler = chosen.settings, chosen.settings.ruler
    grant -= sum(
        min(ruler.size([m], grant), LEAST_CLIP_TOKENS) for m in last_exchange(chosen)
    )
    chosen = with_sendable_calls(chosen, grant) if chosen.rounds else chosen
    messages, unsent = newest_messages(chosen), chosen.unsent_calls
    texts = [*map(text_of, messages), *(call.result for call in unsent)]
    sizes = [ruler.count(text, grant) for text in texts]
    frames = [m | {"content": media_of(m)} for m in messages]
    free = grant - ruler.size(frames, grant) - UNSENT_NOTE_TOKENS * bool(unsent)
    cap = max(fair_cap(sizes, free), LEAST_CLIP_TOKENS)
    rounds = [
        r.edited(lambda m: shortened(m, cap, settings)) for r in chosen.rounds[-1:]
    ]
    return replace(
        chosen,
        longest_last=cap,
        rounds=chosen.rounds[:-1] + rounds,
        unsent_calls=tuple(
            replace(c, result=clipped(c.result, cap, settings)) for c in unsent
        ),
        shortened_texts=sum(size > cap for size in sizes),
    )


def with_sendable_calls(chosen: Selection, free: int) -> Selection:
    """A call keeps its arguments whole or goes, since models copy a marker in arguments
    into real files."""
    (*older, newest), ruler, kept = chosen.rounds, chosen.settings.ruler, set[Call]()
    # The first call may carry the round's signature; after it, the newest matter most.
    for call in newest.calls[:1] + newest.calls[:0:-1]:
        asked, answer = call.messages
        cost = ruler.size([asked], free) + min(
            ruler.size([answer], free), LEAST_CLIP_TOKENS
        )
        if cost <= free or (not kept and len(call.arguments) < SLIGHT_CHARACTERS):
            kept.add(call)
            free -= cost
    unsent = [call for call in newest.calls if call not in kept]
    round_ = newest.with_calls([call for call in newest.calls if call in kept])
    if unsent and not kept:
        round_ = Round(
            NO_REPLY if newest.remark else {"role": "assistant"}, remark=newest.remark
        )
    elif round_.images:
        images = with_images_within(round_.images, free * 3 // 4, chosen.settings)
        round_ = replace(round_, images=images)
    return replace(
        chosen,
        rounds=[*older, round_],
        unsent_calls=tuple(unsent[-MOST_QUOTED_RESULTS:]),
    )
