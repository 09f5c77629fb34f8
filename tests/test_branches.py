"""The hash that ties a summary to its turns, which a worker remembers in stretches."""

import pytest

from harness.workloads import call
from tests.chats import TOOL_IMAGES, inlet, reply, result, system, talk, used, user


def picture(name):
    return {"type": "image_url", "image_url": {"url": f"https://example.com/{name}"}}


def text(words):
    return {"type": "text", "text": words}


def prefixes(cf, messages, remembering=True):
    turns = cf.parse([*messages, user()], remembering).turns[:-1]
    return [cf.prefix_of(turns, count) for count in range(len(turns) + 1)]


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


@pytest.mark.parametrize("remembering", [False, True])
def test_the_hash_is_that_of_table_format_1(cf, remembering):
    for _ in range(2):
        assert prefixes(cf, VARIED * 20, remembering)[-1] == (
            "c8b6ca35128709b32ea7a785e62c33cab0ed484a5a1d4de807020c0cf45dc71a"
        )


def long_chat(*turn):
    return [system(), *talk(100), *turn, *talk(100, start=100)]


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
def test_an_edit_inside_a_remembered_stretch_changes_every_later_hash(cf, edit):
    before = prefixes(cf, long_chat(QUESTION, *ROUND, reply(), user()))
    after = prefixes(cf, long_chat(*EDITS[edit]))
    assert after[:101] == before[:101]
    assert not set(after[101:]) & set(before)
    assert after == prefixes(cf, long_chat(*EDITS[edit]), remembering=False)


def test_the_same_texts_in_other_roles_are_another_branch(cf):
    one = prefixes(cf, long_chat(user("a"), system("b"), reply("c")))
    other = prefixes(cf, long_chat(user("a"), reply("b"), system("c")))
    assert one[-1] != other[-1]


@pytest.mark.parametrize("opening", [[], [user("# AGENTS.md\nrules")]])
async def test_a_chat_that_comes_again_is_not_hashed_again(
    cf, summarizing, gateway, monkeypatch, opening
):
    subject, history = summarizing(), [*opening, *talk(600)]
    first = await inlet(subject, [system("It is 9:00."), *history, user()])
    calls, hashed, digest = len(gateway.summaries), [], cf.digest
    monkeypatch.setattr(cf, "digest", lambda texts: hashed.append(1) or digest(texts))
    again = await inlet(subject, [system("It is 9:05."), *history, user()])
    assert again[1:] == first[1:]
    assert len(gateway.summaries) == calls > 0
    assert len(hashed) < 200
