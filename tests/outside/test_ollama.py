"""A real Ollama. Its tiny model writes nonsense, so these check the protocol alone."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.gateway import Gateway
from harness.openwebui import FUNCTION, NEWEST, Chat, Host
from harness.scenes import Scene
from harness.services import Ollama
from harness.workloads import Workload, source_code
from openwebui_context_filter.cli.probe import probe
from openwebui_context_filter.cli.server import Server
from tests.chats import reply, talk, user

MODEL = Ollama.MODEL
# What Ollama logs when it drops messages or cuts one, and when it loads a model.
TRUNCATED, LOADING = "truncating input", "starting runner"


@pytest.fixture(scope="module")
def site(cf):
    with Gateway() as gateway, Ollama() as ollama:
        env = {"ENABLE_OLLAMA_API": "true", "OLLAMA_BASE_URL": ollama.url}
        with Host(NEWEST, gateway, **env) as host:
            host.set_tools(Workload())
            yield host, ollama


@pytest.fixture
def ollama(site):
    """With no model loaded."""
    ollama = site[1]
    ollama.unload()
    logged = len(ollama.log.read_text())
    ollama.new_log = lambda: ollama.log.read_text()[logged:]
    return ollama


@pytest.fixture
def host(site, ollama, monkeypatch):
    """With a new filter, which has heard nothing from Ollama."""
    host = site[0]
    monkeypatch.setenv("OPENWEBUI_API_KEY", host.token)
    host.add_function()
    host.set_model(MODEL, max_tokens=8)
    yield host
    host.settle()
    host.http.delete(f"{FUNCTION}/delete")
    assert "| internal_error |" not in host.log.read_text()


def long_chat(kind):
    """This model spends a tenth more tokens than cl100k on code, and 70% more on German."""
    german = "Die Sicherung läuft jeden Freitag und wird anschließend überprüft. " * 15
    answers = {
        "code": lambda n: source_code(n * 50_000, 1500),
        "German": lambda n: german,
    }
    pairs = ((user(f"Part {n}?"), reply(answers[kind](n))) for n in range(16))
    return [message for pair in pairs for message in pair]


def send(chat, text="Go on."):
    """Returns the prompt's tokens as Ollama counted them. The host has no tools to add."""
    chat.start(text, tool_ids=[])
    chat.wait(0.5)
    assert not chat.reply().get("error")
    return chat.reply()["usage"]["prompt_eval_count"]


def failed_checks(host):
    program = Path(sys.executable).with_name("context-filter")
    done = subprocess.run(
        [program, "doctor", "--url", host.url, "--json"],
        capture_output=True,
    )
    checks = json.loads(done.stdout)["checks"]
    failed = {check["name"]: check for check in checks if not check["ok"]}
    assert done.returncode == bool(failed)
    return failed


def model_report(host):
    return probe(Server(host.url), [MODEL]).models[MODEL]


def test_without_the_filter_ollama_drops_messages_in_silence(host, ollama):
    host.set_valves(mode="off")
    chat = Chat(host, MODEL, long_chat("code"))
    assert send(chat) <= ollama.SERVED
    assert TRUNCATED in ollama.new_log()
    assert not chat.statuses()


@pytest.mark.parametrize("kind", ["code", "German"])
def test_a_long_chat_is_fitted_before_the_model_is_loaded_and_after(host, ollama, kind):
    chat = Chat(host, MODEL, long_chat(kind))
    for _ in range(2):
        assert send(chat) < ollama.SERVED
        assert "left out to fit the 4.1k window" in chat.statuses()[-1]
        assert TRUNCATED not in ollama.new_log()
        assert ollama.loaded_windows() == [ollama.SERVED]
    assert ollama.new_log().count(LOADING) == 1


def test_a_message_larger_than_the_window_is_not_cut_in_silence(host, ollama):
    chat = Chat(host, MODEL)
    send(chat, source_code(0, 20_000))
    assert TRUNCATED in ollama.new_log()
    assert chat.statuses()[-1].startswith("Too large for the 4.1k window")


def test_num_ctx_is_capped_by_the_trained_limit(host, ollama):
    host.set_model(MODEL, max_tokens=8, num_ctx=4 * ollama.TRAINED)
    report = model_report(host)
    assert (report.tokens, report.source) == (ollama.TRAINED, "num_ctx")
    send(Chat(host, MODEL))
    assert ollama.loaded_windows() == [ollama.TRAINED]


