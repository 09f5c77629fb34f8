"""The command as a user gets it: from a wheel, outside the checkout."""

import json
import os
import subprocess

import pytest

from harness import installs
from harness.gateway import Raw
from harness.openwebui import FUNCTION, NEWEST, Chat, Host, free_port, until
from harness.plugin import FILE
from harness.scenes import SCENES, Scene
from tests.chats import COUNTS, talk


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    installs.uv("build", "--wheel", "--out-dir", folder, FILE.parent)
    installs.environment(folder / "venv", *folder.glob("*.whl"))
    return folder / "venv" / "bin" / "context-filter"


@pytest.fixture
def command(program, tmp_path):
    def command(host, name, *options, key=None, url=None):
        env = os.environ | {"OPENWEBUI_API_KEY": key or host.token}
        line = [program, name, "--url", url or host.url, *options]
        return subprocess.run(
            line, env=env, cwd=tmp_path, capture_output=True, text=True
        )

    return command


def failures(result):
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return {
        check["name"]: check["detail"] for check in report["checks"] if not check["ok"]
    }


def added_account(host, role):
    """Returns its token."""
    account = {
        "name": "User",
        "email": "user@example.com",
        "password": "only-for-tests-2",
        "role": role,
    }
    return host.post("/api/v1/auths/add", account)["token"]


def share(host, model, *permissions):
    everyone = {"principal_type": "user", "principal_id": "*"}
    grants = [everyone | {"permission": each} for each in permissions]
    form = {"id": model, "access_grants": grants}
    host.post("/api/v1/models/model/access/update", form)


def test_the_command_runs_from_a_wheel_and_from_a_git_url(cf, program, tmp_path):
    installs.environment(tmp_path / "venv", f"git+{FILE.parent.as_uri()}")
    for installed in (program, tmp_path / "venv" / "bin" / "context-filter"):
        assert "Sample" in subprocess.check_output(
            [installed, "replay"], cwd=tmp_path, text=True
        )


def test_doctor_fails_install_succeeds_twice_and_doctor_passes(
    bare_host, gateway, command
):
    host = bare_host
    key = host.post("/api/v1/auths/api_key")["api_key"]
    assert list(failures(command(host, "doctor", "--json", key=key))) == ["installed"]
    options = [
        "--model",
        "chat",
        "--model",
        "Claude-Chat",
        "--set",
        "summary_model=Summarizer",
        "--set",
        "context_window=64k",
    ]
    assert command(host, "install", *options, key=key).returncode == 0
    state = host.get(FUNCTION), host.get("/api/v1/models/model?id=chat")
    assert command(host, "install", *options, key=key).stdout == "Nothing to change.\n"
    assert state == (host.get(FUNCTION), host.get("/api/v1/models/model?id=chat"))
    assert state[0]["content"] == FILE.read_text(encoding="utf-8")

    chats = host.get("/api/v1/chats/list")
    report = command(host, "doctor", key=key)
    assert report.returncode == 0, report.stdout
    assert "answered over chat_completions" in report.stdout
    assert "chat: 64,000 tokens from context_window" in report.stdout
    assert (len(gateway.summaries), gateway.chats, host.get("/api/v1/chats/list")) == (
        1,
        [],
        chats,
    )
    assert "SUMMARY" in Chat(host, history=talk(11, 3000)).send("Go on.").text

    gateway.faults.append(Raw(401))
    assert (
        "refused the key" in failures(command(host, "doctor", "--json"))["summarizer"]
    )
    host.post(f"{FUNCTION}/toggle")
    assert failures(command(host, "doctor", "--json")) == {
        "active": "the function is inactive"
    }


@pytest.mark.on("0.9.1", "0.11.0", NEWEST)
def test_doctor_names_the_route_of_a_pipe_and_of_same(bare_host, gateway, command):
    bare_host.add_pipe()
    command(bare_host, "install", "--model", "chat")
    for summary_model, route in {"piped": "pipe", "same": "chat_completions"}.items():
        bare_host.set_valves(summary_model=summary_model)
        report = command(bare_host, "doctor")
        assert report.returncode == 0, report.stdout
        assert f"answered over {route}" in report.stdout
    assert [call.body["model"] for call in gateway.summaries] == ["piped", "chat"]


