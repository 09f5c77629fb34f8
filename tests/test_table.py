import asyncio

import pytest

from harness.workloads import Workload
from tests.answers import Held, replies_in, summarized, summary_in
from tests.chats import FIXTURES, talk, user
from tests.fake_host import ADMIN, HOSTS, until

pytest_plugins = ["tests.fake_host"]


@pytest.fixture
def host(fake_host):
    return fake_host(summary_model="summarizer", summary_timeout_seconds=600)


def stored_chat():
    """The chat that the fixture was written for: short turns and long, with calls."""
    work = Workload()
    for n in range(12):
        work.ask("Что в файле?")
        work.use(("read_file", {"path": f"{n}.txt"}, "строка\n" * 100 * n + "end"))
        function = work.turns[-1][1][0]["tool_calls"][0]["function"]
        function["arguments"] = function["arguments"].replace(" ", "")  # as it is saved
        work.say(f"answer {n}")
    return work


@pytest.mark.parametrize("version", HOSTS)
async def test_a_table_of_format_1_opens_whole(fake_host, gateway, version):
    host = fake_host(version, summary_model="summarizer")
    host.db.executescript((FIXTURES / "summaries-format-1.sql").read_text("utf-8"))
    seen = await host.api([*stored_chat().messages(), user()], chat_id=host.chat().id)
    assert summarized(seen.messages) == [*range(6), 5001, 5005]
    assert "5.txt" in seen.messages[0]["content"]
    assert replies_in(seen.messages) == list(range(6, 12))
    assert not gateway.summaries


async def test_a_summary_outlives_a_restart(host, gateway):
    chat = host.chat(talk(11))
    await chat.ask()
    host.restart()
    assert "SUMMARY-1" in summary_in((await chat.ask()).messages)
    assert len(gateway.summaries) == 1


async def test_a_row_of_another_format_is_not_read(host):
    chat = host.chat(talk(11))
    await chat.ask()
    host.db.execute("UPDATE context_filter_summaries SET format = 2")
    host.restart()
    assert "SUMMARY-2" in summary_in((await chat.ask()).messages)


async def test_another_user_who_names_the_chat_neither_reads_nor_removes_its_rows(host):
    chat = host.chat(talk(11))
    await chat.ask()
    host.restart()
    seen = await host.api([*talk(11), user()], ADMIN, chat_id=chat.id)
    assert "SUMMARY-2" in summary_in(seen.messages)
    assert host.rows("user_id") == [("admin-1",), ("user-1",)]


async def test_rows_are_bounded_per_chat_and_swept_with_it(cf, host, monkeypatch):
    monkeypatch.setattr(cf, "SWEEP_SECONDS", 0.05)
    chat = host.chat(talk(6))
    for _ in range(12):
        chat.add(*talk(5))
        await chat.ask()
    await host.chat(talk(11)).ask()
    assert host.rows() == [*(("chat-1", n) for n in range(30, 73, 6)), ("chat-2", 6)]
    chat.delete()
    await until(lambda: host.rows() == [("chat-2", 6)])


@pytest.mark.parametrize("chat_id", ["", "local:s", "temporary:s", "channel:c"])
async def test_unsaved_chats_never_touch_the_table(host, chat_id):
    assert summary_in((await host.api([*talk(11), user()], chat_id=chat_id)).messages)
    assert host.db.execute("SELECT name FROM sqlite_master").fetchall() == [("chat",)]


async def test_a_made_up_chat_id_leaves_no_row(host, gateway):
    for turns in (11, 17):
        seen = await host.api([*talk(turns), user()], chat_id="other")
        assert summary_in(seen.messages)
    assert "SUMMARY-1" in gateway.summaries[1].text
    assert host.rows() == []


async def test_a_table_that_is_dropped_is_made_again(host, gateway, caplog):
    chat = host.chat(talk(11))
    await chat.ask()
    host.db.execute("DROP TABLE context_filter_summaries")
    await chat.ask()
    assert (host.rows(), len(gateway.summaries)) == ([("chat-1", 6)], 1)
    assert "store_failed" not in caplog.text


async def test_a_locked_database_means_memory_and_the_summary_is_stored_later(
    host, caplog, clock
):
    chat = host.chat(talk(11))
    with host.locked():
        assert "SUMMARY-1" in summary_in((await chat.ask()).messages)
    assert "store_failed" in caplog.text
    clock.skip(600)
    await chat.ask()
    assert host.rows() == [("chat-1", 6)]


async def test_a_worker_does_not_wait_for_a_lease_that_it_could_not_release(
    cf, host, gateway, clock, monkeypatch
):
    monkeypatch.setattr(cf, "LEASE_SECONDS", 3600)
    host.valves["summary_timeout_seconds"] = 20
    held, chat = Held(gateway), host.chat(talk(11))
    asking = asyncio.create_task(chat.ask())
    await held.arrived()
    with host.locked():
        held.release.set()
        await asking
    assert host.rows("prefix") == [("lease",)]
    clock.skip(600)
    chat.add(*talk(5))
    async with asyncio.timeout(60):
        assert "SUMMARY-2" in summary_in((await chat.ask()).messages)
    assert ("lease",) not in host.rows("prefix")


async def test_a_second_worker_waits_for_the_first_however_long_it_takes(
    cf, host, gateway, clock, monkeypatch
):
    monkeypatch.setattr(cf, "LEASE_SECONDS", 0.3)
    monkeypatch.setattr(cf, "QUIET_SECONDS", 0.01)
    held, chat = Held(gateway), host.chat(talk(11))
    first = asyncio.create_task(chat.ask())
    await held.arrived()
    clock.skip(7200)
    await until(lambda: host.rows("updated_at")[0][0] > clock.time() - 3600)
    monkeypatch.setattr(cf, "LEASE_SECONDS", 3600)
    host.restart()
    chat.go_back(1)
    seen, second = chat.start()
    await until(lambda: seen.statuses)
    held.release.set()
    await asyncio.gather(first, host.completed(seen, second))
    assert "SUMMARY-1" in summary_in(seen.messages)
    assert len(gateway.summaries) == 1


async def test_a_killed_workers_lease_excludes_others_until_it_runs_out(
    cf, host, gateway, clock, monkeypatch
):
    monkeypatch.setattr(cf, "LEASE_SECONDS", 3600)
    monkeypatch.setattr(cf, "QUIET_SECONDS", 0.3)
    chat = host.chat(talk(11))
    await chat.ask()
    host.db.execute("UPDATE context_filter_summaries SET prefix = 'lease'")
    host.restart()
    chat.go_back(1)
    seen, task = chat.start()
    await until(lambda: seen.statuses)
    assert len(gateway.summaries) == 1
    clock.skip(3601)
    await host.completed(seen, task)
    assert "SUMMARY-2" in summary_in(seen.messages)
