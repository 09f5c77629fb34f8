import asyncio
import gc
import re
import weakref

import pytest

from harness.provider import tokens
from harness.workloads import source_code
from tests.chats import TOOLS, Session, block, refs, reply, talk, text, used, user

FACTS = {
    "who migrated the invoice": "Priya finished migrating invoices on Tuesday.",
    "ORD-88213-X": "The refund is for ORD-88213-X.",
    "4471.25": "The balance came to 4471.25 euros.",
    "zorblax_handler": "def _zorblax_handler(event):",
    "uxWidget": "call makeQuuxWidgetFast here",
    "серебряного ключа от подвалов": "Серебряный ключ лежит в подвале.",
    "елка": "Мы купили ёлку.",
    "备用钥匙在哪里": "仓库的备用钥匙放在蓝色花盆下面。",
    "किताबें": "पुरानी किताबें अलमारी में हैं।",
    "புத்தகம்": "அந்த புத்தகம் மேசையில் உள்ளது.",
    "চাবিটি": "অতিরিক্ত চাবিটি টবের নিচে।",
    "=>>": "the odd operator =>> binds last",
}


def planted(fact, start=0):
    return (
        f"{source_code(start, 30_000)}\n{fact}\n{source_code(start + 30_000, 30_000)}"
    )


async def opened(subject, messages, **options):
    session = Session(subject, **options)
    session.sent = await session.request([*messages, user()])
    return session


@pytest.mark.parametrize("query", FACTS)
@pytest.mark.parametrize("form", ["result", "arguments", "block"])
async def test_a_fact_in_the_middle_of_what_was_removed_is_found(make, query, form):
    long = planted(FACTS[query])
    middle = {
        "result": used(long),
        "arguments": used("ok", content=long),
        "block": [reply(block(long))],
    }
    session = await opened(make(), [user("q"), *middle[form], reply()])
    answer = await session.recall(query=query)
    assert FACTS[query] in answer
    assert tokens(answer) <= 2000


@pytest.mark.parametrize(
    "original",
    [planted("x"), "汉字 \r\n\ud800 🙂" * 3000, " " * 50_000 + "a"],
    ids=range(3),
)
async def test_pages_joined_are_the_original(make, original):
    subject = make(context_window=16_000, keep_tool_tokens=0)
    session = await opened(subject, [user("q"), *used(original), reply()])
    (ref,) = refs(session.sent)
    assert await session.read(ref) == original
    assert tokens(await session.recall(ref=ref)) <= 2000


async def test_a_turns_ref_lists_its_parts_and_narrows_a_search(make):
    first = [
        user("q"),
        *used(planted("alpha one")),
        *used(planted("beta", 99)),
        reply(),
    ]
    session = await opened(
        make(keep_tool_tokens=0), [*first, user("r"), *used("alpha two " * 20), reply()]
    )
    ref = refs(session.sent)[0]
    parts = re.findall(r"(r\d+) result of read_file", await session.recall(ref=ref))
    assert [await session.read(part) for part in parts] == [
        planted("alpha one"),
        planted("beta", 99),
    ]
    narrowed = await session.recall(query="alpha", ref=ref)
    assert "alpha one" in narrowed
    assert "alpha two" not in narrowed


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"query": " "},
        {"ref": "nope"},
        {"ref": 5, "offset": -3},
        {"query": '" OR (a* NEAR: ^'},
        {"query": "'; DROP TABLE chunk; --"},
        {"query": "\0\ud800"},
        {"query": ["a"], "offset": "x"},
        {"query": "question", "offset": 10**6},
        {"query": "w " * 10**5},
        {"ref": "current", "offset": 999},
    ],
    ids=range(11),
)
async def test_any_arguments_get_an_answer_that_says_what_to_do(make, arguments):
    session = await opened(make(), talk(3))
    assert re.search(
        "Give a|Try other|Matches|Every match", await session.recall(**arguments)
    )


