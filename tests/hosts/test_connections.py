import json
import re

import pytest

from harness.gateway import Pause, Raw
from harness.openwebui import ADMIN, GATEWAY_KEY, NEWEST, Chat, until
from tests.answers import GOOD, OVERFLOWS, PASSING, USABLE, USELESS, delta
from tests.chats import talk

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
PIPES_ANSWER = "The user asked six questions about the café."
# What a pipe may give back. `text` is its answer, and `events` the same as a stream.
WORKING_PIPES = {
    "pieces": "yield from text",
    "a response": "return JSONResponse({'choices': [{'message': {'content': text}}]})",
    "a stream cut anywhere": "return StreamingResponse(bytes([b]) for b in events)",
}
BROKEN_PIPES = {
    "raises": "raise ValueError('down')",
    "answers with an error": "return 'Error: 429 Too Many Requests'",
    "streams an error": "yield {'error': {'message': 'down'}}",
}


def connect(host, **options):
    named = {"prefix_id": "other", "model_ids": ["summarizer"]}
    host.set_connections((f"{host.gateway.root}/other", "own-key", named | options))
    # 0.9.1 caches the list for a second, even when asked to refresh it.
    listed = options.get("enable", True)
    until(lambda: ("other.summarizer" in str(host.get("/api/models"))) == listed, 10)
    host.set_valves(summary_model="other.summarizer", summary_api_key="valve-key")


def summarize_with_pipe(host, statement):
    event = json.dumps(delta(PIPES_ANSWER), ensure_ascii=False)
    source = f"""
from starlette.responses import JSONResponse, StreamingResponse
text, events = {PIPES_ANSWER!r}, {f"data: {event}".encode()!r}
class Pipe:
    def pipe(self, body):
        {statement}
"""
    host.add_function(source, "own_pipe")
    host.get("/api/models?refresh=true")
    host.set_valves(summary_model="own_pipe")


def due(host, words=3):
    chat = Chat(host, history=talk(11, words))
    request = chat.send("Go on.")
    assert "Done." in chat.answer()
    assert (request.remembered, request.refusal) in [
        (list(range(11)), None),
        (list(range(6, 11)), None),
    ]
    return chat, request


def assert_goes_on_without_a_summary(host, reason):
    chat, request = due(host)
    assert not host.rows(chat)
    assert "answer 0" in request.text
    failure = host.new_log().rpartition("compress_failed")[2]
    assert re.match(rf" \| reason={reason} ", failure)
    return chat


@pytest.mark.parametrize("kind", CONNECTIONS)
def test_the_summarizer_is_called_as_its_connection_says(host, gateway, kind):
    options, path, headers = CONNECTIONS[kind]
    connect(host, **options)
    assert "SUMMARY-1" in due(host)[1].text
    (call,) = gateway.summaries
    assert (call.path, call.body["model"]) == (path, "summarizer")
    assert {name: call.headers.get(name) for name in headers} == headers
    assert "valve-key" not in str(call.headers)


def test_the_summarizer_gets_its_own_routing_but_no_prompt_or_tools(host, gateway):
    connect(host, auth_type="session", forward_cookies=True)
    tools = [{"type": "function", "function": {"name": "web_search"}}]
    custom = {"provider": '{"zdr": true}', "tools": json.dumps(tools)}
    params = {"system": "Speak in verse.", "reasoning_effort": "low"}
    host.set_model("memory", "other.summarizer", custom_params=custom, **params)
    host.set_valves(summary_model="memory")
    host.http.cookies.set("region", "eu")
    assert "SUMMARY-1" in due(host)[1].text
    host.http.cookies.delete("region")
    (call,) = gateway.summaries
    assert (call.body["provider"], call.body["reasoning_effort"]) == (
        {"zdr": True},
        "low",
    )
    assert "region=eu" in call.headers["cookie"]
    assert "tools" not in call.body
    assert "Speak in verse." not in call.text


@pytest.mark.on("0.11.0", NEWEST)
def test_a_header_may_hold_a_cyrillic_name(host, gateway):
    connect(host, headers={"X-Name": "{{USER_NAME}}"})
    path, profile = "/api/v1/auths/update/profile", {"profile_image_url": "/user.png"}
    host.post(path, profile | {"name": "Ирина"})
    try:
        assert "SUMMARY-1" in due(host)[1].text
        Chat(host, "other.summarizer").send("Hello.")
    finally:
        host.post(path, profile | {"name": ADMIN["name"]})
    ours, hosts = (call.headers["x-name"] for call in gateway.summaries)
    assert ours == hosts != "{{USER_NAME}}"