def test_an_upgrade_keeps_the_valves_and_all_of_a_models_settings(bare_host, command):
    host = bare_host
    host.add_function(FILE.read_text(encoding="utf-8") + "\nOLD = 1\n")
    host.post(f"{FUNCTION}/toggle/global")
    host.set_valves(freeze_turns=2, summary_api_key="kept")
    grant = {"principal_type": "user", "principal_id": "*", "permission": "read"}
    meta = {"filterIds": ["other"], "description": "Mine"}
    form = {
        "id": "a/b",
        "name": "B",
        "base_model_id": "chat",
        "meta": meta,
        "params": {"seed": 1},
    }
    host.post("/api/v1/models/create", form | {"access_grants": [grant]})
    assert "current" in failures(command(host, "doctor", "--json"))
    assert (
        command(host, "install", "--model", "a/b", "--set", "recall=Never").returncode
        == 0
    )
    assert host.get(f"{FUNCTION}/valves") == {
        "freeze_turns": 2,
        "summary_api_key": "kept",
        "recall": "never",
        **COUNTS,
    }
    model = host.get("/api/v1/models/model?id=a/b")
    assert (model["meta"]["filterIds"], model["meta"]["description"]) == (
        ["other", "context_filter"],
        "Mine",
    )
    assert (model["params"], model["base_model_id"]) == ({"seed": 1}, "chat")
    assert [grant.items() <= kept.items() for kept in model["access_grants"]] == [True]
    assert not failures(command(host, "doctor", "--json"))


@pytest.mark.parametrize("version", ["0.11.0", NEWEST])
def test_an_admin_who_may_only_read_a_model_is_refused(version, gateway, command):
    with Host(version, gateway, BYPASS_ADMIN_ACCESS_CONTROL="false") as host:
        token = added_account(host, "admin")
        host.set_model("tutor", base="chat", system="Teach.")
        share(host, "tutor", "read")
        record = host.get("/api/v1/models/model?id=tutor")
        options = ["--model", "chat", "--model", "tutor"]

        refused = command(host, "install", *options, key=token)
        (line,) = refused.stderr.splitlines()
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "may not edit the model 'tutor'" in line
        assert host.get("/api/v1/models/model?id=tutor") == record
        assert host.get("/api/v1/functions/") == []

        share(host, "tutor", "read", "write")
        assert command(host, "install", *options, key=token).returncode == 0
        changed = host.get("/api/v1/models/model?id=tutor")
        assert changed["meta"]["filterIds"] == ["context_filter"]
        assert changed["params"]["system"] == "Teach."


def test_replay_names_the_users_of_the_hosts_database(bare_host, program):
    Chat(bare_host, history=talk(2)).send("Go on.")
    line = [program, "replay", bare_host.folder / "webui.db", "--json"]
    report = json.loads(subprocess.check_output(line))
    assert "Admin" in [user["name"] for user in report["by_user"]]
    assert "chat" in [model["id"] for model in report["by_model"]]


def test_doctor_notes_waste_until_its_fix_is_made(host, gateway, command):
    def notes():
        report = json.loads(command(host, "doctor", "--json").stdout)
        assert report["ok"]
        return {
            check["name"]: check["detail"] for check in report["checks"] if check["fix"]
        }

    host.set_model("chat", system="It is {{CURRENT_DATETIME}}.")
    options = {"model_ids": ["claude-5"], "api_type": "responses"}
    host.set_connections((f"{gateway.root}/other/v1", "key", options))
    until(lambda: "claude-5" in str(host.get("/api/models?refresh=true")))
    tasks = "/api/v1/tasks/config", "/api/v1/tasks/config/update"
    with host.configured(*tasks, ENABLE_TITLE_GENERATION=True):
        found = notes()
        assert found["clock"].startswith("chat: {{CURRENT_DATETIME}}")
        assert found["cache"].startswith("claude-5: ")
        assert "also writes titles," in found["tasks"]

        host.set_model("chat", system="It is {{CURRENT_DATE}}.")
        host.set_connections()
        until(lambda: "claude-5" not in str(host.get("/api/models?refresh=true")))
        with host.configured(*tasks, TASK_MODEL_EXTERNAL="summarizer"):
            assert notes() == {}


