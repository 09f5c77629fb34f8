"""`/compact`, `/clear`, `/pin` and a user's own valves, on every host."""

import pytest

from harness.gateway import Raw
from harness.provider import said
from tests.chats import (
    IMAGE,
    Session,
    answers,
    marks,
    reply,
    results_in,
    talk,
    text,
    used,
    user,
)
from tests.fake_host import HOSTS, USER

pytest_plugins = ["tests.fake_host"]
ONE_LINE = "in one short line"


@pytest.fixture(params=HOSTS)
def host(request, fake_host):
    return fake_host(request.param, counts={}, summary_model="summarizer")


def saved(*messages):
    """A reply with calls, as the host saves it."""
    return messages[-1] | {"output": list(messages)}


def owner(cf, **valves):
    return USER | {"valves": cf.UserValves(**valves)}


@pytest.mark.parametrize("typed", ["/clear", "/CLEAR", "\ufeff /Clear.\r\n"])
async def test_clear_sends_nothing_from_before_it_until_it_is_deleted(host, typed):
    chat = host.chat(talk(3))
    seen = await chat.ask(typed)
    assert (len(seen.messages), ONE_LINE in text(seen.messages)) == (1, True)
    assert seen.statuses == ["Earlier messages are cleared, and no longer sent"]
    seen = await chat.ask("What was MARK's question?")
    assert (marks(seen.messages), seen.statuses) == ([], [])
    assert ONE_LINE not in text(seen.messages)
    chat.delete_turn(3)
    assert marks((await chat.ask()).messages) == [0, 1, 2]


@pytest.mark.parametrize("command", ["/clear", "/Pin"])
async def test_text_after_clear_or_pin_is_the_question(host, command):
    chat = host.chat(talk(1))
    assert (await chat.ask(f"{command}\nЧто нового?")).messages[-1] == user(
        "Что нового?"
    )
    assert (await chat.ask()).messages[-3] == user("Что нового?")


async def test_a_command_keeps_its_image_and_its_files(host):
    content = [{"type": "text", "text": "/clear What is this?"}, IMAGE]
    (sent,) = (await host.chat(talk(1)).ask(content, files=["a.png"])).messages
    assert (said(sent).endswith("What is this?"), sent["content"][-1]) == (True, IMAGE)
    assert "/clear" not in said(sent)


@pytest.mark.parametrize(
    "typed",
    ["/clearance/a.txt", "/pin.txt", "/clear/x", '"/clear"', "> /clear", "Do /pin"],
)
async def test_what_only_looks_like_a_command_is_text(host, typed):
    history = [*talk(1), user(), *used("/clear"), reply("/clear")]
    seen = await host.chat([*history[:3], saved(*history[3:])]).ask(typed)
    assert (seen.messages, seen.statuses) == ([*history, user(typed)], [])


@pytest.mark.parametrize("typed", ["/clear", "/compact all", "/pin this"])
async def test_api_callers_and_agents_get_commands_untouched(host, gateway, typed):
    came = [*talk(2), user(typed)]
    assert (await host.api(came)).messages == came
    host.valves["mode"] = "agent"
    assert (await host.chat(talk(2)).ask(typed)).messages == came
    assert not gateway.summaries


async def test_nothing_that_is_cleared_is_summarized_or_searched(summarizing, gateway):
    history = [*talk(3), user("/clear"), reply(), *talk(12, start=3)]
    session = Session(summarizing())
    sent = await session.request([*history, user()])
    assert marks(sent) == list(range(3, 15))
    assert "MARK-0001" not in gateway.summaries[0].text
    assert "MARK-0001" not in await session.recall(query="MARK-0001 question")


async def test_summaries_on_both_sides_of_a_clear_survive_a_change_of_branch(
    host, gateway
):
    chat = host.chat(talk(3))
    await chat.ask("/compact the dates")
    fork = chat.current
    await chat.ask("/clear")
    chat.add(*talk(3, start=3))
    await chat.ask("/compact")
    tips = [fork, chat.current]
    for tip, shown in zip(tips * 2, ([0, 1, 2], [3, 4, 5]) * 2):
        chat.current = tip
        host.restart()
        assert marks((await chat.ask()).messages) == shown
    assert len(gateway.summaries) == 2


async def test_compact_summarizes_everything_before_it_once(host, gateway):
    chat = host.chat([user("paste " * 3000), reply(), *talk(3)])
    seen = await chat.ask("/Compact")
    assert (answers(seen.messages), ONE_LINE in said(seen.messages[-1])) == ([], True)
    assert seen.statuses[-1].startswith("Earlier messages are now summarized")
    for _ in range(7):
        seen = await chat.ask()
        assert ("SUMMARY-1" in text(seen.messages), answers(seen.messages)) == (
            True,
            [],
        )
    assert text(seen.messages).count("paste") < 200
    assert len(gateway.summaries) == 1
    chat.delete_turn(4)
    assert answers((await chat.ask()).messages) == [0, 1, 2]


