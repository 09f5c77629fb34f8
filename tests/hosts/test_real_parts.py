import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.callers import add_model
from harness.gateway import Gateway
from harness.openwebui import NEWEST, Chat, Host, until
from harness.runtime import Runtime
from harness.services import LiteLLM, OpenTerminal, Postgres, Redis
from harness.workloads import Workload, call
from tests.chats import COUNTS, TOOLS, marks, reply, talk, used, user


class Site:
    """Two workers behind one PostgreSQL and one Redis."""

    def __init__(self, gateway, postgres, one, two):
        self.gateway, self.postgres, self.workers = gateway, postgres, (one, two)

    def send(self, worker, chat, text):
        """Leaves the chat with that worker, once all that it has begun is done."""
        chat.host = worker
        chat.start(text)
        chat.wait()
        worker.settle()

    def add_model(self, url):
        one, two = self.workers
        model = add_model(one, url)
        until(lambda: model in str(two.get("/api/models?refresh=true")))
        return model

    @property
    def log(self):
        return "".join(worker.log.read_text() for worker in self.workers)


@pytest.fixture(scope="class")
def started_site(cf):
    with Gateway() as gateway, Postgres() as postgres, Redis() as redis:
        env = {
            "DATABASE_URL": postgres.url,
            "REDIS_URL": redis.url,
            "WEBSOCKET_MANAGER": "redis",
        }
        with (
            Host(NEWEST, gateway, **env) as one,
            Host(NEWEST, gateway, **env) as two,
        ):
            one.set_model("chat")
            one.set_tools(Workload())
            one.add_function()
            yield Site(gateway, postgres, one, two)


@pytest.fixture
def site(started_site):
    started_site.gateway.reset()
    yield started_site
    assert "store_failed" not in started_site.log
    assert "| internal_error |" not in started_site.log


class TestTwoWorkersOnPostgreSQL:
    def test_share_one_summary_and_pay_once(self, site):
        gateway, (one, two) = site.gateway, site.workers
        one.set_valves(
            summary_model="Summarizer", summary_timeout_seconds=120, **COUNTS
        )
        gateway.summarizer_seconds = 2

        # Two tabs of one chat, on two workers that both find no table.
        chat, tab = Chat(one, history=talk(11)), Chat(two)
        tab.id, tab.tip = chat.id, chat.tip
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda side: side.send("MARK-0011 question"), (chat, tab)))
        assert ["SUMMARY-1" in request.text for request in gateway.chats] == [True] * 2

        # With no pause, so one worker needs the summary that the other is still making.
        for turn in range(12, 20):
            chat.host = site.workers[turn % 2]
            request = chat.send(f"MARK-{turn:04} question")
            assert marks(request.messages) == list(range(turn + 1))
        one.settle()
        two.settle()
        assert f"SUMMARY-2 {marked(12)}" in request.text
        assert "answer 10" not in request.text
        assert len(gateway.summaries) == 2
        stored = "SELECT turns FROM context_filter_summaries ORDER BY 1"
        assert site.postgres.sql(stored) == ["6", "12"]

        one.http.delete(f"/api/v1/chats/{chat.id}")
        two.kill()
        two.start()
        Chat(two).send("Hello.")
        until(lambda: not site.postgres.sql(stored))

    def test_share_a_learned_window(self, site):
        gateway, (one, two) = site.gateway, site.workers
        gateway.window, model = 16_000, site.add_model(gateway.url)
        one.set_valves(token_budget=100_000)
        for worker in (one, two):
            site.send(worker, chat := Chat(worker, model, talk(6, 4000)), "Go on.")
        assert [request.overflow for request in gateway.chats] == [True, False]
        assert "to fit the 16k window" in chat.statuses()[-1]

    def test_share_an_agents_session(self, site):
        with Runtime() as runtime:
            model, one = site.add_model(runtime.url), site.workers[0]
            one.set_valves(model_settings=f"{model}: mode=agent")
            chat, tips = Chat(one, model), []
            for turn in range(4):
                site.send(site.workers[turn % 2], chat, f"MARK-{turn:04}")
                tips.append(chat.tip)
            assert runtime.held.split() == marked(4).split()

            chat.tip = tips[0]
            site.send(one, chat, "Edited.")
            assert runtime.held.split() == ["MARK-0000", "Done.", "Edited."]


