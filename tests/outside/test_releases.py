"""A site that ran an earlier release, read from the git history, upgrades in place."""

import subprocess

import pytest

from harness.callers import add_model
from harness.openwebui import FUNCTION, NEWEST, Chat, Host
from harness.plugin import FILE
from harness.runtime import Runtime
from tests.chats import talk
from tests.hosts.test_agents import ask, questions_in
from tests.hosts.test_upgrade import OLD_VALVES

RELEASES = {"1.0.1": "3ec25ba", "2.0.0": "3ffd25a"}


@pytest.fixture(params=["0.11.0", NEWEST])
def host(request, gateway):
    with Host(request.param, gateway) as host:
        host.set_model("chat")
        yield host
        assert "| internal_error |" not in host.log.read_text()


def install(host, release):
    show = ["git", "show", f"{RELEASES[release]}:{FILE.name}"]
    source = subprocess.check_output(show, cwd=FILE.parent, encoding="utf-8")
    assert f"version: {release}" in source
    host.add_function(source)


def upgrade(host):
    host.settle()
    host.post(
        f"{FUNCTION}/update", host.get(FUNCTION) | {"content": FILE.read_text("utf-8")}
    )


@pytest.mark.parametrize("release", RELEASES)
def test_valves_and_summaries_go_on(host, gateway, release):
    install(host, release)
    host.set_valves(**OLD_VALVES)
    chat = Chat(host, history=talk(11, 300))
    assert "SUMMARY-1" in chat.send("Before.").text
    upgrade(host)
    stored = host.rows(chat)

    request = chat.send("After.")
    host.settle()
    assert "SUMMARY-1" in request.text
    assert request.remembered == list(range(11))
    assert (len(gateway.summaries), host.rows(chat)) == (1, stored)
    valves = host.get(f"{FUNCTION}/valves")
    assert valves.pop("model_settings") == "claude*: context_window=32k"
    assert valves | {"model_windows": "claude* = 32k"} == OLD_VALVES


def test_an_agents_session_goes_on(host):
    install(host, "2.0.0")
    with Runtime() as runtime:
        model = add_model(host, runtime.url)
        host.set_valves(model_settings=f"{model}: mode=agent")
        ask(chat := Chat(host, model), 0, 1)
        session = runtime.session_id
        upgrade(host)
        ask(chat, 2)
        assert (runtime.session_id, questions_in(runtime)) == (session, [0, 1, 2])
