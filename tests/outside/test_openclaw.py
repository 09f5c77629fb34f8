"""`mode=agent` in front of a real OpenClaw gateway, whose model is scripted."""

import pytest

from harness.callers import add_model
from harness.gateway import MARK, Gateway
from harness.openwebui import NEWEST, Chat, Host, until
from harness.services import OpenClaw
from harness.workloads import call
from tests.chats import reply


@pytest.fixture(scope="module")
def site(cf):
    with Gateway() as gateway, OpenClaw(gateway.url) as claw:
        until(claw.is_ready, 240, 0.5)
        with Host(NEWEST, gateway) as host:
            add_model(host, f"{claw.url}/v1", claw.KEY, claw.MODEL)
            host.set_model(claw.MODEL, builtin_tools=True, system="The site's rule.")
            host.add_function()
            host.set_valves(model_settings="openclaw*: mode=agent")
            yield host, claw
            assert "| internal_error |" not in host.log.read_text()


def work_on(chat, claw, turn):
    """A 50-token question, a 500-token result and a 200-token reply. Returns the first
    request that the agent's model got."""
    gateway, path = chat.host.gateway, f"part-{turn}.txt"
    (claw.workspace / path).write_text(f"RESULT-{turn}" + " line" * 500)
    reading = reply("", call("read", {"path": path}, f"call{turn}"))
    gateway.script.extend([reading, reply(f"ANSWER-{turn}" + " word" * 200)])
    seen = len(gateway.chats)
    chat.send(f"MARK-{turn:04}" + " please" * 46)
    chat.host.settle()
    assert f"ANSWER-{turn}" in chat.answer()
    first, second = gateway.chats[seen:]
    assert f"RESULT-{turn}" in second.text
    return first


def test_turn_six_holds_each_question_once_and_the_earlier_results(site):
    host, claw = site
    chat = Chat(host, claw.MODEL)
    *_, sixth = [work_on(chat, claw, turn) for turn in range(6)]
    print(f"Turn 6 begins with {sixth.tokens:,} tokens.")
    assert MARK.findall(sixth.text) == [f"MARK-{turn:04}" for turn in range(6)]
    assert [sixth.text.count(f"RESULT-{turn}") for turn in range(5)] == [1] * 5
    assert sixth.text.count("The site's rule.") == 1


def test_an_edited_branch_sees_nothing_of_the_other(site):
    host, claw = site
    chat = Chat(host, claw.MODEL)
    work_on(chat, claw, 0)
    fork = chat.tip
    work_on(chat, claw, 1)
    chat.tip = fork
    work_on(chat, claw, 2)
    request = work_on(chat, claw, 3)
    assert MARK.findall(request.text) == ["MARK-0000", "MARK-0002", "MARK-0003"]
    assert request.text.count("ANSWER-0") == request.text.count("RESULT-2") == 1
    assert "ANSWER-1" not in request.text
    assert "RESULT-1" not in request.text
