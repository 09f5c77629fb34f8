"""Folds a transcript into a summary, adapting to what the gateway accepts."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from ..chat.tokens import CL100K
from ..report import Fallback, log
from ..routes.answers import Answer
from ..routes.errors import Overflow
from ..routes.overflow import is_quoted
from ..routes.route import GatewayQuirks, Question, Route
from ..settings.valves import Valves
from .judge import summary_text
from .prompt import INSTRUCTIONS, prompt

CALL_SECONDS, RETRY_SECONDS = 600.0, 30.0
MOST_RETRIES, MOST_SHRINKS = 2, 10
LEAST_PIECE_TOKENS, MOST_PIECE_TOKENS = 1500, 48_000
WORDY = ("cut_off", "too_long")
TIMED_OUT = (408, 504, 524)


def is_truncated(sent: str, read: int) -> bool:
    """Ollama drops what does not fit and answers 200; only its token count tells."""
    han = len(re.findall("[\u3040-\u9fff]", sent))
    fewest_possible = min(0.65 * CL100K.count(sent), len(sent) / 5.5 + 0.3 * han)
    return 900 < read < fewest_possible


def may_be_truncated(sent: str, read: int) -> bool:
    """A count that equals a usual window may mean that a little was dropped."""
    at_window = any(abs(read - 2**power) <= 8 for power in range(10, 19))
    return at_window and read < CL100K.count(sent)


def pause_after(failure: Fallback, retries: int) -> float:
    """Seconds until the next try. Raises the failure if trying again would not help."""
    wordy = failure.reason in WORDY and retries == 1
    is_servers = failure.status >= 500 or failure.status in TIMED_OUT
    passing = is_servers or failure.reason in ("rate_limited", "unreachable")
    if not (wordy or passing) or retries > MOST_RETRIES or failure.wait > RETRY_SECONDS:
        raise failure
    return 0 if wordy else failure.wait or 0.25 * retries


@dataclass
class Guess:
    """What one chat's failures suggest. No other chat goes by it."""

    window: int = 10**9
    piece: int = MOST_PIECE_TOKENS


@dataclass(frozen=True)
class Summarizer:
    """`check` raises if no more calls may be made."""

    route: Route
    quirks: GatewayQuirks
    guess: Guess
    valves: Valves
    check: Callable[[], Awaitable[object]] | None = None
    wish: str = ""

    @property
    def window(self) -> int:
        return min(self.quirks.window, self.guess.window)

    @property
    def cap(self) -> int:
        return min(self.valves.summary_max_tokens, self.window // 4)

    def question(self, summary: str, piece: str, words: int) -> Question:
        system = self.valves.summary_prompt.strip() or INSTRUCTIONS
        return Question(system, prompt(summary, piece, words, self.wish), self.cap)

    def piece(self, summary: str, material: str, most: int) -> str:
        """As much of the material as fits, ending with a turn where that is near."""
        frame = CL100K.count(self.question(summary, "", 0).text)
        room = min(most, self.guess.piece, int(self.window * 0.85) - self.cap - frame)
        piece = CL100K.start_of(material, room) if room >= 64 else ""
        if len(piece) < len(material):
            for edge in ("</past_reply>\n", "\n", " "):
                if (at := piece.rfind(edge, len(piece) // 2)) > 0:
                    return piece[: at + len(edge)]
        return piece

    async def fold(self, summary: str, material: str, words: int) -> tuple[str, int]:
        """A new summary, and how many characters of `material` it took in."""
        most, retries = MOST_PIECE_TOKENS, 0
        for _ in range(MOST_SHRINKS + MOST_RETRIES):
            piece = await asyncio.to_thread(self.piece, summary, material, most)
            if not piece:
                break
            words = min(words, max(20, self.cap // 4))
            question = self.question(summary, piece, words)
            tokens = await asyncio.to_thread(CL100K.count, question.text)
            try:
                answer = await self.call(question)
                judge = partial(self.accepted, answer, question.text, summary, piece)
                if text := await asyncio.to_thread(judge):
                    return text, len(piece)
                most = await asyncio.to_thread(CL100K.count, piece) * 4 // 5
            except Overflow as overflow:
                is_chats = is_quoted(overflow.limit, [question.user])
                stated = 0 if is_chats else overflow.limit
                self.shrink(stated, tokens + question.cap)
            except Fallback as failure:
                if failure.reason == "timeout" or failure.status in TIMED_OUT:
                    self.guess.piece = max(LEAST_PIECE_TOKENS, tokens // 2)
                words //= 2 if failure.reason in WORDY else 1
                retries += 1
                await asyncio.sleep(pause_after(failure, retries))
        # No size worked, so size was not the cause.
        self.guess.window = Guess.window
        raise Fallback("overflow")

    def shrink(self, stated: int, tried: int) -> None:
        if stated:
            self.quirks.window = min(self.quirks.window, stated)
        self.guess.window = tried * 4 // 5 if stated else tried // 2

    def accepted(
        self, answer: Answer, sent: str, summary: str, piece: str
    ) -> str | None:
        """The summary, or None if it has to be tried with less to be sure."""
        if is_truncated(sent, answer.prompt_tokens):
            self.guess.piece = answer.prompt_tokens * 2 // 3
            return None
        text = summary_text(answer, summary, piece)
        # Some servers ignore the cap.
        if CL100K.count(text) > max(2 * self.cap, 1000):
            raise Fallback("too_long")
        return None if may_be_truncated(sent, answer.prompt_tokens) else text

    async def call(self, question: Question) -> Answer:
        if self.check:
            await self.check()
        started = time.monotonic()
        seconds = max(CALL_SECONDS, 2 * self.valves.summary_timeout_seconds)
        try:
            async with asyncio.timeout(seconds):
                answer = await self.route.ask(question, self.quirks)
        except TimeoutError:
            raise Fallback("timeout") from None
        log(
            "summary_call",
            protocol=self.route.name,
            model=self.route.model,
            prompt_tokens=answer.prompt_tokens,
            completion_tokens=answer.completion_tokens,
            seconds=f"{time.monotonic() - started:.1f}",
        )
        return answer
