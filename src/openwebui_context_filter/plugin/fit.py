"""Fit: what to give up when a request would not fit the model's window.

Every cut is a function of the messages and the room alone and lies on a coarse grid, so
later rounds repeat it exactly and the provider's cache holds between steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .messages import (
    TOOL_IMAGES,
    Message,
    framed,
    is_tool_images,
    media_of,
    text_of,
    text_part,
    with_text,
)
from .notes import tool_note
from .tokens import IMAGE_TOKENS, count, exceeds, fitting, has_reasoning, size, weight
from .turns import Call, Round, calls_of, flat, mended, ref_of, with_calls

RUNNING_REF = "current"
MARKER_TOKENS = 50
NOTE_TOKENS = 400


def shares(sizes: list[int], total: int) -> int:
    """The largest cap under which the sizes add up to at most `total`."""
    for index, smallest in enumerate(sorted(sizes)):
        if smallest * (len(sizes) - index) > total:
            return total // (len(sizes) - index)
        total -= smallest
    return max(sizes, default=0)


def first_kept(
    weights: list[int], size_at: Callable[[int], int], limit: int, step: int
) -> int:
    """The first group on the grid from which the rest is within `limit`."""
    start, used = len(weights), 0
    while start and (used := used + size_at(start - 1)) <= limit:
        start -= 1
    cells = [total // max(1, step) for total in accumulate(weights, initial=0)]
    # The newest group stays if it fits, wherever the grid lies.
    while 0 < start < len(weights) - 1 and cells[start] == cells[start - 1]:
        start += 1
    return start


def newest_images(message: Message, room: int) -> list[Message]:
    """The host gathers all of a turn's images in one message. They get half the room."""
    images, most = media_of(message), (room + 1) // 2
    if len(images) <= most:
        return [message]
    note = text_part(f"{TOOL_IMAGES} Older ones are left out to fit the context.")
    return [message | {"content": [note, *images[-most:]]}] if most > 0 else []


class Cut(NamedTuple):
    rounds: list[Round]
    note: str  # of the lost calls, if no result carries it
    spare: int  # tokens that can follow before the next cut


