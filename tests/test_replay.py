import json
import re
import sqlite3

import pytest
from typer.testing import CliRunner

from harness.workloads import call, reading
from openwebui_context_filter.cli import exports
from openwebui_context_filter.cli.main import app
from openwebui_context_filter.plugin.filter import Filter
from tests.chats import FIXTURES, VERSIONS, block, reply, talk, used, user
from tests.chats import result as tool_result

EXPORT = (FIXTURES / "export-0.12.4.json").read_text(encoding="utf-8")
(RECORD,) = json.loads(EXPORT)
LINE, HISTORY = json.dumps(RECORD), RECORD["chat"]["history"]
WORDS = " word" * 10_000


def report(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def figures(result):
    return report(result)["total"]


def bill(result):
    return figures(result)["bill"]


def prose(result):
    return " ".join(result.stdout.split())


def transcript(*messages):
    return json.dumps({"messages": messages})


def test_with_no_argument_it_replays_the_sample(cf):
    output = CliRunner().invoke(app, ["replay"]).stdout
    assert all(
        word in output for word in ("Sample: a handbook", "documents", "tool results")
    )
    assert "No chat costs more" in output


@pytest.mark.parametrize("version", VERSIONS)
def test_an_export_of_each_host_is_counted_once(run, version):
    total = figures(run((FIXTURES / f"export-{version}.json").read_bytes(), "--json"))
    assert total["turns"] == 4
    assert total["bill"]["requests"] == 7
    assert 500 < total["bulk"]["tool results"] < 800
    assert "details blocks" not in total["bulk"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + EXPORT.replace("\n", "\r\n"),
        f"\r\n{json.dumps(RECORD)}\r\n\r\n",
        json.dumps(RECORD["chat"]),
        EXPORT.encode("utf-16"),
    ],
    ids=["BOM and CRLF", "JSON Lines", "bare chat", "UTF-16"],
)
def test_every_way_of_saving_an_export_gives_the_same_figures(
    run, content, monkeypatch
):
    expected = figures(run(EXPORT, "--json"))
    monkeypatch.setattr(exports, "READ_CHARACTERS", 7)
    assert figures(run(content, "--json")) == expected


def test_a_database_gives_the_users_names_and_a_bad_row_is_left_out(run, tmp_path):
    db = sqlite3.connect(path := tmp_path / "webui.db", isolation_level=None)
    db.execute("CREATE TABLE user AS SELECT 'u1' AS id, 'Ada' AS name")
    db.execute("CREATE TABLE chat (title, user_id, chat)")
    for chat in ("{oops", None, 7, b"\xff", json.dumps(RECORD["chat"])):
        db.execute("INSERT INTO chat VALUES (CAST(x'ff' AS TEXT), 'u1', ?)", [chat])
    db.close()
    found = report(run(path.read_bytes(), "--json"))
    assert found["total"] == figures(run(EXPORT, "--json"))
    assert found["skipped"] == [1, 2, 3, 4]
    assert [(u["id"], u["name"]) for u in found["by_user"]] == [("u1", "Ada")]


@pytest.mark.parametrize("characters", [7, 1 << 20], ids=["small reads", "one read"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps([RECORD, RECORD | {"chat": None}, RECORD]),
        json.dumps([RECORD, None, RECORD]),
        json.dumps([RECORD, {"a": "?"}, RECORD], indent=2).replace('"?"', "oops"),
        *(
            f"{LINE}\n{bad}\n{LINE}\n"
            for bad in ("null", "oops", LINE[:500], '{"chat":', '{"a":' * 10**5)
        ),
    ],
    ids=["null chat", "null item", "bad item", "null", "text", "cut", "open", "deep"],
)
def test_a_damaged_record_is_named_and_the_others_are_counted(
    run, content, characters, monkeypatch
):
    monkeypatch.setattr(exports, "READ_CHARACTERS", characters)
    result = run(content, "--json")
    assert (figures(result)["turns"], report(result)["skipped"]) == (8, [2])
    assert result.stderr.startswith("Record 2 is ")
    assert "Left out 1 record that cannot be read as a chat" in result.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"[{LINE}", "Record 2 is cut off"),
        (f"[{LINE}, {LINE[:500]}", "Record 2 is cut off"),
        (f"[{LINE}, oops, {LINE}]", "nothing after it can be read"),
        (f"{LINE}\n{LINE[:-1]},}}", "Record 2 is not valid JSON"),
        (f"// My chats\n{EXPORT}", "Record 1 is not valid JSON"),
    ],
    ids=range(5),
)
def test_the_sound_part_of_a_damaged_file_is_counted(run, content, words):
    result = run(content, "--json")
    assert figures(result)["turns"] == 4
    assert words in result.stderr


