"""`install` and `doctor` against a mock of Open WebUI's REST API."""

import copy
import json
import re

import httpx
import pytest
import respx
from typer.testing import CliRunner

from harness.openwebui import FUNCTION
from harness.plugin import FILE
from openwebui_context_filter.cli import install
from openwebui_context_filter.cli.main import app

URL = "http://127.0.0.1:9"
RECORD, PROBE = "/api/v1/models/model", "/api/chat/completions"
TASKS = "/api/v1/tasks/config"
MODEL = {
    "tokens": 128_000,
    "source": "context_window",
    "known": True,
    "ollama": False,
    "tool_tokens": 0,
    "settings": {},
}
OLLAMA = MODEL | {"tokens": 8192, "source": "num_ctx", "ollama": True}
ASSUMED = MODEL | {"source": "assumed", "known": False}
REPORT = {"models": {"chat": MODEL}, "problems": []}
INSTALLED = {
    "id": "context_filter",
    "name": "Context Filter",
    "type": "filter",
    "is_active": True,
    "is_global": True,
    "meta": {"description": "Ours"},
}
ANSWERS = {
    "/api/config": {"version": "0.12.4", "features": {}},
    "/api/v1/functions/": [INSTALLED],
    "/api/v1/functions/list": [],
    FUNCTION: INSTALLED | {"content": "KEY = 'context_filter_probe'"},
    f"{FUNCTION}/valves": {"summary_model": ""},
    "/api/models": {
        "data": [
            {"id": "chat", "name": "Chat", "info": {"meta": {"filterIds": ["other"]}}},
            {"id": "agent.run", "pipe": {"type": "pipe"}},
        ]
    },
    RECORD: {"id": "chat", "meta": {}, "params": {"seed": 1}, "write_access": True},
    "/api/v1/chats/config": {"ENABLE_CONTEXT_COMPACTION": False},
    TASKS: {
        "TASK_MODEL": "chat",
        "TASK_MODEL_EXTERNAL": "",
        "ENABLE_TAGS_GENERATION": False,
    },
    "/api/v1/chats/new": {"id": "c1"},
    "/api/v1/chats/c1": {"chat": {}},
}


class MockHost:
    """Answers from `answers`, by path, and notes in `posted` what else is sent."""

    def __init__(self):
        self.answers, self.posted = copy.deepcopy(ANSWERS), {}
        self.report(**REPORT)

    def report(self, **report):
        detail = json.dumps({"context_filter_probe": report})
        self.answers[PROBE] = httpx.Response(400, json={"detail": detail})

    def __call__(self, request):
        if request.url.path not in self.answers:
            self.posted[request.url.path] = json.loads(request.content or "null")
        answer = self.answers.get(request.url.path, {})
        if isinstance(answer, httpx.Response):
            return answer
        return httpx.Response(200, text=json.dumps(answer))


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("OPENWEBUI_API_KEY", "only-for-tests")
    host = MockHost()
    with respx.mock(assert_all_called=False) as router:
        router.route().mock(side_effect=host)
        yield host


def command(name, *options):
    return CliRunner().invoke(
        app, [name, "--url", URL, *options], catch_exceptions=False
    )


def checks(host, name, **report):
    host.report(**REPORT | report)
    found = json.loads(command("doctor", "--json").stdout)["checks"]
    return [check for check in found if check["name"] == name]


def details(found):
    return [check["detail"] for check in found]


def test_doctor_passes_a_sound_install(host):
    host.answers[FUNCTION]["content"] = FILE.read_text(encoding="utf-8")
    result = command("doctor")
    assert result.exit_code == 0, result.output
    assert "chat: 128,000 tokens from context_window" in result.stdout
    assert "none set" in result.stdout


def test_alike_models_share_a_line_and_an_assumed_window_gets_a_hint(host):
    found = checks(host, "window", models={"a": OLLAMA, "b": ASSUMED, "c": OLLAMA})
    assert [check["ok"] for check in found] == [True, True]
    assert found[0]["detail"] == "a, c: 8,192 tokens from num_ctx"
    assert "model_settings line such as `b: context_window=32k`" in found[1]["detail"]


def test_an_ollama_model_with_an_unknown_window_fails(host):
    models = {"llama:8b": ASSUMED | {"ollama": True}, "chat": ASSUMED}
    ollama, other = checks(host, "window", models=models)
    assert (ollama["ok"], other["ok"]) == (False, True)
    assert "num_ctx in the model's Advanced Params" in ollama["fix"]
    assert "`llama:8b: context_window=32k`" in ollama["fix"]


def test_an_ollama_model_fails_when_tools_take_more_than_half_of_its_window(host):
    models = {
        "half": OLLAMA | {"tool_tokens": 4096},
        "more": OLLAMA | {"tool_tokens": 4097},
        "hosted": MODEL | {"tool_tokens": 100_000},
    }
    (check,) = checks(host, "tools", models=models)
    assert check["detail"] == "more: tool specs take 4,097 of 8,192 tokens"
    assert not check["ok"]
    assert all(fix in check["fix"] for fix in ("Tool Search", "Builtin", "num_ctx"))


def test_each_models_own_settings_are_shown(host):
    own = MODEL | {"settings": {"mode": "fit", "tool_notes": False}}
    found = checks(host, "settings", models={"a": own, "b": MODEL, "c": own})
    assert details(found) == ["a, c: mode=fit, tool_notes=false"]