@dataclass
class Fitter:
    """`room` is what the window leaves for the history and the running turn's rounds.
    `named` collects the texts that markers point to; it is None where there is no recall.
    """

    window: int
    room: int
    named: dict[str, str] | None

    def marker(self, text: str, what: str, offset: int = 0) -> str:
        where = ""
        if self.named is not None:
            self.named[ref := ref_of(text)] = text
            where = f" ref={ref}" + (f" offset={offset}" if offset else "")
        return f"[{what} left out to fit the context{where}]"

    def clip(self, text: str, tokens: int) -> str:
        """Keeps the head and the tail."""
        if count(text, tokens) <= tokens:
            return text
        tokens -= MARKER_TOKENS
        head = fitting(text, tokens * 2 // 3)
        tail = fitting(text[len(head) :], tokens // 3, from_end=True)
        what = f"{len(text) - len(head) - len(tail)} characters"
        return f"{head}\n{self.marker(text, what, len(head))}\n{tail}".strip()

    def squeeze(self, messages: list[Message], tokens: int) -> list[Message]:
        """Cuts the middle out of the longest texts until all are within `tokens`."""
        texts = [text_of(message) for message in messages]
        spare = tokens - size([with_text(message, "") for message in messages], tokens)
        sizes = [min(count(text, tokens), tokens + 1) for text in texts]
        cap = max(MARKER_TOKENS, shares(sizes, spare))
        return [
            with_text(message, self.clip(text, cap)) if used > cap else message
            for message, text, used in zip(messages, texts, sizes)
        ]

    def allowance(self, running: int) -> int:
        """The history yields to the running turn, down to a share that is worth more than
        old tool results are."""
        share = min(self.window // 3, self.room // 2)
        return max(share, self.room - running)

    def history(self, turns: list[list[Message]], limit: int) -> list[list[Message]]:
        """The newest turns that are within `limit`."""
        if not exceeds(flat(turns), limit):
            return turns
        cap = min(self.window // 6, limit // 2)

        def shown(turn: list[Message]) -> list[Message]:
            return self.squeeze(turn, cap) if exceeds(turn, limit) else turn

        weights = [min(weight(turn), self.window // 3) for turn in turns]
        step = self.window // 3 if limit > self.window // 3 else self.window // 6
        start = first_kept(weights, lambda i: size(shown(turns[i]), limit), limit, step)
        return [shown(turn) for turn in turns[start:]]

    def shrink(self, round_: Round, limit: int) -> Round:
        """A round that is too large by itself. A call keeps its arguments whole or goes."""
        first = round_[0]
        spare = limit - size([first | {"content": "", "tool_calls": None}], limit)
        spare -= 2 * MARKER_TOKENS
        sent, kept = first.get("tool_calls") or [], set()
        # The first call may carry the round's signature; after it, the newest matter most.
        for call in sent[:1] + sent[:0:-1]:
            cost = size(
                [{"role": "assistant", "content": "", "tool_calls": [call]}], limit
            )
            if cost + MARKER_TOKENS <= spare:
                spare -= cost + MARKER_TOKENS
                kept.add(id(call))
        round_ = with_calls(round_, [call for call in sent if id(call) in kept])
        if round_ and is_tool_images(round_[-1]):
            spare -= MARKER_TOKENS
            round_ = round_[:-1] + newest_images(round_[-1], spare // IMAGE_TOKENS)
        bare = size([with_text(message, "") for message in round_], limit)
        # Half of what is free, so that the next rounds have room without another cut.
        squeezed = self.squeeze(round_, (limit + bare) // 2)
        return [] if exceeds(squeezed, limit) else squeezed

    def cleared(self, round_: Round) -> Round:
        """The calls without their results: the form that models do not imitate."""
        messages, images = round_[:1], round_[-1]["role"] == "user"
        for message in round_[1:]:
            if message["role"] != "user":
                text = text_of(message)
                stub = (
                    self.marker(text, "Result") if images or len(text) > 100 else text
                )
                messages.append(message | {"content": stub})
        return messages

    def outline(self, rounds: list[Round], limit: int) -> dict[int, Round]:
        """The newest rounds, cleared, that are within `limit`. An opening round with
        reasoning comes first, since providers look for it there."""
        order = list(reversed(range(len(rounds))))
        if rounds and has_reasoning(rounds[0][0]):
            order.insert(0, order.pop())
        kept = {}
        for index in order:
            if limit < MARKER_TOKENS:
                break
            round_ = self.cleared(rounds[index])
            if (cost := size(round_, limit)) <= limit:
                kept[index] = round_
                limit -= cost
        return kept

    def running(self, rounds: list[Round], weights: list[int], limit: int) -> Cut:
        """The newest rounds whole, behind an outline of those before them."""
        outline_limit = min(limit // 8, 2000)
        limit -= outline_limit + NOTE_TOKENS
        shown: dict[int, Round] = {}

        def size_at(index: int) -> int:
            shown[index] = rounds[index]
            if (tokens := size(rounds[index], limit)) <= limit:
                return tokens
            shown[index] = self.shrink(rounds[index], limit)
            return size(shown[index])

        # A turn that has overflowed is a long one, and each round pays for all that stays.
        most = min(limit * 3 // 4, self.window // 2)
        ceiling = max(most, size_at(len(rounds) - 1))
        weights = [w if w <= limit else limit // 2 for w in weights]
        start = first_kept(weights, size_at, ceiling, most * 5 // 6)
        newest = {index: shown[index] for index in range(start, len(rounds))}
        kept = self.outline(rounds[:start], outline_limit) | newest
        left = mended(kept[index] for index in sorted(kept))
        note = self.lost(rounds, kept)
        if note and left and len(left[0]) > 1:
            first, result, *rest = left[0]
            left[0], note = [first, framed(result, note), *rest], ""
        return Cut(left, note, most - size(flat(newest.values())))

    def lost(self, rounds: list[Round], kept: dict[int, Round]) -> str:
        """A note of the calls that went."""
        lost: list[Call] = []
        for index, round_ in enumerate(rounds):
            stays = (kept.get(index) or [{}])[0].get("tool_calls") or []
            if stays is not (sent := round_[0].get("tool_calls") or []):
                ids = set(map(id, stays))
                lost += [c for c, s in zip(calls_of(round_), sent) if id(s) not in ids]
        if not lost:
            return ""
        note = "These calls of this turn ran and were left out to fit the context: "
        note += tool_note(lost, "" if self.named is None else RUNNING_REF)
        return fitting(note, NOTE_TOKENS - 10)