def with_history(**changes):
    return json.dumps({"history": HISTORY | changes})


def test_messages_in_a_list_are_read_as_the_tree_that_they_form(run):
    listed = [None, *reversed(HISTORY["messages"].values())]
    result = run(with_history(messages=listed), "--json")
    assert (figures(result), result.stderr) == (figures(run(EXPORT, "--json")), "")
    unlinked = with_history(messages=talk(3), currentId=None)
    assert figures(run(unlinked, "--json"))["turns"] == 3


def test_a_dangling_current_id_gives_the_whole_newest_branch_and_is_reported(run):
    newest_first = dict(reversed(HISTORY["messages"].items()))
    abandoned = reply("No.") | {"parentId": list(newest_first)[-1], "timestamp": 1}
    messages = newest_first | {"abandoned": abandoned}
    result = run(with_history(currentId="gone", messages=messages), "--json")
    assert (figures(result)["turns"], report(result)["skipped"]) == (4, [])
    assert "Record 1 names no current message" in result.stderr


def test_a_gap_in_a_branch_is_reported(run):
    second_reply = list(HISTORY["messages"])[3]
    result = run(
        with_history(messages=HISTORY["messages"] | {second_reply: None}), "--json"
    )
    assert figures(result)["turns"] == 2
    assert "Record 1 has lost a message" in result.stderr


def test_only_the_current_branch_counts_and_a_cycle_ends(run):
    messages = {
        "q": user("q") | {"parentId": "a"},
        "a": reply(block("word " * 500)) | {"parentId": "q"},
        "other": reply("word " * 9000) | {"parentId": "q"},
    }
    total = figures(
        run(json.dumps({"history": {"currentId": "a", "messages": messages}}), "--json")
    )
    assert list(total["bulk"])[0] == "details blocks"
    assert total["before"] < 700


def test_valves_apply_and_the_largest_request_is_set_against_the_window(run):
    chat = json.dumps({"messages": reading([[90_000]]).messages()})
    total = figures(run(chat, "--json", "--set", " Context_Window = 8k"))
    assert total["largest_after"] < total["window"] == 8000 < total["largest_before"]
    assert (total["overflows_before"], total["overflows_after"]) == (2, 0)


def test_every_round_is_billed_and_a_repeated_prefix_costs_a_tenth(run):
    rounds = [*used(WORDS, key="a"), *used(WORDS, key="b")]
    found = bill(run(transcript(user(WORDS), *rounds, reply()), "--json"))
    assert found["requests"] == 3
    assert found["before"] == pytest.approx(10_000 + 11_000 + 12_000, rel=0.01)


def test_each_model_has_its_own_cache_and_its_own_total(run):
    turns = [user(WORDS), reply(model="a"), user(), reply(model="a")]
    found = report(run(transcript(*turns, user(), reply(model="b")), "--json"))
    bills = {model["id"]: model["bill"]["before"] for model in found["by_model"]}
    assert bills == pytest.approx({"a": 11_000, "b": 10_000}, rel=0.01)


def test_a_cache_mark_that_moves_does_not_lose_the_discount(run):
    chat = transcript(*talk(3, words=3000))
    marked = bill(run(chat, "--json", "--set", "cache_control=always"))
    assert marked["after"] == marked["before"]


def test_the_bills_of_a_users_chats_are_added_up(run):
    records = [RECORD | {"user_id": name} for name in ("b", "a", "a")]
    found = report(run(json.dumps(records), "--json"))
    one = found["chats"][0]["bill"]["after"]
    totals = [(u["id"], u["chats"], u["bill"]["after"]) for u in found["by_user"]]
    assert totals == [("a", 2, 2 * one), ("b", 1, one)]


def test_a_chat_that_costs_more_with_the_filter_is_named(run):
    # Removing a result breaks the cached prefix that the long reply after it was in.
    turn = [user(), *used("word " * 4000), reply(WORDS * 3, call("ls", {}, "b"))]
    messages = [*turn, tool_result("b", "ok"), reply(), *talk(1)]
    chats = json.dumps([{"title": "Dear", "messages": messages}, {"messages": talk(2)}])
    assert report(run(chats, "--json"))["costlier_chats"] == 1
    assert "would not pay in 1 of 2 chats" in prose(run(chats))
    assert re.search(r"Dear: \S+ tokens more", prose(run(chats)))
    assert "No chat costs more" in prose(run(transcript(*talk(2))))


def test_requests_that_overflow_are_set_apart(run):
    chat = transcript(user("word " * 1000), *used(WORDS), reply())
    found = bill(run(chat, "--json", "--set", "context_window=8k"))
    assert (found["overflows_before"], found["overflows_after"]) == (1, 0)
    assert found["comparable_before"] == pytest.approx(1000, rel=0.1)
    assert found["before"] > 11_000
    assert "would refuse" in prose(run(chat, "--set", "context_window=8k"))
    assert "would refuse" not in prose(run(chat))


