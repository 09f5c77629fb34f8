"""Files, fetched pages and memories, as each host lays them out."""

from itertools import pairwise

import pytest

from harness import scenes
from harness.openwebui import NEWEST, SYSTEM_DOCUMENTS
from harness.provider import said
from tests.chats import reply, talk

pytestmark = pytest.mark.on(
    *(v + place for v in ("0.11.4", NEWEST) for place in ("", SYSTEM_DOCUMENTS))
)
INSTRUCTIONS = "### Task:"


@pytest.fixture
def scene(host):
    host.set_model("chat", builtin_tools=True, system="Be brief.")
    return scenes.Scene(host, scale=0.1)


def assert_each_continues_the_last(requests):
    for before, after in pairwise(requests):
        assert after.messages[: len(before.messages)] == before.messages
        assert after.refusal is None


def test_a_whole_file_is_sent_once_in_one_place_until_it_is_removed(scene, gateway):
    scene.chat.attach("handbook.txt", handbook := scene.prose(20_000))
    scene.ask_about(scenes.TOPICS[:3], handbook)
    assert_each_continues_the_last(gateway.chats)
    last = gateway.chats[-1].text
    assert (scene.unseen, last.count(handbook), last.count(INSTRUCTIONS)) == (0, 1, 1)

    scene.chat.uploads.clear()
    scene.chat.attach("annex.txt", annex := scene.prose(5000))
    scene.ask_about(["meals"], annex)
    assert (scene.unseen, handbook in gateway.chats[-1].text) == (0, False)


def test_a_whole_file_stays_in_its_place_through_a_summary(scene, host, gateway):
    scene.chat = scenes.Chat(host, history=talk(10))
    scene.chat.attach("handbook.txt", handbook := scene.prose(20_000))
    scene.ask_about(scenes.TOPICS[:2], handbook)
    before, after = (request.messages for request in gateway.chats)
    assert ("SUMMARY" in gateway.chats[-1].text, scene.unseen) == (True, 0)
    end = next(n for n, message in enumerate(before, 1) if handbook in said(message))
    assert after[:end] == before[:end]


@pytest.mark.parametrize("with_file", [False, True])
def test_fetched_pages_leave_all_before_them_as_it_was(scene, with_file):
    needs = [scene.prose(20_000)] if with_file else []
    for text in needs:
        scene.chat.attach("handbook.txt", text)
    for topic in scenes.TOPICS[:2]:
        requests = scene.research(topic, 3, needs)
        assert_each_continues_the_last(requests)
        assert (scene.unseen, requests[-1].text.count(INSTRUCTIONS)) == (0, 1)


def test_passages_stay_with_their_question(scene, host, gateway):
    with scene.searching():
        del scene.chat.attach("handbook.txt", scene.prose(50_000))["context"]
        scene.ask_about(scenes.TOPICS[:2])
    place = 0 if host.env["RAG_SYSTEM_CONTEXT"] == "True" else -1
    assert '<source id="1" name' in said(gateway.chats[-1].messages[place])


def test_memories_leave_the_system_text_as_it_was(scene, gateway):
    scenes.memories(scene)
    assert {said(request.messages[0]) for request in gateway.chats} == {"Be brief."}
    assert scene.unseen == 0


def test_continue_is_sent_with_the_file_once(scene, gateway):
    scene.chat.attach("handbook.txt", handbook := scene.prose(20_000))
    scene.ask("Sum it up.", reply("It begins"))
    scene.chat.submit(assistant_message_id=scene.chat.tip, tool_ids=[])
    scene.chat.wait()
    last = gateway.chats[-1]
    assert (len(gateway.chats), last.text.count(handbook), last.refusal) == (2, 1, None)
