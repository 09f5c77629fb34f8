"""The status line, and the log."""

import asyncio
import re

import pytest

from harness.gateway import Raw
from harness.provider import request_tokens
from harness.workloads import reading
from tests.answers import Held
from tests.chats import settled, talk, used, user
from tests.fake_host import ADMIN, HOSTS, USER, until

pytest_plugins = ["tests.fake_host"]
READS = [used("word " * 2000, key=f"c{n}", path=f"f{n}") for n in range(40)]
WAITING = "Summarizing earlier turns…"


def has_ended(seen):
    return seen.events[-1]["data"]["done"]


@pytest.fixture
def impatient(cf, monkeypatch):
    """A wait for a summary is told at once."""
    monkeypatch.setattr(cf, "QUIET_SECONDS", 0)


@pytest.fixture
def patient(cf, monkeypatch):
    monkeypatch.setattr(cf, "QUIET_SECONDS", 600)


@pytest.mark.parametrize("version", HOSTS)
async def test_nothing_is_said_when_nothing_happened(fake_host, version):
    chat = fake_host(version, summary_model="summarizer").chat(talk(3), owner=ADMIN)
    for _ in range(2):
        assert (await chat.ask(rounds=[used("r"), used("r", key="c2")])).events == []


async def test_a_summary_is_told_once_unless_the_line_is_switched_off(
    fake_host, patient
):
    host = fake_host(summary_model="summarizer")
    heavy = [*reading([[9000]] * 11).messages(), user()]
    (line,) = (await host.api(heavy)).statuses
    assert re.search(r"left out.* · 6 turns summarized · \d\dk → \S+ tokens$", line)
    host.valves["show_status"] = False
    assert (await host.api(heavy)).statuses == []


async def test_a_long_loop_ends_with_the_figures_of_its_last_request(fake_host):
    seen = await fake_host(context_window=32_000).chat().ask(rounds=READS)
    whole = sum("word " * 2000 in m["content"] for m in seen.messages)
    news, figures = seen.statuses[-1].split(" · ")
    assert news == (
        f"{40 - whole} older tool results left out to fit the 32k window; "
        "the model can look up the rest"
    )
    before, after = (float(n) * 1000 for n in re.findall(r"([\d.]+)k", figures))
    assert before == pytest.approx(81_000, rel=0.2)
    assert after == pytest.approx(request_tokens(seen.body), rel=0.2)
    assert len(seen.events) <= 3
    assert has_ended(seen)


@pytest.mark.parametrize("turns", [9, 11], ids=["in the loop", "at the start"])
async def test_a_reply_that_waits_for_a_summary_has_three_events_at_most(
    fake_host, gateway, impatient, turns
):
    host = fake_host(summary_model="summarizer", context_window=32_000)
    chat = host.chat()
    await chat.ask(rounds=[used("word " * 9000)])
    chat.add(*talk(turns - 1, 1200))
    seen = await chat.ask(rounds=[used("word " * 20_000), *READS[:3]])
    assert "summarized" in seen.statuses[-1]
    assert len(seen.events) <= 3
    assert has_ended(seen)


async def test_turns_that_are_left_out_are_told_before_the_failure(fake_host, gateway):
    gateway.faults.append(Raw(401))
    seen = (
        await fake_host(summary_model="summarizer")
        .chat(talk(25, 99), owner=ADMIN)
        .ask()
    )
    lost, failure, _ = seen.statuses[-1].split(" · ")
    assert lost.startswith("10 earlier turns left out")
    assert failure == "no new summary: the summarizer refused the key (HTTP 401)"


@pytest.mark.parametrize("version", HOSTS)
async def test_the_wait_ends_when_the_user_stops_the_reply(
    fake_host, gateway, impatient, version
):
    host, held = fake_host(version, summary_model="summarizer"), Held(gateway)
    seen, task = host.chat([*talk(11), user()]).start()
    await until(lambda: seen.statuses)
    assert (seen.statuses, has_ended(seen)) == ([WAITING], False)
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: has_ended(seen))
    held.release.set()
    await settled(host.worker)
    assert seen.statuses == [WAITING, "Stopped while summarizing earlier turns"]