def marked(turns):
    """What the summarizer writes of so many turns. The user's own words have them too,
    but never in a row."""
    return " ".join(f"MARK-{turn:04}" for turn in range(turns))


def test_litellm_passes_the_marks_and_its_overflow_and_window_are_understood(gateway):
    gateway.window, gateway.summarizer_window = 20_000, 4000
    models = {"claude-sonnet-4-5": 20_000, "claude-haiku-4-5": 200_000}
    with LiteLLM(gateway.root, models) as proxy:
        env = {"OPENAI_API_BASE_URL": f"{proxy.url}/v1", "OPENAI_API_KEY": proxy.KEY}
        with Host(NEWEST, gateway, **env) as host:
            host.add_function()
            host.set_valves(summary_model="claude-haiku-4-5")
            chat = Chat(host, "claude-sonnet-4-5", talk(11, 1000))
            request = chat.send("Go on.", stream=False)
            summary = request.messages[0]["content"][0]
            assert request.path == "/v1/messages"
            assert marked(6) in summary["text"]
            assert "answer 0" not in request.text
            assert summary["cache_control"] == {"type": "ephemeral"}
            assert json.dumps(request.body).count("cache_control") == 2
            assert [call.overflow for call in gateway.summaries][:2] == [True, False]
            assert "Done." in chat.answer()

            loop = {"messages": [user(), *used("r")], "tools": TOOLS}
            host.post("/api/chat/completions", loop | {"model": "claude-sonnet-4-5"})
            (result,) = gateway.chats[-1].messages[-1]["content"]
            assert result["type"] == "tool_result"
            assert result["cache_control"] == {"type": "ephemeral"}

            host.set_valves()
            chat = Chat(host, "claude-sonnet-4-5", talk(11, 3000))
            assert not chat.send("Go on.", stream=False).overflow
            assert "20k window" in chat.statuses()[0]
            assert "source=max_input_tokens" in host.log.read_text()


@pytest.mark.on("0.11.4", NEWEST)
def test_a_terminal_reads_edits_and_runs_a_huge_file_in_a_32k_window(host, gateway):
    lines = [f"value_{n} = {n} * 3  # one of many" for n in range(19_998)]
    # One string, because the terminal reports each write as a piece of its own.
    source = "\n".join([*lines, "LIMIT = 10", "print(f'limit is {LIMIT * 2}')", ""])
    change = [{"target": "LIMIT = 10", "replacement": "LIMIT = 21"}]
    calls = [
        call("read_file", {"path": "big.py"}, "read"),
        call(
            "replace_file_content", {"path": "big.py", "replacements": change}, "edit"
        ),
        call("run_command", {"command": "python3 big.py", "wait": 120}, "run"),
    ]
    gateway.window = 32_000
    gateway.script.extend([*(reply("", each) for each in calls), reply("It is 42.")])
    host.set_valves(context_window=gateway.window)

    with OpenTerminal() as terminal:
        file = terminal.home / "big.py"
        file.write_text(source)
        set_terminals(host, {"id": "term", "url": terminal.url, "key": terminal.KEY})
        try:
            (chat := Chat(host)).send("Raise LIMIT to 21.", terminal_id="term")
        finally:
            set_terminals(host)
        assert file.read_text() == source.replace("LIMIT = 10", "LIMIT = 21")

    _, read, _, ran = gateway.chats
    assert not [r for r in gateway.chats if r.overflow or r.refusal]
    assert "value_0 =" in read.text
    assert "LIMIT = 10" in read.text
    assert "value_10000 =" not in read.text
    assert "limit is 42" in ran.text
    assert all("Raise LIMIT to 21." in request.text for request in gateway.chats)
    assert "It is 42." in chat.answer()
    assert "value_10000 =" in chat.answer()


def set_terminals(host, *connections):
    config = {"TERMINAL_SERVER_CONNECTIONS": connections}
    host.post("/api/v1/configs/terminal_servers", config)
