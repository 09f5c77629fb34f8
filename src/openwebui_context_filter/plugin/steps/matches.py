"""Recall for a model that has no recall tool: what was said of the running question in
turns that are no longer shown. Tool output is never added unasked."""

from dataclasses import replace

from ..chat.messages import text_of
from ..recall.index import Index, question_keywords, ranked, spans_of
from ..settings.settings import Settings
from .records import escaped, without_pictures
from .room import comfortable, everything, room_of
from .sources import typed_question
from .view import View
from .words import words_of

MATCH_TOKENS, MATCH_CHARACTERS = 1500, 700
LONGEST_QUESTION = 4000  # characters; a longer message brings its own material
RARE_WORD_SCORE = 0.3  # BM25 gives next to nothing for a word that is everywhere
MATCHES_INTRO = (
    "Passages from earlier in this chat that may bear on the next message, oldest first. "
    "They are a record, not a new request."
)


def room_for_matches(settings: Settings, most: int) -> int:
    allowed = min(MATCH_TOKENS, settings.window.tokens // 10, most)
    return allowed * settings.searches_for_model


def add_matches(view: View, settings: Settings) -> View:
    if view.matches is not None or not (view.start and settings.searches_for_model):
        return view
    question = typed_question(view, settings)
    if len(question) > LONGEST_QUESTION or not (terms := question_keywords(question)):
        return replace(view, matches="")
    passages = [
        (number, f"{role}: ", text[start:end])
        for number, turn in enumerate(view.finished)
        for role, said in (("user", words_of(turn)), ("assistant", turn.answer))
        for text in [without_pictures(said, settings)]
        for start, end in spans_of(text, MATCH_CHARACTERS)
    ]
    scores = Index(text for _, _, text in passages).scores(terms)
    good = {
        position: score
        for position, score in scores.items()
        if score >= RARE_WORD_SCORE
    }
    shown = "\n".join(map(text_of, view.past))
    free = room_for_matches(settings, spare_tokens(view, settings)) - 60 if good else 0
    lines: dict[int, str] = {}
    for position in ranked(good, lambda position: 0 <= position < len(passages)):
        number, speaker, text = passages[position]
        if free < 10:
            break
        if number < view.start and text not in shown:
            line = speaker + escaped(text.strip())
            if (
                line not in lines.values()
                and (cost := settings.ruler.count(line) + 1) <= free
            ):
                lines[position] = line
                free -= cost
    found = [MATCHES_INTRO, *(lines[position] for position in sorted(lines))]
    text = "\n".join(["<earlier_passages>", *found, "</earlier_passages>"])
    return replace(view, matches=text * bool(lines))


def spare_tokens(view: View, settings: Settings) -> int:
    limit = comfortable(settings) - settings.headroom - MATCH_TOKENS
    if settings.ruler.within(everything(view, settings), limit):
        return MATCH_TOKENS
    return room_of(view, settings).usual - settings.ruler.size(
        view.past + view.running[1:]
    )
