"""The rough size of a whole request, for logs and status lines."""

from bisect import bisect_right
from itertools import accumulate

from .messages import Message
from .tokens import BLOCK, contents, estimate

MOST_SPOTS = 32


class Tally:
    """Taken a few messages at a time. Tokens come from samples at evenly spread spots,
    which move apart as the text grows."""

    def __init__(self) -> None:
        self.characters = self.fixed = self.results = 0
        self.stride = 32
        self.spots: list[tuple[list[str], int]] = []  # texts, and a place in them

    def add(self, messages: list[Message]) -> list[str]:
        """Returns what was said and done in them."""
        said, aside, fixed = contents(messages)
        texts, start = said + aside if aside else said, self.characters
        self.fixed += fixed
        self.characters = end = start + sum(map(len, texts))
        if end > len(self.spots) * self.stride:
            while end > MOST_SPOTS * self.stride:
                self.spots, self.stride = self.spots[::2], 2 * self.stride
            places = range(len(self.spots) * self.stride, end, self.stride)
            self.spots += [(texts, place - start) for place in places]
        return said

    def tokens(self) -> int:
        samples, measured = [], None
        for texts, place in self.spots[:: 4 if self.characters < BLOCK else 1]:
            if texts is not measured:
                measured, starts = texts, list(accumulate(map(len, texts), initial=0))
            index = bisect_right(starts, place) - 1
            place -= starts[index]
            samples.append(texts[index][place : place + 96])
        sample = "".join(samples)
        return self.fixed + estimate(sample) * self.characters // max(1, len(sample))
