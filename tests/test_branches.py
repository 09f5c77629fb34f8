"""The hash that ties a summary to its turns."""

import pytest

from harness.workloads import call
from tests.answers import summary_in
from tests.chats import TOOL_IMAGES, inlet, reply, result, system, talk, used, user

pytest_plugins = ["tests.fake_host"]


def picture(name):
    return {"type": "image_url", "image_url": {"url": f"https://example.com/{name}"}}


def text(words):
    return {"type": "text", "text": words}


VARIED = [
    system(),
    reply("Hello."),
    user("<attached_files>\n<file/>\n</attached_files>\n\nЧто это?"),
    reply(None, call("look", {}, "a"), call("look", {"n": 2}, "b"), reasoning="hm"),
    result("a", "half a pair \ud83d"),
    result("b", [text("in"), text("parts")]),
    TOOL_IMAGES,
    reply("A cat.", reasoning_details=[{"text": "hm"}]),
    user([text("And this?"), picture("dog"), {"type": "input_audio"}]),
    *used("long " * 2000),
    user(None),
]


async def test_the_stored_hash_is_that_of_table_format_1(fake_host):
    host = fake_host(summary_model="summarizer", freeze_turns=1)
    await host.api([*VARIED * 20, *talk(1), user()], chat_id=host.chat().id)
    stored = "c8b6ca35128709b32ea7a785e62c33cab0ed484a5a1d4de807020c0cf45dc71a"
    assert (stored,) in host.rows("prefix")


def long_chat(*turn):
    return [system(), *talk(10), *turn, *talk(10, start=10), user()]


QUESTION = user([text("What is it?"), picture("cat")])
ROUND = used("a cat", path="a")
EDITS = {
    "question": [user([text("Who is it?"), picture("cat")]), *ROUND, reply(), user()],
    "image": [user([text("What is it?"), picture("dog")]), *ROUND, reply(), user()],
    "image moved": [
        user("What is it?"),
        *ROUND,
        reply(),
        user([text("Go on."), picture("cat")]),
    ],
    "result": [QUESTION, *used("a dog", path="a"), reply(), user()],
    "arguments": [QUESTION, *used("a cat", path="b"), reply(), user()],
    "answer": [QUESTION, *ROUND, reply("Done!"), user()],
    "who spoke": [QUESTION, *ROUND, user("Done."), reply("Go on.")],
}


@pytest.mark.parametrize("edit", EDITS)
async def test_an_edit_gives_up_the_summary_that_covers_it_and_keeps_the_one_before(
    summarizing, gateway, edit
):
    subject = summarizing()
    await inlet(subject, [*talk(10), QUESTION, reply(), user()])
    await inlet(subject, long_chat(QUESTION, *ROUND, reply(), user()))
    assert "SUMMARY-3" in summary_in(await inlet(subject, long_chat(*EDITS[edit])))
    assert "SUMMARY-1" in gateway.summaries[2].text


@pytest.mark.parametrize("opening", [[], [user("# AGENTS.md\nrules")]])
async def test_a_change_of_the_system_text_keeps_the_summary(
    summarizing, gateway, opening
):
    subject, history = summarizing(), [*opening, *talk(600)]
    first = await inlet(subject, [system("It is 9:00."), *history, user()])
    calls = len(gateway.summaries)
    again = await inlet(subject, [system("It is 9:05."), *history, user()])
    assert again[1:] == first[1:]
    assert len(gateway.summaries) == calls > 0


async def test_the_same_texts_in_other_roles_are_another_branch(summarizing):
    subject = summarizing()
    await inlet(subject, long_chat(user("a"), system("b"), reply("c")))
    other = await inlet(subject, long_chat(user("a"), reply("b"), system("c")))
    assert "SUMMARY-2" in summary_in(other)