def test_replay_agrees_with_the_gateways_bill(gateway, program):
    """On a host of its own, since the shared one holds other tests' chats."""

    def played(name):
        host.http.delete("/api/v1/chats/").raise_for_status()
        host.post(f"{FUNCTION}/toggle")
        gateway.reset()
        SCENES[name](Scene(host))
        return sum(call.billed for call in gateway.chats + gateway.summaries)

    with Host(NEWEST, gateway) as host:
        host.set_model("chat", builtin_tools=True)
        host.add_function()
        host.set_valves(summary_model="summarizer")
        host.post(f"{FUNCTION}/toggle")
        for name in ("file", "retrieval", "research", "drafts", "file_and_web"):
            real = played(name) / played(name)  # with the filter, then without
            line = [program, "replay", host.folder / "webui.db", "--json"]
            report = json.loads(subprocess.check_output(line))
            bill, (actual,) = report["total"]["bill"], report["actual"]
            assert report["valves"] == "stored"
            assert bill["after"] / bill["before"] == pytest.approx(real, rel=0.05), name
            assert actual["input_tokens"] == sum(call.tokens for call in gateway.chats)
            assert actual["cached_tokens"] == sum(call.cached for call in gateway.chats)


@pytest.mark.on(NEWEST)
def test_doctor_shows_a_models_settings_and_an_unknown_summarizer(host, command):
    host.set_valves(model_settings="chat: context_window=32k", summary_model="nobody")
    report = command(host, "doctor").stdout
    assert "chat: 32,000 tokens from model_settings" in report
    assert "chat: context_window=32000" in report
    assert "summary_model" in failures(command(host, "doctor", "--json"))["valves"]


@pytest.mark.on("0.11.0", NEWEST)
def test_doctor_names_bad_valves_and_rivals(host, command):
    host.set_valves(model_settings="chat\nclaud-chat: mode=off")
    host.add_function("class Filter:\n    pass\n", "context_compression")
    with host.configured("/api/v1/chats/config", ENABLE_CONTEXT_COMPACTION=True):
        found = failures(command(host, "doctor", "--json"))
    assert "model_settings line 1" in found["valves"]
    assert "'claud-chat' matches no model" in found["valves"]
    assert (
        found["alone"]
        == "also running: the filter context_compression, the built-in context compaction"
    )


@pytest.mark.on("0.9.1", NEWEST)
def test_doctor_names_a_dead_proxy_in_the_hosts_environment(host, gateway, command):
    # The host reaches its own connection as 127.0.0.1, which is exempt from the proxy.
    env = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "127.0.0.1"}
    with Host(host.version, gateway, **env) as proxied:
        address = gateway.url.replace("127.0.0.1", "localhost")
        settings = [
            "--set",
            "summary_model=summarizer",
            "--set",
            f"summary_base_url={address}",
        ]
        assert command(proxied, "install", "--global", *settings).returncode == 0
        assert "proxy" in failures(command(proxied, "doctor", "--json"))["summarizer"]


@pytest.mark.on(NEWEST)
def test_mistakes_get_one_sentence_and_change_nothing(bare_host, gateway, command):
    host = bare_host
    token = added_account(host, "user")
    for options, where, words in [
        (["--model", "chta"], {}, "nearest is 'chat'"),
        (
            ["--global", "--set", "summary_model=sumarizer"],
            {},
            "nearest is 'summarizer'",
        ),
        (["--global", "--set", "recal=auto"], {}, "nearest is 'recall'"),
        (["--global", "--set", "recall=maybe"], {}, "'always'"),
        ([], {}, "--model ID or --global"),
        (["--global"], {"key": "wrong"}, "refused the key"),
        (["--global"], {"key": token}, "not an admin's"),
        (["--global"], {"url": gateway.root}, "not Open WebUI"),
        (["--global"], {"url": f"http://127.0.0.1:{free_port()}"}, "No answer"),
    ]:
        result = command(host, "install", *options, **where)
        (line,) = result.stderr.splitlines()
        assert (result.returncode, words in line) == (1, True), line
    assert host.get("/api/v1/functions/") == []

    host.add_function()
    host.set_valves(summary_model="summarizer")
    share(host, "chat", "read")
    probe = {"model": "chat", "messages": talk(1)[:1], "context_filter_probe": ["chat"]}
    host.http.post(
        "/api/chat/completions",
        json=probe,
        headers={"Authorization": f"Bearer {token}"},
    )
    assert (len(gateway.chats), gateway.summaries) == (1, [])
