"""Summarizers that are called over HTTP, straight at their gateway."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any

from ..chat.messages import Message
from .answers import Answer, chat_text, read_answer, responses_text
from .errors import Overflow, failure_of
from .route import GatewayQuirks, Question, Route
from .transport import Address, fetch

STREAM_ONLY = re.compile("stream.{0,20}(must be|only|true)", re.IGNORECASE)


def adapted(quirks: GatewayQuirks, refusal: str) -> bool:
    """Whether the refusal names a parameter that can be sent another way."""
    if isinstance(failure_of(400, {}, refusal), Overflow):
        return False
    if quirks.cap_name == "max_tokens" and "max_completion_tokens" in refusal:
        quirks.cap_name = "max_completion_tokens"
    elif quirks.cap_name and re.search("nsupported.{0,20}max_output_tokens", refusal):
        quirks.cap_name = ""
    elif not quirks.stream and STREAM_ONLY.search(refusal):
        quirks.stream = True
    else:
        return False
    return True


@dataclass(frozen=True)
class ChatRoute(Route):
    name = "chat_completions"
    address: Address

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, self.address.url

    def payload(self, question: Question, quirks: GatewayQuirks) -> Message:
        return {"messages": question.messages, quirks.cap_name: question.cap}

    def text(self, events: list[Any]) -> tuple[str, str]:
        return chat_text(events)

    async def ask(self, question: Question, quirks: GatewayQuirks) -> Answer:
        while True:
            common = self.params | {"model": self.model, "stream": quirks.stream}
            payload = common | self.payload(question, quirks)
            response, body = await fetch(self.address, payload)
            if response.is_success:
                return await asyncio.to_thread(read_answer, body, self.text)
            if response.status_code not in (400, 422) or not adapted(quirks, body):
                raise failure_of(
                    response.status_code, response.headers, body, question.cap
                )


class ResponsesRoute(ChatRoute):
    name = "responses"

    def payload(self, question: Question, quirks: GatewayQuirks) -> Message:
        cap = {"max_output_tokens": question.cap} if quirks.cap_name else {}
        texts = {"instructions": question.system, "input": question.messages[1:]}
        return texts | {"store": False} | cap

    def text(self, events: list[Any]) -> tuple[str, str]:
        return responses_text(events)


class OllamaRoute(ChatRoute):
    name = "ollama"

    def payload(self, question: Question, quirks: GatewayQuirks) -> Message:
        options = self.params.get("options", {}) | {"num_predict": question.cap}
        return {"messages": question.messages, "options": options}
