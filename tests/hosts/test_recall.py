"""Getting back what a request no longer shows: text, pictures, and with no tool."""

import base64
import json
import random
import re

import pytest

from harness.openwebui import NEWEST, WITH_REQUEST_HOOK, Chat
from harness.provider import said
from harness.record import PIXEL, screenshot
from harness.workloads import Workload, call, is_whole, play, source_code
from tests.chats import reply, talk, user

FACT = "The lighthouse key is under the blue flowerpot."
OLD_FACT = [user("Any news?"), reply(FACT), *talk(24)]


def read_image(request):
    ref = re.search(r"\[Image left out[^]]* ref=(r\d+)", request.text)[1]
    return reply("", call("recall_context", {"ref": ref}))


def chat_with_picture(host):
    history = talk(12)
    history[0]["files"] = [{"type": "image", "url": PIXEL}]
    return Chat(host, history=history)


def test_a_picture_stays_when_its_turn_is_summarized(host):
    request = chat_with_picture(host).send("What was in my picture?")
    assert "SUMMARY-1 MARK-0000" in request.text
    assert request.pictures == [PIXEL]


@pytest.mark.on(*WITH_REQUEST_HOOK)
def test_recall_shows_a_picture_that_had_to_go(host, gateway):
    host.set_valves(summary_model="summarizer", max_images=1)
    newer = screenshot(0)
    gateway.script.append(read_image)
    chat = chat_with_picture(host)
    chat.send("And my first picture?", files=[{"type": "image", "url": newer}])
    asked, recalled = gateway.chats
    assert (asked.pictures, recalled.pictures) == ([newer], [PIXEL])
    assert not recalled.refusal


def test_a_picture_spelled_out_in_a_reply_is_not_sent_as_text(host):
    data = base64.b64encode(random.Random(0).randbytes(100_000)).decode()
    drawn = reply(f"Here: ![](data:image/png;base64,{data}) Do you like it?")
    request = Chat(host, history=[user("Draw."), drawn]).send("Go on.")
    assert re.search(r"\[Image left out.*Do you like it\?", request.text)
    assert request.tokens < 1000


@pytest.mark.on(*WITH_REQUEST_HOOK)
def test_a_long_result_is_read_back_in_one_call(host, gateway):
    def read_back(request):
        ref = re.search(r"ref=(r\d+)", request.text)[1]
        return reply("", call("recall_context", {"ref": ref}))

    text = source_code(0, 53_000).strip()
    work = Workload().ask("Read.").use(("read_file", {}, text)).say("Read.")
    assert is_whole(play(host, work.ask("Again.").step(read_back).say("Read.")))
    *_, asked, answered = gateway.chats
    assert text[:200] not in asked.text
    assert said(answered.messages[-1]).endswith(text)


def assert_searched_for(ask):
    """`ask` sends a question after `OLD_FACT`, and returns the request."""
    idle, asking = ask("Thanks, go on."), ask("Where is the lighthouse key?")
    assert FACT not in idle.text
    assert "<earlier_passages>" not in idle.text
    assert FACT in asking.text
    assert asking.messages[-1] == user("Where is the lighthouse key?")
    assert asking.messages[: len(idle.messages) - 1] == idle.messages[:-1]
    assert "recall_context" not in json.dumps(asking.body)
    assert not asking.refusal


@pytest.mark.on("0.9.1", "0.11.0")
def test_the_filter_searches_where_the_host_can_give_no_tool(host):
    host.set_valves()
    assert_searched_for(lambda text: Chat(host, history=OLD_FACT).send(text))


def test_the_filter_searches_for_an_api_caller(host, gateway):
    def ask(text):
        body = {"model": "chat", "messages": [*OLD_FACT, user(text)]}
        host.post("/api/chat/completions", body)
        return gateway.chats[-1]

    host.set_valves()
    assert_searched_for(ask)


@pytest.mark.on(*WITH_REQUEST_HOOK)
def test_after_an_approval_the_model_gets_the_text_and_the_chat_does_not(host, gateway):
    host.set_valves(max_recent_turns=4)
    gateway.script.append(reply("", call("recall_context", {"query": "lighthouse"})))
    chat = Chat(host, history=OLD_FACT)
    chat.send("Where is it?", params={"tool_approval_mode": "ask"})
    chat.resolve("call_1", "approve")
    assert FACT in said(gateway.chats[-1].messages[-1])
    # 0.11.4 saves no result at all for a call that was approved.
    assert ("shown to the model" in chat.answer()) == (host.version == NEWEST)
    assert FACT not in chat.answer()
