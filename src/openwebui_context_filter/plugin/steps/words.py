"""The user's own words and images from the turns that are no longer shown."""

import re
from typing import NamedTuple

from ..chat.messages import FILE_TAGS, Message, address_of, flat, media_of, text_of
from ..chat.turns import NO_QUESTION, Turn
from ..settings.settings import Settings
from .images import excess_images
from .notes import answer_records
from .records import OWN_TAG, TOLD_IMAGES, clipped, escaped, level, marker, quoted
from .view import View

SAID_TOKENS = 8  # the tags around a message
SHORT_TOKENS = 150  # a message is left out rather than cut to less
FILE_ATTRIBUTE = re.compile(r'\b(?:name|id|url)="([^"]{1,200})"')


class Bounds(NamedTuple):
    """In tokens. Fit lowers them."""

    longest: int = 10**9  # for one message or image
    most: int = 10**9  # for all


class Words(NamedTuple):
    lines: list[str]
    images: list[Message]
    images_left_out: int
    shortened: int


def carried_words(view: View, bounds: Bounds, settings: Settings) -> Words:
    budget = min(
        settings.valves.keep_user_tokens, settings.window.tokens // 3, bounds.most
    )
    hidden = [t for t in view.finished[: view.start] if t.question != NO_QUESTION]
    turns, cap = affordable_turns(hidden, budget, settings)
    texts = [clipped(turn.words, min(cap, bounds.longest), settings) for turn in turns]
    images = flat(media_of(turn.question) for turn in turns)
    if images:
        free = budget - sum(settings.ruler.count(t) + SAID_TOKENS for t in texts)
        images = affordable_images(images, view, bounds._replace(most=free), settings)
    places = {id(image): place for place, image in enumerate(images, 1)}
    numbers = {turn: number for number, turn in enumerate(view.finished, 1)}
    lines = [
        said_record(t, numbers[t], text, places, settings)
        for t, text in zip(turns, texts)
    ]
    if missing := len(hidden) - len(turns) if turns else 0:
        lines.insert(1, f"({missing} of their messages are left out here.)")
    lost = sum(len(media_of(turn.question)) for turn in hidden) - len(images)
    return Words(
        lines, images, lost, sum(t.words != text for t, text in zip(turns, texts))
    )


def answers_of(turn: Turn) -> list[str]:
    return answer_records(turn.calls) if turn.may_call("ask_user".__eq__) else []


def affordable_turns(
    turns: list[Turn], budget: int, settings: Settings
) -> tuple[list[Turn], int]:
    """The turns whose words stay, and the most tokens for one. Long messages are
    shortened before short ones go. Then the oldest go, but the first goes last."""
    ruler, untagged = settings.ruler, budget - SAID_TOKENS * len(turns)
    if untagged > 0:
        words = [{"content": "".join([t.words, *answers_of(t)])} for t in turns]
        if ruler.within(words, untagged):
            return turns, budget
    sizes: dict[Turn, int] = {}
    least = 0
    for turn in turns[:1] + turns[:0:-1]:
        frame = SAID_TOKENS + ruler.count("".join(answers_of(turn)))
        size = ruler.count(turn.words, budget)
        if least + min(size, SHORT_TOKENS) > budget - frame:
            break
        sizes[turn] = size
        budget, least = budget - frame, least + min(size, SHORT_TOKENS)
    return [turn for turn in turns if turn in sizes], level(
        list(sizes.values()), budget
    )


def affordable_images(
    images: list[Message], view: View, bounds: Bounds, settings: Settings
) -> list[Message]:
    """The newest, as far as the images that the request shows leave room for them."""
    shown = [*flat(each.messages for each in view.exchanges), *view.running]
    excess = len(excess_images([{"content": images}, *shown], settings))
    kept, free = list[Message](), bounds.most
    for image in reversed(images[excess:]):
        if (cost := settings.ruler.image(image)) > min(free, bounds.longest):
            break
        kept.insert(0, image)
        free -= cost
    return kept


def said_record(
    turn: Turn, number: int, text: str, places: dict[int, int], settings: Settings
) -> str:
    """`places` numbers the images that follow the record."""
    words = escaped(text, OWN_TAG)
    for part in media_of(turn.question)[-TOLD_IMAGES:]:
        if place := places.get(id(part)):
            words += f" [Image {place} below]"
        else:
            words += " " + marker("Image", address_of(part), settings)
    files = ""
    if tags := FILE_TAGS.match(text_of(turn.question)):
        names = dict.fromkeys(FILE_ATTRIBUTE.findall(tags[0]))
        files = f" files={quoted(' '.join(names), 300)}"
    return "\n".join(
        [f"<user_said turn={number}{files}>{words}</user_said>", *answers_of(turn)]
    )
