"""Pipes, and the model that is answering, as the summarizer."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from harness.gateway import completion, stream
from tests.answers import GOOD, delta, summary_in
from tests.chats import talk, user
from tests.fake_host import HOSTS

pytest_plugins = ["tests.fake_host"]
HALVES = GOOD[:9], GOOD[9:]
WIRE = stream(delta(HALVES[0]), delta(HALVES[1], "stop"))
RUSSIAN = "Goal: база данных.\nDecisions: пользователь выбрал PostgreSQL."


class Completion(BaseModel):
    choices: list


async def each(*pieces):
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
        yield piece


def streaming_response(*chunks):
    return SimpleNamespace(body_iterator=each(*chunks))


def in_chunks(text, size):
    data = text.encode()
    return [data[at : at + size] for at in range(0, len(data), size)]


def fails():
    raise RuntimeError("sk-secret")


SHAPES = {
    "text": lambda: GOOD,
    "dict": lambda: completion(GOOD),
    "model": lambda: Completion(**completion(GOOD)),
    "generator": lambda: (half for half in HALVES),
    "generator of lines": lambda: iter(WIRE.encode().splitlines()),
    "generator with a comment": lambda: iter([b": ping", *WIRE.encode().splitlines()]),
    "async generator": lambda: each(*HALVES),
    "async generator of chunks": lambda: each(*map(delta, HALVES)),
    "with an event": lambda: each({"event": {"type": "status"}}, *HALVES),
    "with thinking": lambda: each("<think>", "hm", "</think>", *HALVES),
    "streaming response": lambda: streaming_response(*WIRE.splitlines(keepends=True)),
    "streaming response of bytes": lambda: streaming_response(WIRE.encode()),
    "streaming response cut anywhere": lambda: streaming_response(*in_chunks(WIRE, 7)),
    "JSON response": lambda: SimpleNamespace(
        body=json.dumps(completion(GOOD)).encode()
    ),
}
FAILURES = {
    "error text": (lambda: "Error: 401 sk-secret", "gateway_error"),
    "error dict": (lambda: {"error": {"detail": "sk-secret"}}, "gateway_error"),
    "exception": (fails, "gateway_error"),
    "exception in a stream": (
        lambda: each(GOOD, OSError("sk-secret")),
        "gateway_error",
    ),
    "error text after a start": (
        lambda: each("The user ", "Error: sk-secret"),
        "gateway_error",
    ),
    "nothing": (lambda: None, "empty"),
    "cut off": (lambda: each(delta(GOOD, "length")), "cut_off"),
    "tool call": (lambda: completion({"tool_calls": [{"id": "a"}]}), "tool_syntax"),
}


async def asked(fake_host, pipe, version=HOSTS[-1], **valves):
    host = fake_host(version, summary_model="piped.model", **valves)
    host.add_pipe(pipe)
    return await host.chat(talk(11)).ask()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
async def test_a_pipe_summarizes_whatever_it_returns(fake_host, shape, is_async):
    async def pipe(body):
        return SHAPES[shape]()

    seen = await asked(fake_host, pipe if is_async else lambda body: SHAPES[shape]())
    assert summary_in(seen.messages) == GOOD


async def test_a_letter_that_is_split_between_chunks_stays_whole(fake_host):
    wire = f"data: {json.dumps(delta(RUSSIAN, 'stop'), ensure_ascii=False)}\n\n"
    seen = await asked(fake_host, lambda body: streaming_response(*in_chunks(wire, 7)))
    assert summary_in(seen.messages) == RUSSIAN


@pytest.mark.parametrize("kind", FAILURES)
async def test_a_pipes_failure_is_named_and_never_quoted(fake_host, caplog, kind):
    answer, reason = FAILURES[kind]
    seen = await asked(fake_host, lambda body: answer())
    assert seen.messages == [*talk(11), user()]
    assert f"compress_failed | reason={reason} " in caplog.text
    assert "sk-secret" not in caplog.text + str(seen.events)


@pytest.mark.parametrize("blocks", [False, True], ids=["awaits", "blocks"])
async def test_a_pipe_that_hangs_holds_neither_the_reply_nor_the_host(
    cf, fake_host, caplog, monkeypatch, blocks
):
    monkeypatch.setattr(cf, "CALL_SECONDS", 0.2)
    release = threading.Event()
    pipe = (lambda body: release.wait(60)) if blocks else lambda body: asyncio.sleep(60)
    seen = await asked(fake_host, pipe, summary_timeout_seconds=0)
    release.set()
    assert seen.messages == [*talk(11), user()]
    assert caplog.text.count("compress_failed | reason=timeout") == 2


@pytest.mark.parametrize("version", HOSTS)
async def test_a_pipe_gets_no_tools_and_cannot_reach_the_chat(fake_host, version):
    given = {}

    async def pipe(
        body,
        __user__,
        __event_emitter__,
        __metadata__,
        __tools__,
        __request__,
        __chat_id__,
    ):
        await __event_emitter__({"type": "message", "data": {"content": "LEAK"}})
        given.update(body=body, user=__user__, tools=__tools__)
        given["chat"] = __metadata__, __chat_id__, __request__.scope["state"]
        return GOOD

    seen = await asked(fake_host, pipe, version)
    assert summary_in(seen.messages) == GOOD
    assert "LEAK" not in str(seen.events)
    assert set(given["body"]) == {"model", "messages", "stream", "max_tokens"}
    assert (given["user"]["id"], given["tools"]) == ("user-1", {})
    assert "chat-1" not in str(given["chat"])


async def test_a_pipe_that_calls_the_hosts_chat_does_not_come_back_into_the_filter(
    fake_host,
):
    host, inner = fake_host(summary_model="piped.model"), []
    came = [*talk(25, start=50), user()]

    async def pipe(body):
        inner.append(await host.worker.inlet({"model": "chat", "messages": came}))
        return GOOD

    host.add_pipe(pipe)
    assert summary_in((await host.chat(talk(11)).ask()).messages) == GOOD
    assert [body["messages"] for body in inner] == [came]
    assert summary_in((await host.chat(talk(11)).ask()).messages) == GOOD


@pytest.mark.parametrize("version", HOSTS)
@pytest.mark.parametrize("typed", ["same", " Same "])
async def test_same_means_the_model_that_is_answering_by_its_own_route(
    fake_host, gateway, version, typed
):
    host = fake_host(version, summary_model=typed)
    host.add_pipe(lambda body: f"{GOOD} By {body['model']}.")
    host.add_model("helper", info={"base_model_id": "piped.model"})
    for model in ("piped.model", "helper"):
        seen = await host.chat(talk(11)).ask(model=model)
        assert summary_in(seen.messages) == f"{GOOD} By piped.model."
    seen = await host.chat(talk(11)).ask(model="summarizer")
    assert "SUMMARY-1" in summary_in(seen.messages)


async def test_the_probe_names_a_pipes_route(fake_host):
    host = fake_host(summary_model="piped.model")
    host.add_pipe(lambda body: GOOD)
    assert (await host.probe("chat"))["summarizer"]["route"] == "pipe"
