import json
import sqlite3

import pytest
from typer.testing import CliRunner

from harness.workloads import reading
from openwebui_context_filter.cli import exports, replay
from openwebui_context_filter.cli.main import app
from tests.chats import FIXTURES, VERSIONS, block, reply, user

EXPORT = (FIXTURES / "export-0.12.4.json").read_text(encoding="utf-8")
(RECORD,) = json.loads(EXPORT)


@pytest.fixture
def run(cf, tmp_path):
    def run(content, *options):
        path = tmp_path / "export.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(app, ["replay", str(path), *options])

    return run


def figures(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["total"]


def test_with_no_argument_it_replays_the_sample(cf):
    output = CliRunner().invoke(app, ["replay"]).stdout
    assert "Sample: twelve" in output
    assert "tool results" in output


@pytest.mark.parametrize("version", VERSIONS)
def test_an_export_of_each_host_is_counted_once(run, version):
    total = figures(run((FIXTURES / f"export-{version}.json").read_bytes(), "--json"))
    assert total["turns"] == 4
    assert total["after"] < total["before"] / 2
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


def test_the_hosts_database_is_an_export_too(run, tmp_path):
    db = sqlite3.connect(path := tmp_path / "webui.db", isolation_level=None)
    db.execute(
        "CREATE TABLE chat AS SELECT 't' AS title, ? AS chat",
        [json.dumps(RECORD["chat"])],
    )
    db.close()
    assert figures(run(path.read_bytes(), "--json")) == figures(run(EXPORT, "--json"))


def test_a_damaged_chat_is_named_and_the_others_are_counted(run):
    result = run(json.dumps([RECORD, RECORD | {"chat": None}, RECORD]), "--json")
    assert figures(result)["turns"] == 8
    assert json.loads(result.stdout)["skipped"] == [2]
    assert "Left out 1 record that cannot be read as a chat" in result.stderr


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


def test_passing_over_trimmed_turns_changes_no_figure(run, monkeypatch):
    chat = json.dumps({"messages": reading([[300]] * 60).messages()})
    quick = figures(run(chat, "--json"))
    monkeypatch.setattr(replay, "trim_step", lambda valves: 10**6)
    assert figures(run(chat, "--json")) == quick


def test_it_calls_a_model_only_when_told_to(run, gateway):
    chat = json.dumps({"messages": reading([[300]] * 12).messages()})
    options = ["--set", "summary_model=summarizer"]
    assert "no_connection" in run(chat, *options).stderr
    assert not gateway.summaries
    run(chat, *options, "--set", f"summary_base_url={gateway.url}")
    assert len(gateway.summaries) == 1


def test_a_title_stays_text(run):
    output = run(json.dumps([RECORD | {"title": "[red]\x1b[2J\ud800"}])).stdout
    assert "[red] [2J" in output


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (EXPORT[:-2], [], "cut off"),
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
    ],
    ids=range(13),
)
def test_bad_input_gets_one_sentence(run, content, options, words):
    result = run(content, *options)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert words in line
