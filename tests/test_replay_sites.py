"""`replay` with what a host saves beside the text: valves, documents and usage."""

import json
import sqlite3

import pytest

from tests.chats import reply, talk, used, user
from tests.test_replay import WORDS, bill, prose, report, transcript

JANUARY, FEBRUARY = 1_799_000_000, 1_802_000_000
FILE = {"source": {"type": "file", "name": "a.txt", "url": "1"}, "document": [WORDS]}


@pytest.fixture
def database(tmp_path):
    def database(messages, valves=None, models=()):
        """`valves` is the stored column, and each model is (id, base, capabilities)."""
        (path := tmp_path / "webui.db").unlink(missing_ok=True)
        db = sqlite3.connect(path, isolation_level=None)
        db.execute("CREATE TABLE chat AS SELECT ? AS chat", [transcript(*messages)])
        db.execute("CREATE TABLE function (content, valves, is_active, updated_at)")
        db.execute("""INSERT INTO function VALUES ('other', '{"mode": "off"}', 1, 2)""")
        if valves is not None:
            row = "log('[ContextFilter]')", json.dumps(valves)
            db.execute("INSERT INTO function VALUES (?, ?, 1, 1)", row)
        db.execute("CREATE TABLE model (id, name, base_model_id, meta)")
        for name, base, capabilities in models:
            row = name, name, base, json.dumps({"capabilities": capabilities})
            db.execute("INSERT INTO model VALUES (?, ?, ?, ?)", row)
        db.close()
        return path.read_bytes()

    return database


def test_stored_valves_apply_by_a_models_base_unless_set_overrides_them(run, database):
    valves = {"model_windows": "llama* = 8k", "freeze_turns": None}
    saved = database([user(), reply(model="tutor")], valves, [("tutor", "llama3", {})])
    found = report(run(saved, "--json"))
    assert (found["valves"], found["total"]["window"]) == ("stored", 8000)
    assert "stored in the database" in prose(run(saved))
    options = "--json", "--set", "model_settings=tutor: context_window=16k"
    assert report(run(saved, *options))["total"]["window"] == 16_000


def test_a_summarizer_is_assumed_only_where_no_valves_are_stored(run, database):
    chat = talk(14, words=3000)
    assert bill(run(database(chat), "--json"))["summary_calls"] == 1
    assert bill(run(database(chat, {}), "--json"))["summary_calls"] == 0
    assert "encrypted" in prose(run(database(chat, "gAAAAAB")))


def test_a_stored_address_is_not_called_and_a_stored_key_goes_nowhere(
    run, database, gateway
):
    valves = {"summary_model": "summarizer", "summary_base_url": gateway.url}
    saved = database(talk(14, words=3000), valves | {"summary_api_key": "secret"})
    assert (bill(run(saved, "--json"))["summary_calls"], gateway.summaries) == (1, [])
    run(saved, "--set", f"summary_base_url={gateway.url}")
    assert ["authorization" in call.headers for call in gateway.summaries] == [False]


def test_a_stored_valve_that_cannot_be_read_is_named(run, database):
    saved = database(talk(1), {"freeze_turns": "few"})
    assert "freeze_turns" in run(saved).stderr
    assert run(saved, "--set", "freeze_turns=2").exit_code == 0


def test_a_whole_file_is_paid_in_every_turn_without_the_filter_and_once_with_it(run):
    turns = [m for n in range(4) for m in (user(f"Why {n}?"), reply(sources=[FILE]))]
    total = report(run(transcript(*turns), "--json"))["total"]
    assert total["bulk"]["documents"] == 10_000
    assert total["bill"]["before"] == pytest.approx(40_000, rel=0.02)
    assert total["bill"]["after"] == pytest.approx(13_000, rel=0.02)


@pytest.mark.parametrize(
    "source",
    [{"name": "Summary of the first 6 turns"}, {"type": "file", "name": "a.txt"}, None],
    ids=["only shown", "a tool's", "damaged"],
)
def test_a_source_that_was_not_sent_as_a_document_is_not_billed(run, source):
    call, result = used(json.dumps({"filename": "a.txt"}), "view_file")
    answer = reply(sources=[FILE | {"source": source}])
    assert bill(run(transcript(user(), call, result, answer), "--json"))["before"] < 300


def test_what_no_chat_saves_is_sized_from_usage_or_from_the_models_record(
    run, database
):
    def billed(saved):
        return round(bill(run(saved, "--json"))["before"], -3)

    assert (
        billed(transcript(user(WORDS), reply(usage={"prompt_tokens": 13_000})))
        == 13_000
    )
    chat = [user(WORDS), reply(model="a")]
    assert billed(database(chat, models=[("a", None, {})])) == 15_000
    assert (
        billed(database(chat, models=[("a", None, {"builtin_tools": False})])) == 10_000
    )


def test_real_usage_is_by_model_and_month_on_every_branch_and_once_for_a_clone(run):
    cached = {"prompt_tokens": 400, "input_tokens": 1000}
    cached["prompt_tokens_details"] = {"cached_tokens": 900}
    replies = [
        ("a", JANUARY, cached),
        ("a", JANUARY + 1, {"prompt_tokens": 500.0}),
        ("a", JANUARY + 2, None),
        ("a", 1000 * FEBRUARY, {"prompt_eval_count": "70"}),
        ("b", "soon", "none"),
    ]
    messages = {"q": user()} | {
        str(n): reply(id=n + 1, parentId="q", model=model, timestamp=at, usage=usage)
        for n, (model, at, usage) in enumerate(replies)
    }
    export = json.dumps([{"history": {"currentId": "0", "messages": messages}}] * 2)
    assert [tuple(row.values()) for row in report(run(export, "--json"))["actual"]] == [
        ("a", "2027-01", 3, 1, 1500, 900, 0.9),
        ("a", "2027-02", 1, 0, 70, 0, None),
        ("b", "", 1, 1, 0, 0, None),
    ]
    assert "a 2027-01 3 1 1.5k 90%" in prose(run(export))
    assert "no usage from the provider: 2 of 5" in prose(run(export))
