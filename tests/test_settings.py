"""Valves as people type them, settings by model, and the modes `fit` and `off`."""

import pytest

from harness.provider import request_tokens
from tests.answers import replies_in, summary_in
from tests.chats import block, reply, talk, used, user
from tests.fake_host import ADMIN, HOSTS, WITH_REQUEST_HOOK

pytest_plugins = ["tests.fake_host"]
# Every valve of release 1.0.1, as the host stores them.
RELEASE_1_VALVES = {
    "summary_model": "summarizer",
    "context_window": 64_000,
    "model_windows": "chat = 32k\ngpt-4o*: 128k",
    "show_status": False,
    "max_recent_turns": 12,
    "compress_trigger_turns": 8,
    "token_budget": 20_000,
    "freeze_turns": 3,
    "recall": "never",
    "tool_notes": False,
    "keep_tool_turns": 1,
    "keep_tools": "todo*",
    "status_lines": "Tool Executed",
    "cache_control": "never",
    "no_summary_models": "private*",
    "summary_base_url": "",
    "summary_api_key": "sk-old",
    "summary_timeout_seconds": 45.5,
    "summary_max_tokens": 2000,
    "summary_prompt": "Keep the names.",
    "priority": -1,
}
UNTIDY = [
    user(),
    *used("word " * 5000),
    reply(block("old") + "Done."),
    *talk(25),
    user(),
]


async def test_the_valves_of_release_1_load_and_mean_the_same(cf, fake_host, gateway):
    loaded = cf.Filter.Valves(**RELEASE_1_VALVES).model_dump(exclude_unset=True)
    lines = loaded.pop("model_settings")
    assert lines == "chat: context_window=32k\ngpt-4o*: context_window=128k"
    assert RELEASE_1_VALVES.items() - loaded.items() == {
        ("model_windows", RELEASE_1_VALVES["model_windows"])
    }
    host = fake_host(**RELEASE_1_VALVES)
    for name in ("gpt-4o", "private"):
        host.add_model(name)
    assert replies_in((await host.chat(talk(9)).ask()).messages) == [6, 7, 8]
    assert gateway.summaries[0].messages[0]["content"] == "Keep the names."
    assert await host.window() == (32_000, "model_settings")
    assert (await host.probe("chat"))["problems"] == []


def test_choices_and_amounts_are_read_as_people_type_them(cf):
    valves = cf.Filter.Valves(
        recall=" Always ", context_window="32k", summary_model=" m\r\n"
    )
    assert (valves.recall, valves.context_window) == ("always", 32_000)
    assert valves.summary_model == "m"


async def settings_of(host, model):
    report = await host.probe(model)
    return report["models"][model]["settings"], report["problems"]


@pytest.mark.parametrize(
    "lines",
    [
        "llama*: context_window=8k, mode=fit",
        "\ufeff\r\n  LLAMA* :  Context_Window = 8K ,MODE = Fit \r\n",
        "llama3:8b: context_window=8,000, mode=fit,",
        "llama3:8b:context_window=8000;mode=fit",
        "gpt*, 'llama*': Context Window=8k tokens, mode=\"fit\" # for now",
        "My Llama: context-window=8k, mode=fit",
        "# note\nllama*: mode=fit\nother: mode=agent\n*: mode=off, context_window=8k",
    ],
    ids=range(7),
)
async def test_lines_are_read_as_people_type_them(fake_host, lines):
    host = fake_host(model_settings=lines)
    for name in ("llama3:8b", "gpt-4", "other"):
        host.add_model(name)
    host.models["llama3:8b"]["name"] = "My llama"
    assert await settings_of(host, "llama3:8b") == (
        {"context_window": 8000, "mode": "fit"},
        [],
    )