@pytest.mark.parametrize("fault", [[], [Raw(401)]], ids=["made", "failed"])
async def test_the_wait_ends_before_the_model_is_called(
    fake_host, gateway, impatient, fault
):
    gateway.faults.extend(fault)
    seen = await fake_host(summary_model="summarizer").chat(talk(11)).ask()
    assert [event["data"]["done"] for event in seen.events] == [False, True]


@pytest.mark.parametrize(
    ("valves", "history"),
    [
        ({"summary_model": "sumarizer"}, talk(11)),
        ({"summary_model": "summarizer", "max_recent_turns": 5}, talk(11)),
        ({}, talk(10, 15_000)),
    ],
    ids=["unknown model", "bad valve", "assumed window"],
)
async def test_only_an_admin_is_told_the_names_of_valves(fake_host, valves, history):
    host, named = fake_host(**valves), []
    for owner in (USER, ADMIN):
        named.append("_" in (await host.chat(history, owner=owner).ask()).statuses[-1])
    assert named == [False, True]


async def test_a_request_that_cannot_fit_is_told_even_with_the_line_off(fake_host):
    chat = fake_host(context_window=4000, show_status=False).chat()
    (line,) = (await chat.ask("word " * 9000)).statuses
    assert line.startswith("Too large for the 4.0k window")


@pytest.mark.parametrize("version", HOSTS)
@pytest.mark.parametrize(
    ("valves", "words"),
    [
        ({"summary_model": "sumarizer"}, "'sumarizer' is not in the model list"),
        (
            {"summary_model": "summarizer", "max_recent_turns": 5},
            "below max_recent_turns",
        ),
        ({"model_settings": "chat 8k"}, "model_settings line 1"),
        ({"model_settings": "chta: mode=fit"}, "the nearest is 'chat'"),
        ({"model_settings": "a: mod=fit"}, 'write "a: mode=fit"'),
        ({"context_window": 8}, "context_window must be at least"),
    ],
    ids=range(6),
)
async def test_an_admin_is_told_of_a_bad_valve_on_their_next_message(
    fake_host, version, valves, words
):
    host = fake_host(version, **valves)
    (line,) = (await host.chat(owner=ADMIN).ask()).statuses
    assert words in line
    assert (await host.chat().ask()).statuses == []


@pytest.mark.parametrize("version", HOSTS)
async def test_log_lines_keep_their_fields_in_order_and_end_with_the_ids(
    fake_host, gateway, caplog, version
):
    host = fake_host(
        version, summary_model="summarizer", model_settings="chat: context_window=16k"
    )
    await host.chat(talk(11, 2000)).ask("word " * 9000, rounds=READS[:3])
    gateway.faults.append(Raw(401))
    await host.chat(talk(11)).ask()
    lines = [
        message.split(" | ")
        for message in caplog.messages
        if "[ContextFilter]" in message
    ]
    fields = {
        line[1]: " ".join(pair.partition("=")[0] for pair in line[2:]) for line in lines
    }
    assert fields == {
        "trigger": "turns summarized reason chat user model",
        "tool_strip": "before_tokens after_tokens deleted_tool_msgs left_out_turns chat user model",
        "summary_call": "protocol model prompt_tokens completion_tokens seconds chat user",
        "compress": "turns chat user model",
        "compress_failed": "reason detail chat user model",
        "fit": "tokens source chat user model",
    }
    assert lines[-1][-3:] == ["chat=chat-2", "user=user-1", "model=chat"]


async def test_a_user_is_spared_the_cause_and_told_when_a_cool_down_ends(
    fake_host, gateway, clock
):
    gateway.faults.append(Raw(401))
    chat = fake_host(summary_model="summarizer").chat(talk(11))
    failed = (await chat.ask()).statuses
    assert failed == ["No new summary: the summarizer is not available"]
    clock.skip(20)
    assert (await chat.ask()).statuses == ["No new summary for 1 minute"]


async def test_a_user_is_told_that_their_paste_was_shortened(fake_host):
    chat = fake_host(keep_user_tokens=1000, max_recent_turns=2).chat()
    chat.add(user("word " * 9000), *talk(4)[1:])
    assert "1 of your earlier messages shortened" in (await chat.ask()).statuses[-1]


async def test_an_admin_is_not_shown_where_a_known_window_came_from(fake_host):
    host = fake_host()
    host.add_model("gpt-4")
    seen = await host.chat(talk(6, 2000), owner=ADMIN).ask(model="gpt-4")
    assert "to fit the 8.2k window;" in seen.statuses[-1]
