"""A summarizer that is one of the host's pipes, called inside the process."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import BaseModel

from ..report import Fallback
from .answers import Answer, chat_text, read_answer
from .errors import failure_of
from .route import Habits, Question, Route
from .transport import MOST_ANSWER_BYTES

# Set while a pipe summarizes, so that one which calls the host's chat is not filtered.
SUMMARIZING = ContextVar("summarizing", default=False)
# A pipe may block or hang, which must cost the host none of its own threads.
PIPE_THREADS = ThreadPoolExecutor(8, "context-filter-pipe")


async def in_pipe_thread(work: Callable[[], Any]) -> Any:
    return await asyncio.get_running_loop().run_in_executor(
        PIPE_THREADS, copy_context().run, work
    )


async def pieces_of(result: Any) -> AsyncIterator[Any]:
    """A pipe may give text, an object, a response, or a stream of any of these."""
    result = getattr(result, "body_iterator", result)
    if isinstance(result, AsyncIterable):
        async for piece in result:
            yield piece
    elif isinstance(result, Iterator):
        while (
            piece := await in_pipe_thread(partial(next, result, result))
        ) is not result:
            yield piece
    else:
        yield getattr(result, "body", result)


def as_wire(piece: Any) -> str:
    """As a gateway would have sent it."""
    if isinstance(piece, BaseModel):
        piece = piece.model_dump()
    if isinstance(piece, bytes):
        piece = piece.decode(errors="replace")
        return (
            piece if piece.lstrip()[:1] in "{:" or "data:" in piece else as_wire(piece)
        )
    if isinstance(piece, str) and piece.startswith("data:"):
        return f"\n{piece}\n"
    event = (
        piece if isinstance(piece, dict) else {"message": {"content": str(piece or "")}}
    )
    return f"\n{json.dumps(event, default=str)}\n"


@dataclass(frozen=True)
class PipeRoute(Route):
    """`pipe` has all its arguments but the body."""

    name = "pipe"
    pipe: Callable[..., Any] = field(repr=False)

    async def ask(self, question: Question, habits: Habits) -> Answer:
        body = self.params | {"model": self.model, "messages": question.messages}
        body |= {"stream": False, "max_tokens": question.cap}
        wire, token = "", SUMMARIZING.set(True)
        try:
            result = await in_pipe_thread(partial(self.pipe, body=body))
            async for piece in pieces_of(
                await result if inspect.isawaitable(result) else result
            ):
                wire += as_wire(piece)
                if len(wire) > MOST_ANSWER_BYTES:
                    break
        except Exception as error:
            raise failure_of(200, {}, str(error)) from None
        finally:
            SUMMARIZING.reset(token)
        if len(wire) > MOST_ANSWER_BYTES:
            raise Fallback("too_long")
        # A stream that the pipe has ended is whole, with a finish reason or without.
        return await asyncio.to_thread(read_answer, wire + as_wire(""), chat_text)
