import json
import threading
from http.server import ThreadingHTTPServer

import pytest

from harness.gateway import Handler, Raw, Request
from harness.provider import request_tokens
from tests.answers import summary_in
from tests.chats import inlet, talk, user
from tests.fake_host import HOSTS

pytest_plugins = ["tests.fake_host"]


@pytest.mark.parametrize(
    "line",
    [
        "gpt-4o* = 128k",
        "GPT-4O*=128K",
        "\ufeff\r\n  gpt-4o-mini = 128,000 \r\n",
        "gpt* = 128 000 tokens",
        "*mini: 128.000",
        "x = 8k\ngpt-4o* = 0.128M # note\n* = 4k",
        '"gpt-4o*" = 128_000',
        "a, gpt* = 128000",
    ],
)
async def test_window_lines_are_read_as_people_type_them(fake_host, line):
    host = fake_host(model_windows=line)
    host.add_model("gpt-4o-mini")
    assert await host.window("gpt-4o-mini") == (128_000, "model_windows")
    assert (await host.probe("gpt-4o-mini"))["problems"] == []


@pytest.mark.parametrize(
    "line", ["chat", "chat = lots", "= 8k", "chat = 128", "chat = -4", "gemma3:270m"]
)
async def test_an_unreadable_line_is_named_and_skipped(make, caplog, line):
    sent = await inlet(
        make(model_windows=f"\n{line}\nchat = 2k"), [*talk(5, 900), user()]
    )
    assert len(sent) < 11
    assert f"model_windows line 2 ({line!r})" in caplog.text


@pytest.mark.parametrize(
    ("entry", "tokens"),
    [
        ({"max_model_len": 4096}, 4096),
        ({"meta": {"n_ctx": 4096, "n_ctx_train": 131_072}}, 4096),
        ({"meta": {"n_ctx_train": 131_072}}, 128_000),
        ({"context_length": 200_000, "top_provider": {"context_length": 4096}}, 4096),
        ({"context_length": 4096, "top_provider": {"context_length": None}}, 4096),
        ({"openai": {"max_input_tokens": "4096", "max_tokens": 512}}, 4096),
        (
            {
                "max_context_length": 262_144,
                "loaded_instances": [{"config": {"context_length": 4096}}],
            },
            4096,
        ),
        ({"context_window": 0}, 128_000),
    ],
)
async def test_the_window_that_a_provider_reports_is_used(fake_host, entry, tokens):
    host = fake_host()
    host.add_model("chat", **entry)
    assert (await host.window())[0] == tokens


async def test_each_source_of_the_window_yields_to_those_before_it(fake_host):
    host = fake_host()
    assert await host.window() == (128_000, "assumed")
    host.add_model("claude-x")
    assert await host.window("claude-x") == (200_000, "family")
    host.valves["context_window"] = 128_000
    assert await host.window("claude-x") == (128_000, "context_window")
    host.add_model("claude-x", context_length=300_000)
    assert await host.window("claude-x") == (300_000, "context_length")
    host.valves["model_windows"] = "claude* = 400k"
    assert await host.window("claude-x") == (400_000, "model_windows")
    host.valves["model_settings"] = "claude*: context_window=500k"
    assert await host.window("claude-x") == (500_000, "model_settings")


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gpt-4", 8192),
        ("openai/gpt-4o-mini", 128_000),
        ("GPT-4.1", 1_000_000),
        ("gpt-35-turbo", 16_385),
        ("gpt-5-chat-latest", 128_000),
        ("gpt-5-mini", 272_000),
        ("o3-mini", 200_000),
        ("us.anthropic.claude-sonnet-4-v1:0", 200_000),
        ("models/gemini-2.5-pro", 1_000_000),
        ("gemini-2.5-flash-image", 32_768),
    ],
)
async def test_a_well_known_family_has_its_least_window(fake_host, name, tokens):
    host = fake_host()
    host.add_model(name)
    assert await host.window(name) == (tokens, "family")


async def test_a_workspace_model_has_its_bases_window_whatever_its_name(fake_host):
    host = fake_host()
    host.add_model("claude-like", info={"base_model_id": "chat"})
    assert await host.window("claude-like") == (128_000, "assumed")
    host.add_model("chat", max_model_len=4096)
    assert await host.window("claude-like") == (4096, "max_model_len")


async def test_ollamas_num_ctx_is_the_window_unless_a_line_says_otherwise(make):
    came = [*talk(5, 900), user()]
    assert await inlet(make(), came, options={"num_ctx": 2048}) != came
    assert (
        await inlet(make(model_windows="* = 32k"), came, options={"num_ctx": 2048})
        == came
    )


async def test_num_ctx_is_not_the_window_of_a_model_that_ignores_it(fake_host):
    host = fake_host()
    host.add_model("chat", {"num_ctx": 2048})
    assert await host.window() == (128_000, "assumed")


class LocalHandler(Handler):
    """Serves `pages` by path, and leaves summary calls to the gateway."""

    def do_GET(self):
        self.server.asked.append(self.path)
        page = self.server.pages.get(self.path, Raw(404))
        self.write(page if isinstance(page, Raw) else Raw(200, page))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/chat":
            self.write(self.server.gateway.answer(Request(self.path, {}, body)))
        else:
            self.do_GET()