async def test_a_value_may_hold_colons_and_commas(fake_host):
    host = fake_host(
        model_settings="chat: keep_tools=todo, plan*, summary_model=qwen3:4b, tool_notes=off"
    )
    host.add_model("qwen3:4b", urlIdx=None)
    wanted = {
        "keep_tools": "todo, plan*",
        "summary_model": "qwen3:4b",
        "tool_notes": False,
    }
    assert await settings_of(host, "chat") == (wanted, [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chat context_window=8k", "is not like"),
        ("chat: 8k", "is not like"),
        ("chat: contxt_window=8k", 'write "chat: context_window=8k"'),
        ("chat: window=8k", 'write "chat: context_window=8k"'),
        ("chat: context_window=8kb", 'write "chat: context_window=8k"'),
        ("chat: Budget = 50 K toks", 'write "chat: token_budget=50k"'),
        ("chat: enabled=false", 'write "chat: mode=off"'),
        ("chat: disabled=yes", 'write "chat: mode=off"'),
        ("chat: mode=of", 'write "chat: mode=off"'),
        ("chat: summary_modl=sk-secret", 'write "chat: summary_model=…"'),
        ("chat: colour=sk-secret", "there is no valve 'colour'"),
        ("chat: context_window=lots", "context_window=NUMBER"),
        ("chat: context_window=8", "at least 256"),
        ("chat: mode=quick", "mode=full|fit|off|agent"),
        ("chat: summary_api_key=sk-secret", "cannot be set by model"),
        (
            "chat: summary_base_url=http://localhost/?key=sk-secret",
            "cannot be set by model",
        ),
        ("chat: summary_model=same mode=fit", "put a comma"),
        ("chat: keep_tools=a, other: mode=off", "a line of its own"),
    ],
)
async def test_a_bad_line_is_named_and_the_others_hold(fake_host, line, words):
    host = fake_host(model_settings=f"\n{line}\nchat: max_recent_turns=2")
    settings, (problem,) = await settings_of(host, "chat")
    assert settings == {"max_recent_turns": 2}
    assert problem.startswith("model_settings line 2: ")
    assert words in problem
    assert "sk-secret" not in problem
    assert replies_in((await host.chat(talk(4)).ask()).messages) == [2, 3]


async def test_a_line_holds_for_its_models_and_those_built_on_them(fake_host):
    host = fake_host(model_settings="chat: summary_model=summarizer")
    host.add_model("helper", info={"base_model_id": "chat"})
    host.add_model("chatty")
    replies = [
        await host.chat(talk(11)).ask(model=m) for m in ("chat", "helper", "chatty")
    ]
    assert [bool(summary_in(seen.messages)) for seen in replies] == [True, True, False]


async def test_the_pattern_for_api_callers_matches_no_chat(fake_host):
    host = fake_host(model_settings="@API: mode=off")
    assert (await host.api(UNTIDY)).messages == UNTIDY
    assert len(replies_in((await host.chat(talk(25)).ask()).messages)) < 25


@pytest.mark.parametrize("version", HOSTS)
@pytest.mark.parametrize(("mode", "window"), [("off", 4000), ("fit", 128_000)])
async def test_a_request_goes_out_as_it_came(fake_host, gateway, version, mode, window):
    host = fake_host(
        version, mode=mode, context_window=window, summary_model="summarizer"
    )
    seen = await host.api(UNTIDY)
    assert seen.body == {"model": "chat", "stream": True, "messages": UNTIDY}
    assert (seen.events, gateway.summaries) == ([], [])


@pytest.mark.parametrize("version", HOSTS)
async def test_mode_fit_cuts_a_request_that_would_overflow(fake_host, version):
    seen = await fake_host(version, mode="fit", context_window=4000).api(UNTIDY)
    assert request_tokens(seen.body) < 4000
    assert replies_in(seen.messages)[-1] == 24


@pytest.mark.parametrize("version", WITH_REQUEST_HOOK)
async def test_mode_fit_steps_in_at_the_round_that_would_overflow(fake_host, version):
    chat = fake_host(version, mode="fit", context_window=16_000).chat(talk(25))
    rounds = [used(f"read {n}" + " word" * 4000, key=f"c{n}") for n in range(8)]
    seen = await chat.ask(rounds=rounds)
    assert seen.bodies[1]["messages"] == [*talk(25), user(), *rounds[0]]
    assert max(map(request_tokens, seen.bodies)) < 16_000
    assert seen.messages[-2:] == rounds[-1]
    assert replies_in(seen.messages)[-1] == 24


@pytest.mark.parametrize(
    ("valves", "problems"),
    [
        (
            {"model_settings": "claud-chat: mode=off, recall=never"},
            [
                "model_settings line 1: 'claud-chat' matches no model; the nearest is 'claude-chat'"
            ],
        ),
        (
            {"no_summary_models": "chat\r\nClaud-*"},
            [
                "no_summary_models: 'Claud-*' matches no model; the nearest is 'claude-chat'"
            ],
        ),
        (
            {"model_settings": "*: mode=fit\nchat: mode=off\n@api: recall=never"},
            ["model_settings line 2: line 1 sets mode first; move this line above it"],
        ),
        (
            {"model_settings": "chat: window=8k\nchat: enabled=no"},
            [
                'model_settings line 1: write "chat: context_window=8k"',
                'model_settings line 2: write "chat: mode=off"',
            ],
        ),
        ({"model_settings": "chat: mode=fit\n*: mode=off"}, []),
    ],
    ids=range(5),
)
async def test_each_line_that_can_have_no_effect_is_named_to_the_admin(
    fake_host, valves, problems
):
    host = fake_host(**valves)
    host.add_model("claude-chat")
    assert (await host.probe("chat"))["problems"] == problems
    told = "".join((await host.chat(owner=ADMIN).ask()).statuses)
    assert told.partition(": ")[2] == " · ".join(problems)
    assert not (await host.chat().ask()).statuses
