"""Folds a transcript into a summary, adapting to what the gateway accepts."""

import asyncio
import re
import time
from dataclasses import dataclass

from .answers import Answer, Overflow, failure_of, read_answer, summary_text
from .messages import Message
from .prompt import prompt
from .report import Fallback, log
from .tokens import count, fitting
from .transport import Endpoint, post
from .valves import Valves

CALL_SECONDS = 600.0
RETRY_SECONDS = 30.0
MOST_RETRIES, MOST_SHRINKS = 2, 10
LEAST_PIECE_TOKENS, MOST_PIECE_TOKENS = 1500, 48_000
WORDY = ("cut_off", "too_long")


@dataclass
class Habits:
    """What a gateway's refusals have taught."""

    window: int
    piece: int = MOST_PIECE_TOKENS
    cap_name: str = "max_tokens"
    stream: bool = False

    def learn(self, body: str) -> bool:
        """Whether a refusal names a parameter that can be sent another way."""
        if self.cap_name == "max_tokens" and "max_completion_tokens" in body:
            self.cap_name = "max_completion_tokens"
        elif self.cap_name and re.search("nsupported.{0,20}max_output_tokens", body):
            self.cap_name = ""
        elif not self.stream and re.search(
            "(?i)stream.{0,20}(must be|only|true)", body
        ):
            self.stream = True
        else:
            return False
        return True


def truncated(sent: str, read: int) -> bool:
    """Ollama drops what does not fit and answers 200; only its token count tells."""
    han = len(re.findall("[\u3040-\u9fff]", sent))
    fewest = min(0.65 * count(sent), len(sent) / 5.5 + 0.3 * han)  # by any tokenizer
    return 900 < read < fewest


def maybe_truncated(sent: str, read: int) -> bool:
    """A slight truncation shows only as a count that is a window's size. So does chance."""
    at_window = any(abs(read - 2**power) <= 8 for power in range(10, 19))
    return at_window and read < count(sent)


def pause_after(failure: Fallback, retries: int) -> float:
    """Seconds until the next try. Raises the failure if trying again would not help."""
    wordy = failure.reason in WORDY and retries == 1
    passing = failure.reason in ("rate_limited", "unreachable") or failure.status >= 500
    if not (wordy or passing) or retries > MOST_RETRIES or failure.wait > RETRY_SECONDS:
        raise failure
    return 0 if wordy else failure.wait or 0.25 * retries


class Summarizer:
    """One job's calls to one endpoint."""

    def __init__(self, endpoint: Endpoint, habits: Habits, valves: Valves) -> None:
        self.endpoint, self.habits, self.valves = endpoint, habits, valves

    @property
    def cap(self) -> int:
        return min(self.valves.summary_max_tokens, self.habits.window // 4)

    def piece(self, summary: str, material: str, most: int) -> str:
        """As much of the material as fits, ending with a turn where that is near."""
        frame = count("".join(prompt(self.valves.summary_prompt, summary, "", 0)))
        room = min(most, int(self.habits.window * 0.85) - self.cap - frame)
        piece = fitting(material, room) if room >= 64 else ""
        if len(piece) < len(material):
            for edge in ("</past_reply>\n", "\n", " "):
                if (at := piece.rfind(edge, len(piece) // 2)) > 0:
                    return piece[: at + len(edge)]
        return piece

    async def fold(self, summary: str, material: str) -> tuple[str, int]:
        """A new summary, and how many characters of `material` it took in."""
        habits, most, retries, words = self.habits, self.habits.piece, 0, 400
        for _ in range(MOST_SHRINKS + MOST_RETRIES):
            piece = await asyncio.to_thread(self.piece, summary, material, most)
            if not piece:
                break
            words = min(words, max(20, self.cap // 5))
            texts = prompt(self.valves.summary_prompt, summary, piece, words)
            tokens = await asyncio.to_thread(count, "".join(texts))
            try:
                answer = await self.call(*texts)
                if text := await asyncio.to_thread(self.accepted, answer, texts):
                    return text, len(piece)
                most = await asyncio.to_thread(count, piece) * 4 // 5
            except Overflow as overflow:
                tried = tokens + self.cap
                told = overflow.limit if overflow.limit >= 512 else tried // 2
                habits.window = min(told, tried * 4 // 5)
            except Fallback as failure:
                if (
                    failure.reason == "timeout"
                ):  # so that a slow model gets on next time
                    habits.piece = min(most, max(LEAST_PIECE_TOKENS, tokens // 2))
                if failure.reason in WORDY:
                    words //= 2
                retries += 1
                await asyncio.sleep(pause_after(failure, retries))
        # No size worked, so the refusals say nothing that other chats should go by.
        habits.window = self.endpoint.window
        raise Fallback("overflow")

    def accepted(self, answer: Answer, texts: tuple[str, str]) -> str | None:
        """The summary, or None if it has to be tried with less to be sure."""
        if truncated("".join(texts), answer.prompt_tokens):
            raise Overflow(answer.prompt_tokens * 3 // 2)
        text = summary_text(answer)
        # Some servers ignore the cap.
        if count(text) > max(2 * self.cap, 1000):
            raise Fallback("too_long")
        return None if maybe_truncated("".join(texts), answer.prompt_tokens) else text

    def payload(self, system: str, user: str) -> Message:
        """No `user` (agent gateways keep a session for it), tools or temperature."""
        endpoint, habits = self.endpoint, self.habits
        asked = {"role": "user", "content": user}
        payload: Message = {"model": endpoint.model, "stream": habits.stream}
        if endpoint.protocol == "responses":
            cap = {"max_output_tokens": self.cap} if habits.cap_name else {}
            texts = {"instructions": system, "input": [asked]}
            return payload | cap | texts | {"store": False}
        payload["messages"] = [{"role": "system", "content": system}, asked]
        if endpoint.protocol == "ollama":
            return payload | {"options": endpoint.options | {"num_predict": self.cap}}
        return payload | {habits.cap_name: self.cap}

    async def call(self, system: str, user: str) -> Answer:
        endpoint, started = self.endpoint, time.monotonic()
        seconds = max(CALL_SECONDS, 2 * self.valves.summary_timeout_seconds)
        response, body = await post(endpoint, self.payload(system, user), seconds)
        while response.status_code in (400, 422):
            too_large = isinstance(failure_of(400, {}, body), Overflow)
            if too_large or not self.habits.learn(body):
                break
            response, body = await post(endpoint, self.payload(system, user), seconds)
        if not response.is_success:
            raise failure_of(response.status_code, response.headers, body)
        try:
            answer = await asyncio.to_thread(read_answer, body, endpoint.protocol)
        except (AttributeError, TypeError, RecursionError):
            raise Fallback("unreadable") from None
        log(
            "summary_call",
            protocol=endpoint.protocol,
            model=endpoint.model,
            prompt_tokens=answer.prompt_tokens,
            completion_tokens=answer.completion_tokens,
            seconds=f"{time.monotonic() - started:.1f}",
        )
        return answer