@pytest.mark.parametrize("params", [{}, {"num_ctx": 3000}], ids=["default", "num_ctx"])
def test_same_calls_for_a_summary_without_loading_the_model_again(host, ollama, params):
    host.set_model(MODEL, max_tokens=8, **params)
    host.set_valves(
        summary_model="same", summary_max_tokens=16, compress_trigger_turns=10
    )
    logged = len(host.log.read_text())
    send(Chat(host, MODEL, talk(10)))
    host.settle()
    calls = [line for line in ollama.new_log().splitlines() if '"/api/chat"' in line]
    assert "summary_call | protocol=ollama" in host.log.read_text()[logged:]
    assert len(calls) >= 2
    assert all("| 200 |" in line for line in calls)
    assert ollama.new_log().count(LOADING) == 1
    assert ollama.loaded_windows() == [params.get("num_ctx", ollama.SERVED)]


def test_doctor_fails_with_the_fix_until_the_window_is_known(host):
    ((name, check),) = failed_checks(host).items()
    assert name == "window"
    assert check["detail"].startswith(MODEL)
    assert "Set num_ctx" in check["fix"]
    host.set_model(MODEL, num_ctx=4096)
    assert not failed_checks(host)


def test_doctor_passes_once_the_model_has_been_loaded(host):
    send(Chat(host, MODEL))
    assert not failed_checks(host)


def test_doctor_counts_the_tool_specs_that_the_host_really_sends(host):
    assert model_report(host).tool_tokens == 0
    for model in (MODEL, "chat"):
        host.set_model(model, builtin_tools=True, num_ctx=4096)
    host.set_valves(recall="never")
    sent = Chat(host).send("Hello.", tool_ids=[]).tokens
    print(f"Tool specs: {model_report(host).tool_tokens:,} counted, {sent:,} sent")
    assert model_report(host).tool_tokens == pytest.approx(sent, rel=0.15)
    assert "Tool Search" in failed_checks(host)["tools"]["fix"]


@pytest.mark.parametrize("route", ["ollama", "openai"])
def test_the_window_is_the_servers_own_whatever_another_client_loaded(cf, route):
    with Gateway() as gateway, Ollama(served=8192) as ollama:
        env = {
            "ENABLE_OLLAMA_API": str(route == "ollama"),
            "OLLAMA_BASE_URL": ollama.url,
        }
        with Host(NEWEST, gateway, **env) as host:
            if route == "openai":
                host.set_connections((f"{ollama.url}/v1", "", {}))
            host.add_function()
            host.set_valves(max_recent_turns=100)
            ollama.http.post(
                "/api/copy", json={"source": MODEL, "destination": "copy:1"}
            )
            host.get("/api/models?refresh=true")
            host.set_model("copy:1", max_tokens=8)
            other = {"model": MODEL, "options": {"num_ctx": 512}}
            ollama.http.post("/api/generate", json=other)
            assert ollama.loaded_windows() == [512]
            chat = Chat(host, "copy:1", long_chat("code") * 2)
            chat.start("Go on.", tool_ids=[])
            chat.wait(0.5)
            assert "to fit the 8.2k window" in chat.statuses()[-1]
            assert ollama.loaded_windows() == [8192]
            assert TRUNCATED not in ollama.log.read_text()


def second_question(host, ollama):
    """The tokens of its prompt that Ollama had to read, by its log, and the seconds."""
    scene = Scene(host, MODEL)
    scene.chat.attach("handbook.txt", scene.prose(3000))
    send(scene.chat, "What are the rules on travel?")
    send(scene.chat, "And on parking?")
    *_, read = re.findall(r"loading cache slot.* remaining=(\d+)", ollama.new_log())
    return int(read), scene.chat.reply()["usage"]["prompt_eval_duration"] / 1e9


def test_a_second_question_on_a_file_does_not_read_it_again(host, ollama):
    host.set_model(MODEL, max_tokens=8, num_ctx=8192)
    read, seconds = second_question(host, ollama)
    host.post(f"{FUNCTION}/toggle")
    unfiltered, unfiltered_seconds = second_question(host, ollama)
    print(
        f"{read} in {seconds:.1f} s; with no filter {unfiltered} in {unfiltered_seconds:.1f} s"
    )
    assert 10 * read < 3000 < unfiltered
