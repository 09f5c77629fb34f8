"""The user's own words and images from the turns that are no longer shown."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..chat.messages import FILE_TAGS, Message, address_of, flat, media_of, text_of
from ..chat.turns import NO_QUESTION, Turn
from ..select.selection import UNLIMITED, Selection
from .notes import answer_records
from .text import OWN_TAG, TOLD_IMAGES, clipped, escaped, fair_cap, marker, quoted

SAID_TOKENS = 12  # the tags around a message
SHORT_TOKENS = 150  # a message is left out rather than cut to less
FILE_ATTRIBUTE = re.compile(r'\b(?:name|id|url)="([^"]{1,200})"')


class Words(NamedTuple):
    lines: list[str]
    images: list[Message]
    shortened: int


def answers_of(turn: Turn, tokens: int, chosen: Selection) -> list[str]:
    calls = turn.calls if turn.may_call("ask_user".__eq__) else []
    return answer_records(calls, tokens, chosen.settings)


def short_run(chosen: Selection, end: int) -> Iterator[tuple[int, int, int]]:
    """The messages before turn `end`, the newest first, for as long as their short forms
    are within `word_tokens`: each one's turn, size and short size. A later message may
    take an earlier one back, so none is skipped but one that is said again later."""
    seen, free = set[object](), chosen.word_tokens
    for index in reversed(range(end)):
        turn = chosen.chat.finished[index]
        said = "".join([text_of(turn.question), *answers_of(turn, UNLIMITED, chosen)])
        if media_of(turn.question) or not (
            said in seen or turn.question == NO_QUESTION
        ):
            seen.add(said)
            size = chosen.settings.ruler.count(said, chosen.word_tokens) + SAID_TOKENS
            short = min(size, SHORT_TOKENS + SAID_TOKENS)
            if (free := free - short) < 0:
                return
            yield index, size, short


def carried_words(chosen: Selection, free_images: list[Message]) -> Words:
    """Long messages are shortened before any goes. `free_images` are those that may stay."""
    run = [
        said for said in short_run(chosen, chosen.start) if said[0] not in chosen.pinned
    ]
    run, turns = run[::-1], chosen.chat.finished
    cap = fair_cap([size for _, size, _ in run], chosen.word_tokens) - SAID_TOKENS
    cap = min(max(cap, 0), chosen.longest_message)
    free = chosen.word_tokens - sum(min(size, cap + SAID_TOKENS) for _, size, _ in run)
    # What the user has had summarized keeps only its short form, and no images.
    compacted = min(chosen.chat.compacted, chosen.summary.turns)
    caps = {n: min(cap, SHORT_TOKENS) if n < compacted else cap for n, _, _ in run}
    own = {id(p) for n in caps if n >= compacted for p in media_of(turns[n].question)}
    images = [part for part in free_images if id(part) in own]
    images = chosen.settings.ruler.newest_images(images, free)
    places = {id(image): place for place, image in enumerate(images, 1)}
    lines = flat(said_record(n, tokens, places, chosen) for n, tokens in caps.items())
    return Words(lines, images, sum(size > cap + SAID_TOKENS for _, size, _ in run))


def said_record(
    index: int, tokens: int, places: dict[int, int], chosen: Selection
) -> list[str]:
    """`places` numbers the images that follow the record."""
    turn, settings, files = chosen.chat.finished[index], chosen.settings, ""
    words = escaped(clipped(turn.words, tokens, settings), OWN_TAG)
    for part in media_of(turn.question)[-TOLD_IMAGES:]:
        if place := places.get(id(part)):
            words += f" [Image {place} below]"
        else:
            words += " " + marker("Image", address_of(part), settings)
    if tags := FILE_TAGS.match(text_of(turn.question)):
        names = dict.fromkeys(FILE_ATTRIBUTE.findall(tags[0]))
        files = f" files={quoted(' '.join(names), 300)}"
    said = f"<user_said turn={index + 1}{files}>{words}</user_said>"
    return [said, *answers_of(turn, tokens, chosen)]