@pytest.fixture
def local(gateway):
    with ThreadingHTTPServer(("127.0.0.1", 0), LocalHandler) as server:
        server.gateway, server.pages, server.asked = gateway, {}, []
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


LLAMA = "summarizer:8b"  # the gateway tells a summary call by this name


def serve_ollama(host, local, loaded=0, params=None, trained=32_768, **shown):
    host.config["ollama.base_urls"] = [local.root]
    host.add_model(LLAMA, params, owned_by="ollama", ollama={"urls": [0]})
    running = [{"model": "other", "context_length": 999}]
    running += [{"model": LLAMA, "context_length": loaded}] * bool(loaded)
    local.pages["/api/ps"] = {"models": running}
    local.pages["/api/show"] = {"model_info": {"llama.context_length": trained}} | shown


@pytest.mark.parametrize(
    ("state", "tokens"),
    [
        ({"loaded": 8192}, 8192),
        ({}, 4096),
        ({"trained": 2048}, 2048),
        ({"loaded": 8192, "params": {"num_ctx": 16_384}}, 16_384),
        ({"params": {"num_ctx": 200_000}}, 32_768),
        ({"parameters": "stop x\nnum_ctx    12000"}, 12_000),
        ({"remote_host": "cloud"}, 32_768),
    ],
    ids=["loaded", "not loaded", "small", "num_ctx", "capped", "modelfile", "cloud"],
)
async def test_ollamas_window_is_the_one_in_force(fake_host, local, state, tokens):
    host = fake_host(context_window=128_000)
    serve_ollama(host, local, **state)
    assert (await host.window(LLAMA))[0] == tokens


@pytest.mark.parametrize("version", HOSTS)
async def test_a_long_chat_fits_ollamas_loaded_window_and_keeps_it(
    fake_host, local, version
):
    host = fake_host(version)
    serve_ollama(host, local, loaded=8192)
    seen = await host.chat(talk(10, 1500)).ask(model=LLAMA, native=False)
    assert 1500 < request_tokens(seen.body) < 8192
    assert seen.body["options"]["num_ctx"] == 8192
    assert "left out" in seen.statuses[-1]


async def test_ollama_is_asked_rarely_and_an_idle_model_keeps_its_window(
    fake_host, local, clock
):
    host = fake_host()
    serve_ollama(host, local)
    await host.chat().ask(model=LLAMA)
    serve_ollama(host, local, loaded=8192)
    clock.skip(2)
    for _ in range(3):
        await host.chat().ask(model=LLAMA)
    assert local.asked.count("/api/ps") == 2
    serve_ollama(host, local)
    clock.skip(600)
    assert await host.window(LLAMA) == (8192, "last loaded")
    assert local.asked.count("/api/ps") == 3


@pytest.mark.parametrize(
    "page", [Raw(500), Raw(None), Raw(200, "<html>"), [], {"models": 7}], ids=range(5)
)
async def test_an_ollama_that_does_not_say_gets_the_safe_window(fake_host, local, page):
    host = fake_host()
    serve_ollama(host, local, loaded=8192)
    local.pages["/api/ps"] = page
    assert await host.window(LLAMA) == (4096, "not loaded yet")


@pytest.mark.parametrize(
    ("state", "asked", "num_ctx"),
    [
        ({"loaded": 8192}, {}, 8192),
        ({"params": {"num_ctx": 6000}}, {}, 6000),
        ({"params": {"num_ctx": 6000}}, {"options": {"num_ctx": 7000}}, 7000),
    ],
    ids=["as loaded", "the model's", "the chat's"],
)
async def test_a_summary_by_the_same_model_does_not_make_ollama_load_it_again(
    fake_host, local, gateway, state, asked, num_ctx
):
    host = fake_host(summary_model="same")
    serve_ollama(host, local, **state)
    assert summary_in((await host.chat(talk(11)).ask(model=LLAMA, **asked)).messages)
    assert [r.body["options"]["num_ctx"] for r in gateway.summaries] == [num_ctx]


async def test_an_ollama_summarizer_gets_the_sites_defaults(fake_host, local, gateway):
    host = fake_host(summary_model=LLAMA)
    serve_ollama(host, local)
    host.config["models.default_params"] = {
        "num_ctx": 16_000,
        "think": False,
        "keep_alive": "1h",
    }
    await host.chat(talk(11)).ask()
    body = gateway.summaries[0].body
    assert (body["think"], body["keep_alive"]) == (False, "1h")
    assert body["options"] == {"num_ctx": 16_000, "num_predict": 4000}


@pytest.mark.parametrize(
    ("instances", "window"),
    [
        ([{"id": "chat", "config": {"context_length": 6000}}], (6000, "LM Studio")),
        ([], (4096, "not loaded yet")),
    ],
)
async def test_lm_studios_window_is_the_loaded_length(
    fake_host, local, instances, window
):
    host = fake_host()
    host.config["openai.api_base_urls"] = [f"{local.root}/v1"]
    host.add_model("chat", openai={"id": "chat", "owned_by": "organization_owner"})
    entry = {
        "key": "chat",
        "max_context_length": 262_144,
        "loaded_instances": instances,
    }
    local.pages["/api/v1/models"] = {"models": [{"key": "other"}, entry]}
    assert await host.window() == window
