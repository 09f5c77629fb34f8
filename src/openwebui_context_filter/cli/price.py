"""A price per million tokens, as people type it."""

import re
from dataclasses import dataclass

from .common import Problem

CURRENCY = r"[$€£¥₹]|US\$|[A-Z]{3}"
PRICE = re.compile(
    rf"(?P<before>{CURRENCY})?\s*(?P<number>\d{{1,6}}(?:[.,]\d+)?)\s*(?P<after>{CURRENCY})?"
    r"(?:\s*(?:/|per)\s*1?\s*(?:m|mtok|million)(?: tokens)?)?",
    re.IGNORECASE,
)
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Price:
    per_million: float
    currency: str = ""

    @classmethod
    def parse(cls, typed: str) -> "Price":
        # ".50" is refused on purpose: it is what a shell leaves of an unquoted $2.50.
        match = PRICE.fullmatch(typed.strip())
        if not match:
            raise Problem(
                f"--price {typed!r} is not a price per million tokens such as 3, 0.15, "
                "2,50 or '$3' (a shell needs the quotes around $)."
            )
        number = match["number"]
        decimal = number.replace(",", ".")
        if THOUSANDS_OR_DECIMALS.fullmatch(number):
            whole = number.replace(",", "")
            raise Problem(f"--price {number} is ambiguous; write {whole} or {decimal}.")
        return cls(float(decimal), (match["before"] or match["after"] or "").upper())

    def of(self, tokens: int) -> float:
        return tokens * self.per_million / 1_000_000

    def written(self, tokens: int) -> str:
        """What the tokens cost, with more digits where cents would hide it."""
        cost = self.of(tokens)
        number = f"{cost:,.{4 if 0 < cost < 0.1 else 2}f}"
        if self.currency.isalpha():
            return f"{number} {self.currency}"
        return self.currency + number
