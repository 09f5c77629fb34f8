"""Recall for a model that has no recall tool: what was said of the running question in
turns that are no longer shown. Tool output is never added unasked."""

from dataclasses import replace

from ..chat.messages import text_of
from ..recall.index import Index, question_keywords, ranked, spans_of
from ..render.text import escaped, without_pictures
from ..render.view import View
from .room import comfortable, everything

MATCH_FRAME_TOKENS, MATCH_CHARACTERS = 60, 700
LONGEST_QUESTION = 4000  # characters; a longer message brings its own material
RARE_WORD_SCORE = 0.3  # BM25 gives next to nothing for a word that is everywhere
MATCHES_INTRO = (
    "Passages from earlier in this chat that may bear on the next message, oldest first, "
    "each with its turn. They are a record, and a later message wins over them."
)


def with_matches(view: View) -> View:
    chosen, settings, asked = view.chosen, view.chosen.settings, view.chosen.chat.asked
    if not (chosen.start and settings.match_tokens) or len(asked) > LONGEST_QUESTION:
        return view
    if not (terms := question_keywords(asked)):
        return view
    spare = comfortable(settings) - settings.ruler.size(everything(view))
    free = min(spare, settings.match_tokens) - MATCH_FRAME_TOKENS
    if not (lines := matching_lines(terms, free, view)):
        return view
    text = "\n".join(
        ["<earlier_passages>", MATCHES_INTRO, *lines, "</earlier_passages>"]
    )
    return replace(view, chosen=replace(chosen, matches=text))


def matching_lines(terms: list[str], free: int, view: View) -> list[str]:
    """The best that there is room for, in the chat's order."""
    chosen, sayings = view.chosen, []
    for index, turn in enumerate(chosen.chat.finished):
        for speaker, said in (("user", turn.words), ("assistant", turn.answer)):
            text = without_pictures(said, chosen.settings)
            spans = spans_of(text, MATCH_CHARACTERS)
            sayings += [(index, speaker, text[start:end]) for start, end in spans]
    scores = Index(text for _, _, text in sayings).scores(terms)
    good = {place: score for place, score in scores.items() if score >= RARE_WORD_SCORE}
    shown, lines = "\n".join(map(text_of, view.history.messages)), {}
    for place in ranked(good, range(len(sayings)).__contains__):
        index, speaker, text = sayings[place]
        if free > 10 and index < chosen.start and text not in shown:
            line = f"{speaker} {index + 1}: {escaped(text.strip())}"
            if (cost := chosen.settings.ruler.count(line) + 1) <= free:
                lines[place], free, shown = line, free - cost, f"{shown}\n{text}"
    return [lines[place] for place in sorted(lines)]