def test_a_chat_that_used_tools_is_sent_with_tools(run, monkeypatch):
    offered, request = [], Filter.request

    async def noting(self, body, **hook_arguments):
        offered.append([tool["function"]["name"] for tool in body.get("tools", [])])
        return await request(self, body, **hook_arguments)

    monkeypatch.setattr(Filter, "request", noting)
    for messages, names in [
        ([user(), *used("ok", "grep"), reply()], ["grep"]),
        ([user(), reply(block("ok", "find"))], ["find"]),
        (talk(1), []),
    ]:
        offered.clear()
        run(transcript(*messages))
        assert offered[0] == names


def test_a_summarizer_is_called_only_when_told_to_and_then_billed(run, gateway):
    chat = transcript(*talk(14, words=300))
    options = ["--json", "--set", "summary_model=summarizer"]
    options += ["--set", "compress_trigger_turns=10"]
    result = run(chat, *options)
    assert (gateway.summaries, result.stderr) == ([], "")
    assert report(result)["summarizer"] == "estimate"
    assert "an estimate: no model was called" in prose(run(chat, *options[1:]))
    found = bill(run(chat, *options, "--set", f"summary_base_url={gateway.url}"))
    (summary,) = gateway.summaries
    assert found["summary_calls"] == 1
    assert summary.tokens < found["summarizer"] < summary.tokens + 700
    assert found["after"] > found["before"] + found["summarizer"]
    assert bill(result)["summarizer"] == pytest.approx(found["summarizer"], rel=0.1)
    assert bill(run(chat, *options, "--set", "summary_model="))["summarizer"] == 0


@pytest.mark.parametrize(
    ("typed", "amount", "shown"),
    [
        ("3", 3, "3.00"),
        ("$3", 3, "$3.00"),
        (" 2,50 € ", 2.5, "€2.50"),
        ("0,075", 0.075, "0.0750"),
        ("1.25 usd", 1.25, "1.25 USD"),
        ("$15/MTok", 15, "$15.00"),
    ],
)
def test_a_price_is_read_as_people_type_it(run, typed, amount, shown):
    total = figures(run(EXPORT, "--json", "--price", typed))
    tokens = {side: total["bill"][side] for side in ("before", "after")}
    assert total["cost"] == pytest.approx(
        {side: count * amount / 1e6 for side, count in tokens.items()}
    )
    assert f"at {shown} a million" in prose(run(EXPORT, "--price", typed))


def test_the_tables_keep_one_line_a_row_in_80_columns(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    messages = [user(), reply(block(WORDS * 15)), *talk(100)]
    chat = {"title": "A long title " * 9, "user_id": "An id " * 9, "messages": messages}
    lines = run(json.dumps(chat), "--price", "9000 USD").stdout.splitlines()
    assert re.fullmatch(r"A long title.*… +101 .*/128k details blocks", lines[3])
    assert [line for line in lines if re.fullmatch(r"An id.*… .* USD .* USD", line)]


def test_titles_users_and_models_stay_text(run):
    name = "[red]\x1b[2J\ud800"
    chat = {"title": name, "user_id": name, "messages": [user(), reply(model=name)]}
    assert run(json.dumps(chat)).stdout.count("[red] [2J") == 3


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (EXPORT[:3000], [], "cut off"),
        ("", [], "no chats"),
        ("name,age\n", [], "not an Open WebUI"),
        (b"\x89PNG\r\n\x1a\n\0\0", [], "not an Open WebUI"),
        ('[{"mapping": {}}]', [], "not an Open WebUI"),
        ('{"messages": [1]}', [], "not an Open WebUI"),
        ('{"messages": [{"role": "human"}]}', [], "not an Open WebUI"),
        ('{"a": oops, "b": "more and more text"}', [], "not valid JSON"),
        ('{"a":' * 10**5, [], "nested too deeply"),
        (EXPORT, ["--set", "freeze_turn=1"], "nearest is 'freeze_turns'"),
        (EXPORT, ["--set", "freeze_turns=few"], "valid integer"),
        (EXPORT, ["--set", "freeze_turns=-1"], "at least 0"),
        (EXPORT, ["--price", "cheap"], "not a price"),
        (EXPORT, ["--price", "-3"], "not a price"),
        (EXPORT, ["--price", ".50"], "needs the quotes"),
        (EXPORT, ["--price", "1,250"], "write 1250 or 1.250"),
    ],
    ids=range(16),
)
def test_bad_input_gets_one_sentence(run, content, options, words):
    result = run(content, *options)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert words in line
