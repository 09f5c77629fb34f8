import asyncio
import gc
import re
import weakref

import pytest

from harness.provider import tokens
from harness.workloads import source_code
from tests.chats import TOOLS, Session, block, refs, reply, talk, used, user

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
    assert re.search("Give a|Try other|Matches", await session.recall(**arguments))


async def test_a_word_is_not_confused_with_one_that_has_other_vowel_signs(make):
    history = [m for n in range(400) for m in (user("q"), reply(f"कोतोब {n} " * 3))]
    history[401] = reply("यह किताब " + "है " * 200)
    session = await opened(make(), history)
    assert "यह किताब" in (await session.recall(query="किताब")).split("\n[")[1]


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


async def test_hits_come_best_first_with_refs_and_without_what_the_model_has(make):
    texts = ["An okapi. " + "word " * 99, *["A zebra and an okapi met at noon."] * 2]
    rounds = [m for n, t in enumerate(texts) for m in used(f"{t}{' ' * n}")]
    session = Session(make(keep_tool_tokens=0))
    await session.request(
        [
            user("q"),
            *rounds,
            reply("I saw a zebra."),
            *talk(5),
            user("Which zebra, which okapi?"),
        ]
    )
    header, best, _, other, _ = (await session.recall(query="zebra okapi")).splitlines()
    assert header == "[Matches 1-2 of 2, best first]"
    found = [await session.read(ref) for ref in refs([user(best), user(other)])]
    assert found == [texts[1] + " ", texts[0]]


async def test_arguments_are_shown_decoded_and_an_excerpt_is_centred(make):
    written = planted('say("zebra")\n\tЁж')
    session = await opened(make(), [user("q"), *used("ok", text=written), reply()])
    before, found, after = (await session.recall(query="zebra")).partition(
        'say("zebra")\n\tЁж'
    )
    assert found
    assert min(len(before), len(after)) > 300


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
    assert "a zebra" in await session.recall(query="zebra")


async def test_its_own_answers_do_not_crowd_a_search(make):
    echo = [user("q"), *used("zebra echo", "recall_context", query="zebra"), reply()]
    history = [user("q"), *used("a zebra"), reply(), *echo]
    session = await opened(make(keep_tool_tokens=0), history)
    assert "echo" not in await session.recall(query="zebra")
    assert await session.read(refs(session.sent)[1]) == "zebra echo"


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
