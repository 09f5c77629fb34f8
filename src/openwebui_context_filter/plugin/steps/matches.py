"""Recall for a model that has no recall tool: what was said of the running question in
turns that are no longer shown. Tool output is never added unasked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..chat.messages import text_of
from ..recall.index import Index, question_keywords, ranked, spans_of
from ..settings.settings import Settings
from .records import escaped, without_pictures
from .room import comfortable, everything, room_of
from .sources import typed_question
from .view import View

MATCH_TOKENS, FRAME_TOKENS, MATCH_CHARACTERS = 1700, 60, 700
LONGEST_QUESTION = 4000  # characters; a longer message brings its own material
RARE_WORD_SCORE = 0.3  # BM25 gives next to nothing for a word that is everywhere
MATCHES_INTRO = (
    "Passages from earlier in this chat that may bear on the next message, oldest first, "
    "each with its turn. They are a record, not a new request."
)


class Saying(NamedTuple):
    turn: int
    speaker: str
    text: str


def add_matches(view: View, settings: Settings) -> View:
    if view.matches is not None or not (view.start and settings.searches_for_model):
        return view
    question = typed_question(view, settings)
    terms = question_keywords(question) if len(question) <= LONGEST_QUESTION else []
    lines = matching_lines(terms, view, settings) if terms else []
    text = "\n".join(
        ["<earlier_passages>", MATCHES_INTRO, *lines, "</earlier_passages>"]
    )
    return replace(view, matches=text if lines else "")


def sayings_of(view: View, settings: Settings) -> Iterator[Saying]:
    for number, turn in enumerate(view.finished):
        for speaker, said in (("user", turn.words), ("assistant", turn.answer)):
            text = without_pictures(said, settings)
            for start, end in spans_of(text, MATCH_CHARACTERS):
                yield Saying(number, speaker, text[start:end])


def matching_lines(terms: list[str], view: View, settings: Settings) -> list[str]:
    """The best that there is room for, in the chat's order."""
    sayings = list(sayings_of(view, settings))
    scores = Index(saying.text for saying in sayings).scores(terms)
    good = {place: score for place, score in scores.items() if score >= RARE_WORD_SCORE}
    shown = "\n".join(map(text_of, view.past))
    free = room_for_matches(settings, spare_tokens(view, settings)) - FRAME_TOKENS
    places: dict[str, int] = {}
    for place in ranked(good, range(len(sayings)).__contains__):
        turn, speaker, text = sayings[place]
        if free > 10 and turn < view.start and text not in shown:
            line = f"{speaker} {turn + 1}: {escaped(text.strip())}"
            if line not in places and (cost := settings.ruler.count(line) + 1) <= free:
                places[line] = place
                free -= cost
    return sorted(places, key=places.__getitem__)


def room_for_matches(settings: Settings, most: int) -> int:
    allowed = min(MATCH_TOKENS, settings.window.tokens // 10, most)
    return allowed if settings.searches_for_model else 0


def spare_tokens(view: View, settings: Settings) -> int:
    limit = comfortable(settings) - settings.headroom - MATCH_TOKENS
    if settings.ruler.within(everything(view, settings), limit):
        return MATCH_TOKENS
    used = settings.ruler.size(view.past + view.running[1:])
    return room_of(view, settings).usual - used
