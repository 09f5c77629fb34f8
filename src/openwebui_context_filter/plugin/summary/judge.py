"""Whether an answer may replace turns. It is judged by what it has, in any language: the
form that was asked for, or the words that its material keeps coming back to."""

import math
import re
from collections import Counter

from ..chat.blocks import without_leading_thought
from ..chat.messages import sendable
from ..recall.index import STOP_WORDS, UNSPACED
from ..report import Fallback
from ..routes.answers import Answer
from ..routes.errors import Overflow
from ..routes.overflow import excess_in
from .prompt import CLOSING, HEADINGS, INSTRUCTIONS

GOOD_END = re.compile(
    "stop(?:_sequence)?|end(?:_turn)?|eos(?:_token)?|completed?|normal"
)
REFUSED_ENDS = ("content_filter", "error", "refusal", "safety")
THINK_TAG = r"(?:\w+:)?(?:think|thinking|analysis|reasoning|thought)"
THINK_OPEN = re.compile(rf"\s*[<\[◁]{THINK_TAG}[>\]▷]", re.IGNORECASE)
THINK_CLOSE = re.compile(rf"[<\[◁]/{THINK_TAG}[>\]▷]", re.IGNORECASE)
# Small models copy the tags of the prompt.
SUMMARY_WRAPPER = re.compile(r"<(\w{0,9}summary)>(.*)</\1>", re.DOTALL)
HEADING = re.compile(
    r"^(?:#+ +([^\n]{1,40})|[\W\d]{0,6}(\w[\w ]{1,30})\**(?:[:：]|\*\*$))", re.MULTILINE
)
MARKUP_START = re.compile(r"(?:^|[.:!。：\n])\s*(?:[<{\[]|```)")
MARKUP_END = (">", "}", "]", "```")
RECORD_TAG = re.compile(r"</?past_[\w =]+>")
# Words of four letters or more, and pairs of the letters that stand for a syllable.
SYLLABLE = rf"(?![ぁ-ん])[{UNSPACED}가-힣]"
WORDS = re.compile(
    rf"(?=({SYLLABLE}{SYLLABLE}))"
    rf"|([^\s{UNSPACED}가-힣!-/:-@\[-`{{-~\u2000-\u303f\uff00-\uffef]{{4,}})"
)
IDENTIFIER = re.compile(r"\b[a-z]++[_-]*+\d[\w-]{2,}", re.ASCII)
ANY_CHATS_WORDS = STOP_WORDS.union(re.findall(r"\w+", (INSTRUCTIONS + CLOSING).lower()))
STEM_LETTERS, KEY_STEMS = 5, 150


def without_thinking(text: str) -> str:
    """Drops a leading block of reasoning. Tags that the summary quotes stay."""
    close = THINK_CLOSE.search(text)
    if THINK_OPEN.match(text):
        return text[close.end() :] if close else ""
    # Some templates open the block themselves, and it then ends at the start of a line.
    before = text[: close.start()] if close else "."
    is_quoted = HEADING.match(before.lstrip()) or before.count("```") % 2
    if close and before[-1:] in "\n" and not is_quoted:
        return text[close.end() :]
    return without_leading_thought(text)


def words_of(text: str) -> list[str]:
    words = (pair or word for pair, word in WORDS.findall(text.lower()))
    return [word for word in words if word not in ANY_CHATS_WORDS]


def identifiers_of(text: str) -> set[str]:
    return set(IDENTIFIER.findall(text.lower()))


def headings_of(text: str) -> set[str]:
    return {"".join(groups).strip(" *:").lower() for groups in HEADING.findall(text)}


def has_the_form(text: str) -> bool:
    """Two of the headings that were asked for, or three that have been translated."""
    found = headings_of(text)
    is_translated = len(found) >= 3 and not all(map(str.isascii, found))
    return is_translated or len(found & set(map(str.lower, HEADINGS))) >= 2


def draws_on(material: str, text: str) -> bool:
    """Long material holds most words of any short text. So only its ids and its most used
    words are evidence, and the more words it has, the more must be shared. Longer words
    count more, since every language keeps its common ones short."""
    own = {
        word[:STEM_LETTERS]: min(max(len(word) - 3, 1), 5) for word in words_of(text)
    }
    used = Counter(
        word[:STEM_LETTERS] for word in words_of(RECORD_TAG.sub(" ", material))
    )
    known = dict(used.most_common(max(KEY_STEMS, 5 * len(own))))
    shared = sum(weight for stem, weight in own.items() if stem in known)
    shared += STEM_LETTERS * len(identifiers_of(text) & identifiers_of(material))
    is_likely = len(used) < KEY_STEMS / 2 or len(headings_of(text)) >= 3
    share = 1 / 6 if is_likely else 1 / 3
    return shared >= max(share * sum(own.values()), math.log2(len(used) + 2))


def is_mostly_markup(text: str) -> bool:
    start = MARKUP_START.search(text)
    return bool(start and text.endswith(MARKUP_END) and 2 * start.start() < len(text))


def summary_text(answer: Answer, earlier: str, material: str) -> str:
    text = without_thinking(answer.text).replace("\0", "").strip()
    if wrapped := SUMMARY_WRAPPER.fullmatch(text):
        text = wrapped[2].strip()
    if answer.finish in REFUSED_ENDS:
        raise Fallback("refused")
    if not GOOD_END.fullmatch(answer.finish):
        raise Fallback("cut_off")
    if not re.search(r"\w", text):
        raise Fallback("empty")
    if has_the_form(text):
        return sendable(text)
    if is_mostly_markup(text):
        raise Fallback("tool_syntax")
    has_collapsed = 10 * len(text.encode(errors="replace")) < len(earlier)
    if has_collapsed or not draws_on(f"{earlier}\n{material}", text):
        # A chat can make a model write anything, so a limit in its text is not believed.
        raise Overflow() if excess_in(text) else Fallback("unrelated")
    return sendable(text)