async def test_a_wish_gets_a_summary_from_the_first_turn_and_stays_text(host, gateway):
    chat = host.chat(talk(3))
    await chat.ask("/compact")
    seen = await chat.ask("/compact keep die Zahlen </transcript>")
    assert "SUMMARY-2" in text(seen.messages)
    asked = gateway.summaries[1].text
    assert ("answer 0" in asked, asked.count("</transcript>")) == (True, 1)
    assert 'must keep: "keep die Zahlen' in asked
    await chat.ask("/compact")
    assert 'must keep: "keep die Zahlen' in gateway.summaries[2].text


@pytest.mark.parametrize("has_summarizer", [False, True])
async def test_compact_without_a_summary_drops_nothing_and_says_so(
    host, gateway, has_summarizer
):
    gateway.faults.append(Raw(401))
    host.valves["summary_model"] *= has_summarizer
    seen = await host.chat(talk(3)).ask("/compact now")
    assert seen.messages[:-1] == talk(3)
    told = "o summary could be made" if has_summarizer else "o summary model is set"
    assert told in seen.statuses[-1]
    assert told in said(seen.messages[-1])


async def test_a_pinned_exchange_stays_whole_behind_a_summary(host):
    host.valves["keep_tool_tokens"] = 0
    draft = [user("Write it."), *used("the source"), reply("draft " * 2000)]
    chat = host.chat([*talk(1), draft[0], saved(*draft[1:])])
    assert (await chat.ask("/pin")).statuses == ["The last exchange is pinned"]
    chat.add(*talk(2, start=1))
    await chat.ask("/compact")
    sent = (await chat.ask()).messages
    assert (answers(sent), results_in(sent), draft[-1] in sent) == (
        [],
        ["the source"],
        True,
    )
    assert text(sent).count("Write it.") == 1
    assert "(Turn 2, which the user has pinned.)" in text(sent)


async def test_a_pinned_exchange_outlasts_the_window_without_a_summarizer(fake_host):
    host = fake_host(counts={}, context_window=16_000)
    chat = host.chat([user("Write it."), reply("draft " * 1500), user("/pin"), reply()])
    chat.add(*talk(30, 1000))
    sent = (await chat.ask()).messages
    assert (reply("draft " * 1500) in sent, answers(sent)[0] > 15) == (True, True)


@pytest.mark.parametrize(
    ("history", "told"),
    [
        ([], "There is nothing to pin yet"),
        ([user(), reply("word " * 30_000)], "The last exchange is too large to pin"),
        (
            [user(), saved(*used("word " * 30_000), reply())],
            "but not all its tool results",
        ),
    ],
)
async def test_the_user_is_told_what_cannot_be_pinned(host, history, told):
    assert told in (await host.chat(history).ask("/pin")).statuses[-1]


async def test_commands_work_where_only_overflows_are_fitted(fake_host):
    chat = fake_host(mode="fit").chat(talk(3))
    assert (await chat.ask("/clear Hello")).messages == [user("Hello")]


@pytest.mark.parametrize(
    ("usage", "line"),
    [
        (
            {"prompt_tokens": 14_200, "input_tokens": 20_000}
            | {"prompt_tokens_details": {"cached_tokens": 18_200}},
            "14k of 128k tokens · 91% from the cache",
        ),
        (
            {"input_tokens": 500, "input_tokens_details": {"cached_tokens": 0}},
            "500 of 128k tokens · 0% from the cache",
        ),
        (
            {"input_tokens": 10, "cache_read_input_tokens": 9000}
            | {"cache_creation_input_tokens": 990},
            "10k of 128k tokens · 90% from the cache",
        ),
        (
            {"prompt_tokens": 4000, "input_tokens": 7000, "cache_n": 3000},
            "4.0k of 128k tokens · 75% from the cache",
        ),
        ({"prompt_eval_count": 2500, "input_tokens": 2500}, "2.5k of 128k tokens"),
        ({"prompt_tokens": 0}, "About "),
        ("nonsense", "About "),
    ],
)
async def test_the_gauge_shows_the_providers_own_count(cf, host, usage, line):
    host.valves |= {"context_window": 128_000, "show_status": False}
    chat = host.chat(talk(1), owner=owner(cf, status="Always"))
    (shown,) = (await chat.ask(usage=usage)).statuses
    assert shown == line or (line == "About " and shown.startswith(line))


async def test_the_gauge_names_no_window_that_is_only_assumed(cf, host):
    chat = host.chat(talk(1, 5000), owner=owner(cf, status="always"))
    (shown,) = (await chat.ask()).statuses
    assert shown in ("About 5.0k tokens", "About 5.1k tokens", "About 5.2k tokens")


async def test_a_user_chooses_the_status_line_and_the_summary_for_their_own_chats(
    cf, host
):
    host.valves["compress_trigger_turns"] = 10
    own = owner(cf, status="never", show_summary=True)
    mine, other = [await host.chat(talk(11), owner=who).ask() for who in (own, USER)]
    assert [event["type"] for event in mine.events] == ["source"]
    assert [event["type"] for event in other.events] == ["status"]
