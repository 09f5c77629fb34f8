"""The table of what stays. System text and the running message are never cut."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..chat.messages import Message, flat, media_of, text_of
from ..render.text import MARKER_TOKENS, NO_REPLY, fair_cap, with_images_within
from ..render.view import View, as_message, render
from ..select.pins import PINNED_SHARE, pin_sizes, shrink_pins
from ..select.select import WORDS_SHARE
from ..select.selection import Selection
from .documents import document_messages, shrink_documents
from .history import (
    history_size,
    shrink_history,
    shrink_traffic,
    traffic_size,
    words_size,
)
from .loop import last_remark, older_size, shrink_older
from .newest import newest_messages, newest_round, shrink_newest
from .room import as_counted, everything, room_beside
from .tools import shrink_tools

Size = Callable[[Selection], int]
STEP_SHARE = 1 / 16  # of the room: a shared grant moves in steps, so that a cut holds


class Claim(NamedTuple):
    name: str
    wants: Size
    shrink: Callable[[Selection, int], Selection]
    cap: float = 1  # of the window, once it has to be cut
    least: int = 0  # tokens that it keeps whatever ranks above it


def size_of(messages: Callable[[Selection], list[Message]]) -> Size:
    return lambda c: c.settings.ruler.size(messages(c), c.settings.window.tokens)


def pins_size(chosen: Selection) -> int:
    return sum(pin_sizes(chosen).values())


def shrink_words(chosen: Selection, grant: int) -> Selection:
    return replace(chosen, word_tokens=grant)


def shrink_images(chosen: Selection, grant: int) -> Selection:
    question = with_images_within(chosen.question, grant, chosen.settings)
    return replace(chosen, question=question)


images_size = size_of(lambda chosen: [{"content": media_of(chosen.question)}])
IMAGES = Claim("the question's images", images_size, shrink_images, 2 / 3)
# An oversized result gets under half the window, so later rounds need no new cut.
NEWEST = Claim(
    "newest results and exchange", size_of(newest_messages), shrink_newest, 0.4
)
TOOLS = Claim(
    "tool specs", size_of(lambda c: [as_message(c.tools)]), shrink_tools, 0.25, 400
)
PINS = Claim("pins", pins_size, shrink_pins, PINNED_SHARE)
WORDS_SAID = Claim("the user's words", words_size, shrink_words, WORDS_SHARE)
HISTORY = Claim("summary and replies", history_size, shrink_history, least=80)
DOCUMENTS = Claim("documents", size_of(document_messages), shrink_documents, 2 / 3, 400)
OLDER = Claim("older rounds", older_size, shrink_older, least=80)
TRAFFIC = Claim("old tool traffic", traffic_size, shrink_traffic)
# The most needed first. Those in one row share what the rows above have left.
CLAIMS = (
    (NEWEST, IMAGES),
    (TOOLS,),
    (PINS,),
    (WORDS_SAID,),
    (HISTORY, DOCUMENTS, OLDER),
    (TRAFFIC,),
)


def never_cut(chosen: Selection) -> list[Message]:
    """An assumed window may be far too small, so it cuts no document."""
    chat, settings, remark = chosen.chat, chosen.settings, last_remark(chosen)
    tags = (source for source in chat.context.sources if not source.body)
    template = chat.context._replace(sources=tuple(tags)).text
    fixed = [*chat.head, {"content": template}, {"content": text_of(chosen.question)}]
    fixed += [NO_REPLY, remark] if remark else []
    fixed += [] if settings.window.cuts_documents else document_messages(chosen)
    return as_counted(fixed, [], settings)


def grants_for(
    wants: dict[Claim, int], free: int, room: int, chosen: Selection
) -> dict[Claim, int]:
    """Each gets what it wants, or an equal share. The newest round counts towards the older
    ones' share, or its size would move the others' cuts in every round."""
    newest = size_of(newest_round)(chosen) if OLDER in wants else 0
    others = {claim: want for claim, want in wants.items() if claim is not OLDER}
    share = fair_cap([*others.values(), wants.get(OLDER, 0) + newest], free + newest)
    share = share if share >= newest else fair_cap(list(others.values()), free)
    step = max(1, int(room * STEP_SHARE))
    stepped = share - share % step if OLDER in wants and share > step else share
    grants = {}
    for claim, want in others.items():
        cap = int(claim.cap * chosen.settings.window.tokens)
        grants[claim] = want if want <= share else cap if cap <= share else stepped
    if OLDER in wants:
        grants[OLDER] = min(wants[OLDER], free - sum(grants.values()))
    return grants


def fit(chosen: Selection) -> Selection:
    """Shares out the room from the top of the table. Each claim shrinks at most once."""
    window = chosen.settings.window
    free = room = room_beside(never_cut(chosen), chosen.settings)
    least = {
        c: min(c.least, c.wants(chosen), room // 8) for c in flat(CLAIMS) if c.least
    }
    for row in CLAIMS:
        wants = {
            c: c.wants(chosen)
            for c in row
            if c is not DOCUMENTS or window.cuts_documents
        }
        least = {claim: tokens for claim, tokens in least.items() if claim not in row}
        left = max(0, free - sum(least.values()))
        if chosen.is_cut and TRAFFIC in row:
            left = 0
        for claim, grant in grants_for(wants, left, room, chosen).items():
            if grant < wants[claim]:
                chosen = replace(claim.shrink(chosen, grant), is_cut=True)
            free -= grant
    return chosen


def if_it_helps(cut: View, whole: View) -> View:
    """A cut must end within the window, and save more than its markers cost."""
    settings = whole.chosen.settings
    ruler, window = settings.lenient_ruler, settings.window.tokens
    after = ruler.size(everything(cut), window)
    if ruler.within(everything(whole), min(window, after + MARKER_TOKENS)):
        return whole
    return cut if after <= window else render(replace(whole.chosen, is_too_large=True))
