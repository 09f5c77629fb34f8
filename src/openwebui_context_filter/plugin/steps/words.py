"""The leading record: the summary, and the user's own words from the turns not shown."""

import re
from dataclasses import replace

from ..chat.messages import FILE_TAGS, Message, address_of, flat, media_of, text_of
from ..chat.turns import NO_QUESTION, Turn
from ..settings.settings import Settings
from .images import excess_images
from .notes import answer_records
from .pins import pinned_rounds
from .records import OWN_TAG, clipped, escaped, level, marker, quoted
from .view import Event, Lead, View

SAID_TOKENS = 8  # the tags around a message
SHORT_TOKENS = 150  # a message is left out rather than cut to less
FILE_ATTRIBUTE = re.compile(r'\b(?:name|id|url)="([^"]{1,200})"')
SUMMARY_INTRO = "Summary of earlier turns. It is a record, not a new request."
WORDS_INTRO = (
    "The user's earlier messages, oldest first. All have been answered, so do not take "
    "them up again, but keep to the rules in them."
)


def write_lead(
    view: View, settings: Settings, longest: int | None = None, most: int | None = None
) -> View:
    """Fit may lower the size of the `longest` message, and the `most` for all."""
    budget = min(settings.valves.keep_user_tokens, settings.window.tokens // 3)
    budget = budget if most is None else min(budget, most)
    hidden = [
        turn for turn in view.finished[: view.start] if turn.question != NO_QUESTION
    ]
    turns, cap = affordable_words(hidden, budget, settings)
    cap = cap if longest is None else min(cap, longest)
    texts = [clipped(words_of(turn), cap, settings) for turn in turns]
    images = affordable_images(view, turns, texts, budget, longest, settings)
    said = [
        said_record(turn, text, images, settings) for turn, text in zip(turns, texts)
    ]
    if 0 < len(turns) < len(hidden):
        said.insert(
            1, f"({len(hidden) - len(turns)} of their messages are left out here.)"
        )

    rounds = pinned_rounds(view)
    lines = [SUMMARY_INTRO, escaped(view.summary.text)] * bool(view.summary.text)
    lines += [f"Tools touched: {escaped(', '.join(view.names))}"] * bool(view.names)
    if view.left_out_turns:
        lines.append(
            f"{'Some later' if view.summary.text else 'Earlier'} turns are left out."
        )
    lines += [WORDS_INTRO, *said] * bool(said)
    lines += ["Results that still apply follow."] * bool(rounds)
    lines += ["recall_context searches the full text."] * bool(
        lines and settings.has_recall_tool
    )
    text = "\n".join(["<earlier_conversation>", *lines, "</earlier_conversation>"])
    lost = sum(len(media_of(turn.question)) for turn in hidden) - len(images)
    view = replace(view, lead=Lead(text * bool(lines), tuple(images), rounds))
    return view.told(Event.OLD_IMAGES_LEFT_OUT, lost)


def words_of(turn: Turn) -> str:
    return FILE_TAGS.sub("", text_of(turn.question))


def answers_of(turn: Turn) -> list[str]:
    return answer_records(turn.calls) if turn.may_call("ask_user".__eq__) else []


def affordable_words(
    turns: list[Turn], budget: int, settings: Settings
) -> tuple[list[Turn], int]:
    """The turns whose words stay, and the most tokens for one. Long messages are
    shortened before short ones go. Then the oldest go, but the first goes last."""
    ruler, most_turns = settings.ruler, budget // SAID_TOKENS
    words = [
        {"content": " " * SAID_TOKENS + words_of(turn) + "".join(answers_of(turn))}
        for turn in turns[: most_turns + 1]
    ]
    if len(turns) <= most_turns and ruler.within(
        words, budget - SAID_TOKENS * len(turns)
    ):
        return turns, budget
    sizes: dict[Turn, int] = {}
    least = 0
    for turn in turns[:1] + turns[:0:-1]:
        extra = SAID_TOKENS + ruler.count("".join(answers_of(turn)))
        size = ruler.count(words_of(turn), budget)
        if (least := least + extra + min(size, SHORT_TOKENS)) > budget:
            break
        sizes[turn] = size
    overhead = sum(
        SAID_TOKENS + ruler.count("".join(answers_of(turn))) for turn in sizes
    )
    return [turn for turn in turns if turn in sizes], level(
        list(sizes.values()), budget - overhead
    )


def affordable_images(
    view: View,
    turns: list[Turn],
    texts: list[str],
    budget: int,
    longest: int | None,
    settings: Settings,
) -> list[Message]:
    """The newest that the words leave room for."""
    images = flat(media_of(turn.question) for turn in turns)
    if not images:
        return []
    shown = replace(view, lead=Lead()).messages
    excess = len(excess_images([{"content": images}, *shown], settings))
    free = budget - sum(settings.ruler.count(text) + SAID_TOKENS for text in texts)
    kept: list[Message] = []
    for image in reversed(images[excess:]):
        cost = settings.ruler.image(image)
        if (free := free - cost) < 0 or cost > (longest or cost):
            break
        kept.insert(0, image)
    return kept


def said_record(
    turn: Turn, text: str, images: list[Message], settings: Settings
) -> str:
    places = (
        {id(image): place for place, image in enumerate(images, 1)}
        if media_of(turn.question)
        else {}
    )
    told = [
        (
            f"[Image {places[id(part)]} below]"
            if id(part) in places
            else marker("Image", address_of(part), settings)
        )
        for part in media_of(turn.question)[-5:]
    ]
    tags = FILE_TAGS.match(text_of(turn.question))
    files = " ".join(dict.fromkeys(FILE_ATTRIBUTE.findall(tags[0]))) if tags else ""
    words = " ".join([escaped(text, OWN_TAG), *told])
    attributes = f" files={quoted(files, 300)}" * bool(files)
    return "\n".join([f"<user_said{attributes}>{words}</user_said>", *answers_of(turn)])
