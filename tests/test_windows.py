import json
import threading
from http.server import ThreadingHTTPServer

import pytest

from harness.gateway import Handler, Raw, Request
from harness.provider import request_tokens
from tests.answers import summary_in
from tests.chats import COUNTS, inlet, talk, user
from tests.fake_host import HOSTS, INLET_ONLY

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
async def test_stored_window_lines_become_lines_of_model_settings(fake_host, line):
    host = fake_host(model_windows=line, model_settings="chat: mode=fit")
    for name in ("gpt-4o-mini", "x", "a"):
        host.add_model(name)
    assert await host.window("gpt-4o-mini") == (128_000, "model_settings")
    assert (await host.probe("gpt-4o-mini"))["problems"] == []
    await host.chat().ask()
    assert list(host.valves) == [*COUNTS, "model_settings"]
    assert host.valves["model_settings"].startswith("chat: mode=fit\n")
    assert await host.window("gpt-4o-mini") == (128_000, "model_settings")


@pytest.mark.parametrize(
    "line", ["chat", "chat = lots", "= 8k", "chat = 128", "chat = -4", "gemma3:270m"]
)
async def test_an_unreadable_line_is_named_and_skipped(make, caplog, line):
    sent = await inlet(
        make(model_windows=f"\n{line}\nchat = 2k"), [*talk(5, 900), user()]
    )
    assert len(sent) < 11
    assert "problem=model_settings line 1: " in caplog.text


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
        ("gpt-6-sol", 272_000),
        ("openai/gpt-10.2", 272_000),
        ("o5-pro", 200_000),
        ("grok-5", 256_000),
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
        await inlet(
            make(model_settings="*: context_window=32k"),
            came,
            options={"num_ctx": 2048},
        )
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
        elif self.path == "/api/generate" and self.server.default:
            self.server.loads.append(body)
            self.server.pages["/api/ps"]["models"][1:] = [running(self.server.default)]
            self.write(Raw(200, {"done": True}))
        else:
            self.do_GET()


@pytest.fixture
def local(gateway):
    with ThreadingHTTPServer(("127.0.0.1", 0), LocalHandler) as server:
        server.gateway, server.pages, server.asked = gateway, {}, []
        server.default, server.loads = 0, []
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


LLAMA = "summarizer:8b"  # the gateway tells a summary call by this name


DETAILS = {"family": "llama", "parameter_size": "8.0B", "quantization_level": "Q4_0"}


def running(window):
    """Under the name of the model that ours is a copy of."""
    return {"model": "original:8b", "details": DETAILS, "context_length": window}


def serve_ollama(
    host, local, default=8192, loaded=0, params=None, trained=32_768, **shown
):
    """`default` is the window of a load that names none. With 0, such a load fails."""
    host.config["ollama.base_urls"], local.default = [local.root], default
    host.add_model(LLAMA, params, owned_by="ollama", ollama={"urls": [0]})
    others = [{"model": "other", "context_length": 999}]
    local.pages["/api/ps"] = {"models": others + [running(loaded)] * bool(loaded)}
    info = {"model_info": {"llama.context_length": trained}, "details": DETAILS}
    local.pages["/api/show"] = info | shown


async def window_in_use(host, model=LLAMA):
    await host.chat().ask(model=model)
    return (await host.window(model))[0]


@pytest.mark.parametrize(
    ("state", "tokens"),
    [
        ({"loaded": 8192}, 8192),
        ({}, 8192),
        ({"loaded": 512}, 8192),
        ({"loaded": 32_768}, 8192),
        ({"default": 0}, 4096),
        ({"default": 0, "loaded": 512}, 4096),
        ({"default": 0, "trained": 2048}, 2048),
        ({"loaded": 8192, "params": {"num_ctx": 16_384}}, 16_384),
        ({"params": {"num_ctx": 200_000}}, 32_768),
        ({"parameters": "stop x\nnum_ctx    12000"}, 12_000),
        ({"remote_host": "cloud"}, 32_768),
    ],
    ids=str,
)
async def test_ollamas_window_is_the_one_that_the_request_will_get(
    fake_host, local, state, tokens
):
    host = fake_host()
    serve_ollama(host, local, **state)
    assert await window_in_use(host) == tokens
    assert "num_ctx" not in str(local.loads)