def test_waste_is_noted_with_its_fix_and_fails_nothing(host):
    host.answers[FUNCTION]["content"] = FILE.read_text(encoding="utf-8")
    assert "note" not in command("doctor").stdout
    wasteful = MODEL | {"clock": "{{CURRENT_TIME}}", "uncached": "anthropic"}
    host.report(models={"a": wasteful, "b": MODEL}, problems=[])
    host.answers[TASKS] |= {"ENABLE_FOLLOW_UP_GENERATION": True}
    result = command("doctor")
    assert result.exit_code == 0
    notes = re.findall(r"^note (\w+) +(.*)\n +Fix: (.*)", result.stdout, re.MULTILINE)
    clock, cache, tasks = (" ".join(note) for note in notes)
    assert re.match(r"clock a: \{\{CURRENT_TIME.*Use \{\{CURRENT_DATE}}", clock)
    assert re.match(r"cache a: Anthropic's.*LiteLLM", cache)
    assert re.match(r"tasks chat, agent.run: .* follow-ups.*Task Model", tasks)


@pytest.mark.parametrize(
    ("external", "named"), [("", ["agent.run"]), ("gone", ["agent.run"]), ("chat", [])]
)
def test_a_task_model_counts_for_its_kind_of_connection_if_it_exists(
    host, external, named
):
    host.answers["/api/models"]["data"][0]["connection_type"] = "local"
    host.answers[TASKS] |= {
        "ENABLE_TITLE_GENERATION": True,
        "TASK_MODEL_EXTERNAL": external,
    }
    assert [line.partition(":")[0] for line in details(checks(host, "tasks"))] == named


def test_bad_valves_that_only_the_host_sees_fail_and_none_is_named_twice(host):
    host.answers[f"{FUNCTION}/valves"] = {"freeze_turns": -1}
    (local,) = details(checks(host, "valves"))
    (check,) = checks(host, "valves", problems=[local, "no model 'x'"])
    assert check["detail"] == f"{local}; no model 'x'"
    host.answers[f"{FUNCTION}/valves"] = {}
    assert not checks(host, "valves", problems=["no model 'x'"])[0]["ok"]


def test_the_summarizers_trial_is_told(host):
    answered = checks(host, "summarizer", summarizer={"route": "pipe", "seconds": 1.26})
    assert details(answered) == ["answered over pipe in 1.3 s"]
    failure = {"reason": "timeout", "detail": "too slow"}
    (check,) = checks(host, "summarizer", summarizer=failure)
    assert (check["ok"], check["detail"]) == (False, "too slow [timeout]")
    assert "summary_timeout_seconds" in check["fix"]


@pytest.mark.parametrize(("version", "is_old"), [("0.11.1", True), ("0.11.2", False)])
def test_an_older_host_is_told_what_it_gets(host, version, is_old):
    host.answers["/api/config"]["version"] = version
    (detail,) = details(checks(host, "host"))
    assert ("automatic search instead of the recall tool" in detail) == is_old


def test_the_report_of_another_release_fails_one_check(host):
    host.report(windows={"chat": [128_000, "context_window"]})
    assert "FAIL runs" in command("doctor").stdout


def test_a_models_name_stays_text(host):
    host.report(models={"[red]\x1b[2J": ASSUMED | {"ollama": True}}, problems=[])
    assert command("doctor").stdout.count("[red] [2J") == 2


@pytest.mark.parametrize("summarizer", ["same", "SAME", "agent.run"])
def test_the_summarizer_may_be_the_answering_model_or_a_pipe(host, summarizer):
    result = command("install", "--global", "--set", f"summary_model={summarizer}")
    assert result.exit_code == 0, result.output
    saved = host.posted[f"{FUNCTION}/valves/update"]
    assert saved["summary_model"].lower() == summarizer.lower()


@pytest.mark.parametrize(
    "record",
    [ANSWERS[RECORD] | {"params": {}, "write_access": False}, httpx.Response(401)],
    ids=["read-only", "no access"],
)
def test_a_model_that_the_admin_may_not_edit_stops_install_before_any_change(
    host, record
):
    host.answers[RECORD] = record
    result = command("install", "--model", "chat")
    assert (result.exit_code, host.posted) == (1, {})
    assert "may not edit the model 'chat'" in result.stderr


def with_one_value_changed(value):
    """Copies of `value` in which it, or any one value within it, is of another kind."""
    yield from (None, 7, float("nan"), "x\0", [], [None], {}, {"a": 1})
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: v} for v in with_one_value_changed(inner))
    elif isinstance(value, list) and value:
        yield from ([v, *value[1:]] for v in with_one_value_changed(value[0]))


@pytest.fixture
def quick(monkeypatch):
    """Building the plugin and loading certificates would take most of each run."""
    monkeypatch.setattr(install, "bundle", lambda: "")
    client = httpx.Client()
    monkeypatch.setattr(httpx, "Client", lambda **options: client)


@pytest.mark.parametrize("path", ANSWERS)
def test_unexpected_json_gets_at_most_one_sentence(host, quick, path):
    for answer in with_one_value_changed(ANSWERS[path]):
        host.answers[path] = answer
        for line in (
            ["doctor"],
            ["install", "--model", "chat", "--set", "recall=never"],
        ):
            assert len(command(*line).stderr.splitlines()) <= 1, answer


def test_an_unexpected_report_never_ends_doctor(host, quick):
    report = REPORT | {"summarizer": {"route": "pipe", "seconds": 1}}
    for changed in with_one_value_changed({"context_filter_probe": report}):
        host.answers[PROBE] = httpx.Response(400, json={"detail": json.dumps(changed)})
        assert "alone" in command("doctor").stdout, changed


def test_unexpected_valves_are_not_overwritten(host):
    host.answers[f"{FUNCTION}/valves"] = ["summary_model"]
    result = command("install", "--global", "--set", "recall=never")
    assert (result.exit_code, host.posted) == (1, {})
    assert "something that Open WebUI would not" in result.stderr