def test_a_key_in_the_summarizers_address_is_never_logged(host, gateway):
    address = f"{gateway.url}?key=SECRET-IN-URL"
    host.set_valves(summary_model="summarizer", summary_base_url=address)
    gateway.faults.append(Raw(500))
    assert "SUMMARY" in due(host)[1].text
    assert gateway.summaries[-1].path == "/v1/chat/completions?key=SECRET-IN-URL"
    assert "summary_call" in host.new_log()
    assert "SECRET-IN-URL" not in host.new_log()


def test_a_workspace_model_on_ollama_summarizes_with_its_options(host, gateway):
    config = {
        "OLLAMA_BASE_URLS": [gateway.root],
        "OLLAMA_API_CONFIGS": {"0": {"key": "own-key", "prefix_id": "o"}},
    }
    host.post("/ollama/config/update", config | {"ENABLE_OLLAMA_API": True})
    try:
        options = {"num_ctx": 4096, "think": False, "keep_alive": "1h"}
        host.set_model("memory", "o.summarizer:latest", **options)
        host.set_valves(summary_model="memory")
        assert "SUMMARY" in due(host, 1000)[1].text
    finally:
        host.post("/ollama/config/update", config | {"ENABLE_OLLAMA_API": False})
    assert len(gateway.summaries) > 1
    for call in gateway.summaries:
        assert (call.body["think"], call.body["keep_alive"]) == (False, "1h")
        assert (call.path, call.body["model"]) == ("/api/chat", "summarizer:latest")
        assert call.body["options"]["num_ctx"] == 4096 > call.tokens
        assert call.headers["authorization"] == "Bearer own-key"


def test_a_model_that_cannot_be_called_is_skipped_with_its_reason(host, gateway):
    connect(host, enable=False)
    cases = [
        ({"summary_model": "nope"}, "model_unknown", "not in the model list"),
        (
            {"summary_model": "other.summarizer"},
            "model_unknown",
            "not in the model list",
        ),
    ]
    for own in (f"{host.url}/api", f"http://LocalHost:{host.port}/openai/"):
        valves = {"summary_model": "chat", "summary_base_url": own}
        cases.append((valves, "own_api", "no new summary"))
    for valves, reason, told in cases:
        host.set_valves(**valves)
        before = host.new_log().count(f"cache_skip | reason={reason}")
        assert told in due(host)[0].statuses()[-1].lower()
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
    for answer, reason in USELESS.values():
        gateway.faults.clear()
        gateway.faults.extend([answer] * 3)
        assert_goes_on_without_a_summary(host, reason)
    assert GATEWAY_KEY not in host.new_log()


@pytest.mark.on(NEWEST)
@pytest.mark.parametrize("summary_model", ["summarizer", "piped"])
def test_a_reply_does_not_wait_for_a_summarizer_that_hangs(
    host, gateway, summary_model
):
    host.add_pipe()
    host.set_valves(summary_model=summary_model, summary_timeout_seconds=0.5)
    with Pause(gateway.summary) as pause:
        gateway.faults.append(pause)
        chat = assert_goes_on_without_a_summary(host, "timeout")
    host.settle()
    assert host.covered(chat) == [6]


@pytest.mark.on(NEWEST)
@pytest.mark.parametrize("shape", WORKING_PIPES)
def test_a_pipe_may_answer_in_any_shape(host, shape):
    summarize_with_pipe(host, WORKING_PIPES[shape])
    chat = Chat(host, history=talk(11))
    chat.send("Go on.")
    assert host.rows(chat) == [(6, PIPES_ANSWER)]


@pytest.mark.on(NEWEST)
@pytest.mark.parametrize("fault", BROKEN_PIPES)
def test_a_pipes_failure_is_no_summary(host, fault):
    summarize_with_pipe(host, BROKEN_PIPES[fault])
    assert_goes_on_without_a_summary(host, "(gateway_error|rate_limited)")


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
        until(lambda: "store_failed" in host.new_log())
    chat.wait()
    assert "SUMMARY-1" in gateway.chats[-1].text
    assert "Done." in chat.answer()


@pytest.mark.on(NEWEST)
def test_a_huge_backlog_goes_through_a_small_summarizer_across_a_kill(host, gateway):
    gateway.summarizer_window = 16_000
    host.set_valves(summary_model="summarizer", summary_timeout_seconds=0)
    chat = Chat(host, history=talk(340, 5000))
    with Pause(Raw(None)) as pause:
        gateway.faults.extend([gateway.summary] * 60 + [pause])
        assert not chat.send("Go on.").overflow
        pause.wait()
        host.kill()
    host.start()
    host.set_valves(summary_model="summarizer", summary_timeout_seconds=200)
    assert chat.send("Go on.").remembered == list(range(340))
    accepted = [request.tokens for request in gateway.summaries if not request.overflow]
    assert 1_650_000 < sum(accepted) < 2_050_000
    assert len(gateway.summaries) - len(accepted) == 2