async def test_a_word_is_not_confused_with_one_that_has_other_vowel_signs(make):
    history = [m for n in range(400) for m in (user("q"), reply(f"कोतोब {n} " * 3))]
    history[401] = reply("यह किताब " + "है " * 200)
    session = await opened(make(), history)
    found = await session.recall(query="किताब")
    assert "यह किताब" in found
    assert found.count("कोतोब") < 30


async def test_texts_that_share_a_checksum_have_their_own_refs(make):
    twins = ["word " * 1000 + ending for ending in ("plumless", "buckeroo")]
    history = [m for twin in twins for m in (user("q"), *used(twin), reply())]
    session = await opened(make(keep_tool_tokens=0), history)
    assert [await session.read(ref) for ref in refs(session.sent)] == twins


async def test_a_search_within_a_ref_is_not_crowded_out_by_better_hits_elsewhere(make):
    noise = [user("q"), *used("".join(f"zebra {n}\n" for n in range(200_000))), reply()]
    session = await opened(
        make(), [user("q"), *used(planted("one zebra")), reply(), *noise]
    )
    assert "one zebra" in await session.recall(query="zebra", ref=refs(session.sent)[0])


async def test_a_file_is_read_back_in_one_call(make):
    original = source_code(0, 53_000)
    session = await opened(make(), [user("q"), *used(original), reply()])
    assert (await session.recall(ref=refs(session.sent)[0])).endswith(
        f"the end]\n{original}"
    )


async def test_more_matches_are_a_page_away(make):
    session = await opened(make(keep_user_tokens=0), talk(400, 10))
    first = await session.recall(query="question")
    second = await session.recall(
        query="question", offset=re.search(r"offset=(\d+)", first)[1]
    )
    found = [set(re.findall(r"MARK-\d+", answer)) for answer in (first, second)]
    assert all(found)
    assert not found[0] & found[1]


async def test_results_of_the_running_turn_are_found_as_they_come(make):
    session = await opened(make(context_window=8000), talk(1))
    assert "No matches" in await session.recall(query="zebra")
    await session.request([*talk(1), user(), *used(planted("a zebra"))])
    assert "a zebra" in await session.recall(query="ZEBRA")


async def test_it_cannot_reach_another_chat(make):
    subject = make(keep_tool_tokens=0)
    theirs = await opened(
        subject, [user("q"), *used("a zebra " * 30), reply()], chat_id="a"
    )
    mine = await opened(subject, talk(1), chat_id="b")
    assert "zebra" not in await mine.recall(query="zebra") + await mine.recall(
        ref=refs(theirs.sent)[0]
    )


@pytest.mark.parametrize(
    ("valve", "metadata", "body", "offered"),
    [
        ("auto", {}, {}, True),
        ("never", {}, {}, False),
        ("auto", {"tools": {}}, {"tools": None}, False),
        ("always", {"tools": {}}, {"tools": None}, True),
        (
            "auto",
            {"tools": {}, "model": {"supported_parameters": ["tools"]}},
            {"tools": None},
            True,
        ),
        ("always", {"tools": {}}, {}, False),
        ("always", {"tools": {}}, {"tools": []}, False),
        ("always", {"chat_id": ""}, {}, False),
        ("always", {}, {"stream": False}, False),
        ("always", {"params": {"function_calling": "legacy"}}, {}, False),
        ("always", {"tools": {"recall_context": {"callable": print}}}, {}, False),
    ],
)
async def test_it_is_offered_once_and_only_where_it_would_run(
    make, valve, metadata, body, offered
):
    session = Session(make(recall=valve), **metadata)
    before, tools = dict(session.metadata["tools"]), body.get("tools", TOOLS)
    await session.request([user()], **body)
    await session.request([user()], **body | {"tools": session.body["tools"]})
    added = (session.body["tools"] or [])[len(tools or []) :]
    assert [tool["function"]["name"] for tool in added] == ["recall_context"] * offered
    assert before.items() <= session.metadata["tools"].items()


