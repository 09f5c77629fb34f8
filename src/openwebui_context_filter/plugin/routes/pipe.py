"""A summarizer that is one of the host's pipes, called inside the process."""

import asyncio
import inspect
import json
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from ..report import Fallback
from .answers import Answer, chat_text, read_answer
from .errors import failure_of
from .route import GatewayQuirks, Question, Route
from .transport import MOST_ANSWER_BYTES

# Set while a pipe summarizes, so that one which calls the host's chat is not filtered.
SUMMARIZING = ContextVar("summarizing", default=False)
# A pipe may block or hang, which must cost the host none of its own threads.
PIPE_THREADS = ThreadPoolExecutor(8, "context-filter-pipe")
# Many pipes catch their own failure and end with this, even halfway through an answer.
PIPE_ERROR = re.compile(r"\s*Error: \S")
RESPONSE_START = re.compile(r"\s*(?:[{:]|data:|event:|id:)")


async def in_pipe_thread(work: Callable[[], Any]) -> Any:
    return await asyncio.get_running_loop().run_in_executor(
        PIPE_THREADS, copy_context().run, work
    )


async def pieces_of(result: Any) -> AsyncIterator[Any]:
    """A pipe may give text, an object, a response, or a stream of any of these."""
    result = await result if inspect.isawaitable(result) else result
    if hasattr(result, "body_iterator"):
        async for chunk in result.body_iterator:
            yield chunk.encode() if isinstance(chunk, str) else chunk
    elif isinstance(result, AsyncIterable):
        async for piece in result:
            yield piece
    elif isinstance(result, Iterator):
        while (
            piece := await in_pipe_thread(partial(next, result, result))
        ) is not result:
            yield piece
    else:
        yield getattr(result, "body", result)


def as_event(piece: Any) -> str:
    if isinstance(piece, BaseModel):
        piece = piece.model_dump()
    if isinstance(piece, str) and piece.startswith("data:"):
        return piece
    if not isinstance(piece, dict):
        piece = {"message": {"content": str(piece or "")}}
    return json.dumps(piece, default=str)


def joined_chunks(chunks: Iterable[bytes]) -> str:
    """They may be cut anywhere, even inside a letter, or be lines without their ends."""
    data = b"".join(b"\n" * chunk.startswith(b"data:") + chunk for chunk in chunks)
    text = data.decode(errors="replace")
    return text if RESPONSE_START.match(text) else as_event(text)


def as_wire(pieces: list[Any]) -> str:
    """As a gateway would have sent them. A stream that the pipe has ended is whole, with
    a finish reason or without, so a whole and empty message closes it."""
    lines: list[str] = []
    for are_bytes, run in groupby(pieces, lambda p: isinstance(p, bytes)):
        alike = list(run)
        lines += [joined_chunks(alike)] if are_bytes else map(as_event, alike)
    return "\n".join([*lines, as_event("")])


@dataclass(frozen=True)
class PipeRoute(Route):
    """`pipe` has all its arguments but the body."""

    name = "pipe"
    pipe: Callable[..., Any] = field(repr=False)

    async def ask(self, question: Question, quirks: GatewayQuirks) -> Answer:
        body = self.params | {"model": self.model, "messages": question.messages}
        body |= {"stream": False, "max_tokens": question.cap}
        pieces, size, token = [], 0, SUMMARIZING.set(True)
        try:
            result = await in_pipe_thread(partial(self.pipe, body=body))
            async for piece in pieces_of(result):
                pieces.append(piece)
                if (size := size + len(repr(piece))) > MOST_ANSWER_BYTES:
                    break
        except Exception as error:
            raise failure_of(200, {}, str(error)) from None
        finally:
            SUMMARIZING.reset(token)
        if size > MOST_ANSWER_BYTES:
            raise Fallback("too_long")
        if pieces and PIPE_ERROR.match(last := str(pieces[-1])):
            raise failure_of(200, {}, last)
        return await asyncio.to_thread(lambda: read_answer(as_wire(pieces), chat_text))
