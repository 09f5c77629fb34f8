import json
from concurrent.futures import ThreadPoolExecutor

from harness.openwebui import NEWEST, Chat, Host, until
from harness.services import LiteLLM, Postgres, Redis
from harness.workloads import Workload
from tests.chats import TOOLS, marks, talk, used, user


def test_two_workers_on_postgresql_share_one_summary_and_pay_once(gateway):
    with Postgres() as postgres, Redis() as redis:
        env = {
            "DATABASE_URL": postgres.url,
            "REDIS_URL": redis.url,
            "WEBSOCKET_MANAGER": "redis",
        }
        with Host(NEWEST, gateway, **env) as one, Host(NEWEST, gateway, **env) as two:
            one.set_model("chat")
            one.set_tools(Workload())
            one.add_function()
            one.set_valves(summary_model="Summarizer")
            gateway.summarizer_seconds = 2

            # Two tabs of one chat, on two workers that both find no table.
            chat, tab = Chat(one, history=talk(11)), Chat(two)
            tab.id, tab.tip = chat.id, chat.tip
            with ThreadPoolExecutor() as pool:
                list(
                    pool.map(lambda side: side.send("MARK-0011 question"), (chat, tab))
                )
            assert ["SUMMARY-1" in request.text for request in gateway.chats] == [
                True,
                True,
            ]

            # With no pause, so one worker needs the summary that the other is still making.
            for turn in range(12, 20):
                chat.host = (one, two)[turn % 2]
                assert marks(chat.send(f"MARK-{turn:04} question").messages) == list(
                    range(turn + 1)
                )
            assert "SUMMARY-2" in gateway.chats[-1].text
            assert len(gateway.summaries) == 2
            assert postgres.sql(
                "SELECT turns FROM context_filter_summaries ORDER BY 1"
            ) == ["6", "12"]
            assert "store_failed" not in one.log.read_text() + two.log.read_text()

            one.http.delete(f"/api/v1/chats/{chat.id}")
            two.kill()
            two.start()
            Chat(two).send("Hello.")
            until(
                lambda: not postgres.sql("SELECT 1 FROM context_filter_summaries"), 10
            )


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
            assert "MARK-0000" in summary["text"]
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
            assert "20k window (max_input_tokens)" in chat.statuses()[0]