async def test_memory_is_released_when_the_reply_ends(make):
    session = await opened(subject := make(summary_model="summarizer"), talk(3))
    await session.recall(query="question")
    recall = weakref.ref(
        session.metadata["tools"]["recall_context"]["callable"].__self__
    )
    await session.end()
    await asyncio.sleep(0.05)  # for the search's thread to let go
    gc.disable()
    try:
        del session
        assert subject
        assert recall() is None
    finally:
        gc.enable()


async def test_arguments_are_shown_decoded(make):
    written = planted('say("zebra")\n\tЁж')
    session = await opened(make(), [user("q"), *used("ok", text=written), reply()])
    assert 'say("zebra")' in await session.recall(query="zebra")


PASSWORD = [user("Note it."), reply("The door code is zebra-4711."), *talk(3)]


@pytest.mark.parametrize(
    "resumed", [False, True], ids=["same request", "after approval"]
)
async def test_the_chat_saves_a_receipt_and_the_model_gets_the_text(make, resumed):
    subject = make(max_recent_turns=2)
    session = await opened(subject, PASSWORD)
    receipt = await session.receipt(query="door code")
    assert re.fullmatch(r"\d match(es were| was) shown to the model\.", receipt)
    loop = used(receipt, "recall_context", query="door code")
    session = Session(subject) if resumed else session
    first = await session.request([*PASSWORD, user(), *loop])
    assert "zebra-4711" in first[-1]["content"]
    later = await session.request([*PASSWORD, user(), *loop, *used("r")])
    assert later == [*first, *used("r")]


async def test_no_receipt_holds_a_word_of_the_chat(make):
    history = [user("q"), *used(planted("zebra"), path="zebra.txt"), reply()]
    session = await opened(make(keep_tool_tokens=0), history)
    for arguments in ({"ref": refs(session.sent)[0]}, {"query": "zebra"}):
        assert "zebra" in await session.recall(**arguments)
        assert "zebra" not in await session.receipt(**arguments)


@pytest.mark.parametrize("valves", [{}, {"keep_tool_turns": 3, "keep_tools": "*"}])
async def test_an_answer_that_an_older_release_saved_is_never_sent_again(make, valves):
    echo = [user("q"), *used("id=4711 zebra", "recall_context", query="it"), reply()]
    session = await opened(make(**valves), echo)
    assert "4711" not in text(session.sent) + await session.recall(query="zebra")


async def test_of_many_drafts_the_newest_is_shown_and_says_where_else_it_stands(make):
    body = " ".join(f"line{n}" for n in range(100))
    drafts = [
        f"{'A heron waits.' if 3 <= n <= 5 else 'Dusk falls.'} {body} v{n} "
        + "end " * 300
        for n in range(1, 19)
    ]
    history = [m for draft in drafts for m in (user("Again."), reply(draft))]
    session = await opened(make(max_recent_turns=2), history)
    _, turn, found, *_ = (await session.recall(query="heron")).splitlines()
    assert turn == "[turn 5]"
    assert found.startswith("assistant; also in turns 4, 3; ref=")
    assert " v5 " in found


async def test_matches_are_numbered_by_turn_and_the_newest_comes_first(make):
    values = {2: "The rent is 900 euros.", 31: "From May the rent rises to 950."}
    history = [
        m for n in range(1, 50) for m in (user(f"q{n}?"), reply(values.get(n, f"r{n}")))
    ]
    session = await opened(make(max_recent_turns=2), history)
    found = await session.recall(query="rent")
    assert re.search(r"turn 31].*950.*turn 2].*900", found, re.DOTALL)


async def test_a_match_that_the_request_shows_is_said_to_be_above(make):
    history = [
        *talk(3),
        user("My cat is called Bruno."),
        reply("Noted."),
        *talk(9, start=4),
    ]
    session = await opened(make(max_recent_turns=2), history)
    found = await session.recall(query="Bruno")
    assert found.startswith("Every match is in the chat above, in turn 4.")
    assert "Noted." in await session.recall(ref=refs([user(found)])[0])
