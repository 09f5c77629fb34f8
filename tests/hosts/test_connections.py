import pytest

from harness.gateway import Raw
from harness.openwebui import GATEWAY_KEY, NEWEST, Chat, until
from tests.answers import GOOD, OVERFLOWS, PASSING, USABLE, USELESS
from tests.chats import marks, talk

BEARER = {"authorization": "Bearer own-key"}
AZURE = "/other/openai/deployments/summarizer/chat/completions?api-version=2024-10-21"
# The connection's options, and the path and headers that the gateway must see.
CONNECTIONS = {
    "bearer": ({}, "/other/chat/completions", BEARER),
    "no key": (
        {"auth_type": "none"},
        "/other/chat/completions",
        {"authorization": None},
    ),
    "headers": (
        {"headers": {"X-Team": "blue"}},
        "/other/chat/completions",
        {"x-team": "blue"},
    ),
    "azure": (
        {"azure": True, "api_version": "2024-10-21"},
        AZURE,
        {"api-key": "own-key"},
    ),
    "responses": ({"api_type": "responses"}, "/other/responses", BEARER),
}
PIPE = "class Pipe:\n    def pipe(self, body):\n        return 'hi'\n"


def connect(host, **options):
    named = {"prefix_id": "other", "model_ids": ["summarizer"]}
    host.set_connections((f"{host.gateway.root}/other", "own-key", named | options))
    # 0.9.1 caches the list for a second, even when asked to refresh it.
    listed = options.get("enable", True)
    until(lambda: ("other.summarizer" in str(host.get("/api/models"))) == listed, 10)
    host.set_valves(summary_model="other.summarizer", summary_api_key="valve-key")


def due(host, words=3):
    chat = Chat(host, history=talk(11, words))
    request = chat.send("Go on.")
    assert "Done." in chat.answer()
    assert (marks(request.messages), request.refusal) in [
        (list(range(11)), None),
        (list(range(6, 11)), None),
    ]
    return chat, request


@pytest.mark.parametrize("kind", CONNECTIONS)
def test_the_summarizer_is_called_as_its_connection_says(host, gateway, kind):
    options, path, headers = CONNECTIONS[kind]
    connect(host, **options)
    assert "SUMMARY-1" in due(host)[1].text
    (call,) = gateway.summaries
    assert (call.path, call.body["model"]) == (path, "summarizer")
    assert {name: call.headers.get(name) for name in headers} == headers
    assert "valve-key" not in str(call.headers)


def test_a_workspace_model_on_ollama_summarizes_with_its_num_ctx(host, gateway):
    config = {
        "OLLAMA_BASE_URLS": [gateway.root],
        "OLLAMA_API_CONFIGS": {"0": {"key": "own-key", "prefix_id": "o"}},
    }
    host.post("/ollama/config/update", config | {"ENABLE_OLLAMA_API": True})
    try:
        host.set_model("memory", "o.summarizer:latest", num_ctx=4096)
        host.set_valves(summary_model="memory")
        assert "SUMMARY" in due(host, 1000)[1].text
    finally:
        host.post("/ollama/config/update", config | {"ENABLE_OLLAMA_API": False})
    for call in gateway.summaries:
        assert (call.path, call.body["model"]) == ("/api/chat", "summarizer:latest")
        assert call.body["options"]["num_ctx"] == 4096 > call.tokens
        assert call.headers["authorization"] == "Bearer own-key"


def test_a_model_that_cannot_be_called_is_skipped_with_its_reason(host, gateway):
    host.add_function(PIPE, "piped")
    connect(host, enable=False)
    cases = [
        ({"summary_model": "piped"}, "model_is_pipe"),
        ({"summary_model": "nope"}, "model_unknown"),
        ({"summary_model": "other.summarizer"}, "model_unknown"),
    ]
    for own in (f"{host.url}/api", f"http://LocalHost:{host.port}/openai/"):
        cases.append(({"summary_model": "chat", "summary_base_url": own}, "own_api"))
    for valves, reason in cases:
        host.set_valves(**valves)
        before = host.new_log().count(f"cache_skip | reason={reason}")
        assert "no new summary" in due(host)[0].statuses()[0]
        assert host.new_log().count(f"cache_skip | reason={reason}") > before
    assert not gateway.summaries


@pytest.mark.on(NEWEST)
def test_every_fault_leaves_the_chat_answered_and_no_bad_summary(host, gateway):
    faults = [[answer] for answer, _ in OVERFLOWS.values()]
    faults += [[answer] for answer in (*PASSING.values(), *USABLE.values())]
    for number, answers in enumerate(faults):
        # Another window each time, so that nothing learned from one fault hides the next.
        host.set_valves(summary_model="summarizer", context_window=128_000 + number)
        gateway.faults.extend(answers)
        chat, request = due(host, 1500)
        ((turns, summary),) = host.rows(chat)
        assert turns == 6
        assert summary == GOOD or "MARK-0000 MARK-0001 MARK-0002" in summary
        assert summary in request.text
    host.set_valves(summary_model="summarizer", summary_timeout_seconds=2)
    for answer, reason in [*USELESS.values(), (Raw(None, delay=20), "timeout")]:
        gateway.faults.clear()
        gateway.faults.extend([answer] * 3)
        chat, request = due(host)
        assert not host.rows(chat)
        assert "answer 0" in request.text
        assert f"reason={reason} " in host.new_log().rpartition("compress_failed")[2]
    gateway.faults.clear()  # so that the job behind the last chat can end
    assert GATEWAY_KEY not in host.new_log()


@pytest.mark.on(NEWEST)
def test_a_locked_database_means_memory(host, gateway):
    with host.database() as db:
        locks = []

        def lock(request):
            locks.append(request)
            until(lambda: db.in_transaction)
            return gateway.summary(request)

        gateway.faults.append(lock)
        chat = Chat(host, history=talk(11))
        chat.start("Go on.")
        until(lambda: locks)
        db.execute("BEGIN EXCLUSIVE")
        until(lambda: "store_failed" in host.new_log(), 10)
    chat.wait()
    assert "SUMMARY-1" in gateway.chats[-1].text
    assert "Done." in chat.answer()


@pytest.mark.on(NEWEST)
def test_a_huge_backlog_goes_through_a_small_summarizer_across_a_kill(host, gateway):
    gateway.summarizer_window = 16_000
    host.set_valves(summary_model="summarizer", summary_timeout_seconds=0)
    chat = Chat(host, history=talk(340, 5000))
    gateway.faults.extend([gateway.summary] * 60 + [Raw(None, delay=60)])
    assert not chat.send("Go on.").overflow
    until(lambda: not gateway.faults)
    host.kill()
    host.start()
    host.set_valves(summary_model="summarizer", summary_timeout_seconds=200)
    assert marks(chat.send("Go on.").messages) == list(range(340))
    accepted = [request.tokens for request in gateway.summaries if not request.overflow]
    assert 1_650_000 < sum(accepted) < 2_050_000
    assert len(gateway.summaries) - len(accepted) == 2