async def test_where_ollama_does_not_say_the_admins_window_counts(fake_host, local):
    host = fake_host(context_window=16_000)
    serve_ollama(host, local, default=0)
    assert await window_in_use(host) == 16_000


async def test_a_service_that_loads_nothing_gives_the_trained_window(fake_host, local):
    host = fake_host()
    serve_ollama(host, local, trained=131_072)
    del local.pages["/api/ps"]
    assert (await window_in_use(host), local.loads) == (131_072, [])


@pytest.mark.parametrize(("name", "owner"), [(LLAMA, "library"), ("ada/m:7b", "ada")])
async def test_ollama_is_found_behind_an_openai_connection(
    fake_host, local, name, owner
):
    host = fake_host()
    serve_ollama(host, local)
    host.config["openai.api_base_urls"] = [f"{local.root}/v1"]
    host.add_model(name, {"num_ctx": 2048}, openai={"id": name, "owned_by": owner})
    assert await window_in_use(host, name) == 8192


@pytest.mark.parametrize("version", HOSTS)
async def test_a_long_chat_fits_ollamas_window_and_names_none(
    fake_host, local, version
):
    host = fake_host(version)
    serve_ollama(host, local, loaded=512)
    seen = await host.chat(talk(10, 1500)).ask(model=LLAMA, native=False)
    assert 1500 < request_tokens(seen.body) < 8192
    assert "options" not in seen.body
    assert "left out" in seen.statuses[-1]


async def test_ollama_is_asked_rarely_and_its_last_answer_stands(
    fake_host, local, clock
):
    host = fake_host()
    serve_ollama(host, local)
    for seconds in (0, 1, 600):
        clock.skip(seconds)
        await host.chat().ask(model=LLAMA)
    assert (local.asked.count("/api/show"), len(local.loads)) == (2, 1)
    local.pages["/api/show"] = Raw(None)
    clock.skip(600)
    assert await window_in_use(host) == 8192


async def test_neither_doctor_nor_a_filter_that_is_off_loads_a_model(fake_host, local):
    host = fake_host(mode="off")
    serve_ollama(host, local)
    assert (await window_in_use(host), local.loads) == (4096, [])


@pytest.mark.parametrize("page", [Raw(None), Raw(200, "<html>"), [], {"models": 7}])
async def test_an_ollama_that_does_not_say_gets_the_safe_window(fake_host, local, page):
    host = fake_host()
    serve_ollama(host, local, loaded=8192)
    local.pages["/api/ps"] = page
    assert await host.window(LLAMA) == (4096, "not loaded yet")


@pytest.mark.parametrize(
    ("params", "asked", "num_ctx"),
    [
        (None, {}, None),
        ({"num_ctx": 6000}, {}, 6000),
        ({"num_ctx": 6000}, {"options": {"num_ctx": 7000}}, 7000),
    ],
    ids=["none", "the model's", "the chat's"],
)
async def test_a_summary_by_the_same_model_does_not_make_ollama_load_it_again(
    fake_host, local, gateway, params, asked, num_ctx
):
    host = fake_host(summary_model="same")
    serve_ollama(host, local, params=params)
    assert summary_in((await host.chat(talk(11)).ask(model=LLAMA, **asked)).messages)
    assert [r.body["options"].get("num_ctx") for r in gateway.summaries] == [num_ctx]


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


@pytest.mark.parametrize("model", ["gpt-5", "gpt-6-sol"])
async def test_a_window_for_input_alone_leaves_no_room_for_the_reply(make, model):
    came = [*talk(10, 20_600), user()]
    assert await inlet(make(), came, model, max_tokens=128_000) == came


@pytest.mark.parametrize("version", HOSTS)
async def test_a_lowered_cap_is_one_that_the_host_does_not_put_back(fake_host, version):
    host = fake_host(version, context_window=16_000)
    host.add_model("chat", {"max_tokens": 15_000})
    body = (await host.chat(talk(1, 1500)).ask("word " * 900, native=False)).body
    cap = "max_completion_tokens" if version in INLET_ONLY else "max_tokens"
    assert 4000 < body[cap] <= 16_000 - request_tokens(body)
