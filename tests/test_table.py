import asyncio
import sqlite3
import sys
import types

import pytest
import sqlalchemy

from harness.workloads import Workload
from tests.chats import FIXTURES, Session, marks, talk, text, user


@pytest.fixture
def db(tmp_path, monkeypatch):
    """The little of a host that the store needs: an engine, and a table of chats."""
    path = tmp_path / "webui.db"
    engine = sqlalchemy.create_engine(
        f"sqlite:///{path}", connect_args={"timeout": 0.1}
    )
    for name, values in {
        "env": {"DATABASE_SCHEMA": None},
        "internal.db": {"engine": engine},
    }.items():
        monkeypatch.setitem(
            sys.modules, f"open_webui.{name}", types.SimpleNamespace(**values)
        )
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(
        "CREATE TABLE chat (id); INSERT INTO chat VALUES ('chat-1'), ('chat-2')"
    )
    yield connection
    connection.close()
    engine.dispose()


def rows(db):
    return db.execute(
        "SELECT chat_id, turns FROM context_filter_summaries ORDER BY 1, 2"
    ).fetchall()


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


async def test_a_table_of_format_1_opens_whole(summarizing, gateway, db):
    db.executescript((FIXTURES / "summaries-format-1.sql").read_text(encoding="utf-8"))
    sent = await Session(summarizing()).request([*stored_chat().messages(), user()])
    assert "SUMMARY-1 MARK-0000" in sent[0]["content"]
    assert "5.txt" in sent[0]["content"]
    assert marks(sent) == [*range(12), 5001, 5005, 5009]
    assert not gateway.summaries


async def test_rows_are_bounded_per_chat_and_swept_with_it(cf, summarizing, db):
    subject = summarizing()
    for turns in range(11, 80, 6):
        await Session(subject).request([*talk(turns), user()])
    await Session(subject, "chat-2").request([*talk(11), user()])
    assert rows(db) == [("chat-1", turns) for turns in range(30, 73, 6)] + [
        ("chat-2", 6)
    ]
    db.execute("DELETE FROM chat WHERE id = 'chat-1'")
    await subject._jobs.store.run(cf.SummaryTable.sweep)
    assert rows(db) == [("chat-2", 6)]


@pytest.mark.parametrize("chat_id", ["", "local:s", "temporary:s", "channel:c"])
async def test_unsaved_chats_never_touch_the_table(summarizing, db, chat_id):
    assert "SUMMARY" in text(
        await Session(summarizing(), chat_id).request([*talk(11), user()])
    )
    assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("chat",)]


async def test_a_made_up_chat_id_leaves_no_row(summarizing, gateway, db):
    subject = summarizing()
    for turns in (11, 17):
        assert "SUMMARY" in text(
            await Session(subject, "other").request([*talk(turns), user()])
        )
    assert "SUMMARY-1" in gateway.summaries[1].text
    assert rows(db) == []


async def test_a_locked_database_means_memory_and_the_summary_is_stored_later(
    summarizing, gateway, db, caplog
):
    db.execute("BEGIN EXCLUSIVE")
    session = Session(subject := summarizing())
    assert "SUMMARY-1" in text(await session.request([*talk(11), user()]))
    assert "store_failed" in caplog.text
    db.execute("COMMIT")
    subject._jobs.store.resting_until = 0
    await session.end()
    assert rows(db) == [("chat-1", 6)]


async def test_a_worker_does_not_wait_for_a_lease_that_it_could_not_release(
    cf, db, monkeypatch
):
    def locked(*arguments):
        raise sqlite3.OperationalError

    monkeypatch.setattr(cf, "LEASE_SECONDS", 3600)
    store, scope = cf.Store(), cf.Scope("user-1", "chat-1")
    with monkeypatch.context() as patch:
        patch.setattr(cf.SummaryTable, "release", locked)
        async with store.lease(scope):
            pass
    assert not store.table.claim(scope, "another worker")
    store.resting_until = 0
    async with asyncio.timeout(10), store.lease(scope):
        pass
    assert store.table.claim(scope, "another worker")


def test_a_lease_excludes_others_until_it_runs_out(cf, db):
    table, scope = cf.host_table(), cf.Scope("user-1", "chat-1")
    assert [table.claim(scope, holder) for holder in "aba"] == [True, False, True]
    db.execute("UPDATE context_filter_summaries SET updated_at = updated_at - 60")
    assert [table.claim(scope, holder) for holder in "ba"] == [True, False]
