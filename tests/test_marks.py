import json

import httpx
import pytest

from harness.workloads import call
from tests.chats import (
    TOOL_IMAGES,
    TOOLS,
    Session,
    inlet,
    reply,
    result,
    talk,
    used,
    user,
)

pytest_plugins = ["tests.fake_host"]

MARKED = {"type": "ephemeral"}
LITELLM, OPENROUTER = {"provider": "litellm"}, {"top_provider": {}}


@pytest.mark.parametrize(
    ("model", "valve", "taken", "added"),
    [
        ("Claude-4", "auto", 0, 2),
        ("gpt", "auto", 0, 0),
        ("gpt", "always", 0, 2),
        ("claude", "never", 0, 0),
        ("claude", "auto", 3, 1),
        ("claude", "auto", 4, 0),
    ],
)
async def test_cache_marks_go_on_the_summary_then_the_historys_end(
    summarizing, model, valve, taken, added
):
    tools = [{"function": {"name": "f"}, "cache_control": MARKED}] * taken
    sent = await inlet(
        summarizing(cache_control=valve), [*talk(11), user()], model, tools=tools
    )
    assert json.dumps(sent).count("cache_control") == added
    if added:
        summary, question = sent[0]["content"]
        assert ("SUMMARY" in summary["text"], summary["cache_control"]) == (
            True,
            MARKED,
        )
        assert question == {"type": "text", "text": "MARK-0006 question"}
    if added == 2:
        assert sent[-2]["content"][-1]["cache_control"] == MARKED


async def test_no_short_mark_is_put_before_a_one_hour_mark(make):
    came = [*talk(2), user()]
    assert (
        await inlet(make(), came, "claude", cache_control=MARKED | {"ttl": "1h"})
        == came
    )


@pytest.mark.parametrize("images", [[], [TOOL_IMAGES]])
@pytest.mark.parametrize(
    ("model", "entry", "taken", "where"),
    [
        ("claude", LITELLM, 0, "result"),
        ("claude", {"created": 1677610602}, 2, "result"),
        ("claude", OPENROUTER, 2, "body"),
        ("claude", OPENROUTER, 3, None),
        ("claude", {}, 0, None),
        ("gpt", LITELLM, 0, None),
        ("gpt", OPENROUTER, 0, None),
    ],
)
async def test_a_tool_loop_is_marked_only_in_a_form_that_its_gateway_takes(
    make, model, entry, taken, where, images
):
    session = Session(make(), model=entry)
    tools = TOOLS + [{"function": {"name": "f"}, "cache_control": MARKED}] * taken
    loop = [user(), *used("a"), *used("b", key="c2"), *images]
    sent = await session.request([*talk(1), *loop], model=model, tools=tools)
    if where == "result":
        loop[4] = loop[4] | {"cache_control": MARKED}
    assert sent[2:] == loop
    on_body = where == "body" and not images
    assert session.body.get("cache_control") == (MARKED if on_body else None)


async def test_rounds_that_the_host_merges_are_parted_again_and_marked(make):
    session = Session(make(), model=OPENROUTER)
    calls, results = [call("f", {}, k) for k in "ab"], [result(k, "r") for k in "ab"]
    marked = []
    for loop in ([], [reply("", calls[0]), results[0]], [reply("", *calls), *results]):
        await session.request([user(), *loop], model="claude")
        marked.append("cache_control" in session.body)
    assert marked == [False, True, True]
    apart = [m for made, got in zip(calls, results) for m in (reply("", made), got)]
    assert session.body["messages"] == [user(), *apart]


@pytest.fixture
def through(fake_host, monkeypatch):
    """Makes a chat with a model at an address that nothing can be sent to. As for a list of
    Model IDs, its entry says nothing of the provider."""

    async def unreachable(*_, **__):
        raise httpx.ConnectError("no network")

    monkeypatch.setattr(httpx.AsyncClient, "send", unreachable)

    def through(name, address):
        host = fake_host()
        host.config["openai.api_base_urls"] = [address]
        host.add_model(name)
        return host

    return through


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("https://api.anthropic.com/v1", "anthropic"),
        ("https://openrouter.ai/api/v1", ""),
    ],
)
async def test_doctor_is_told_where_claude_is_not_cached(through, address, cause):
    report = await through("claude-5", address).probe("claude-5")
    assert report["models"]["claude-5"]["uncached"] == cause


async def test_openrouter_is_known_by_its_address_and_told_which_chat_this_is(through):
    host = through(name := "anthropic/claude-5", "https://openrouter.ai/api/v1")
    chat = host.chat(talk(3))
    seen = await chat.ask(model=name, rounds=[used("ok")])
    assert seen.body["cache_control"] == MARKED
    later, other = await chat.ask(model=name), await host.chat().ask(model=name)
    assert (
        seen.body["session_id"] == later.body["session_id"] != other.body["session_id"]
    )
    assert chat.id not in seen.body["session_id"]
    assert (await chat.ask(model=name, session_id="own")).body["session_id"] == "own"


@pytest.mark.parametrize(
    ("name", "address", "is_marked"),
    [
        ("gpt-5.6", "https://api.openai.com/v1", True),
        ("GPT-6-mini", "https://firm.openai.azure.com/openai/v1", True),
        ("gpt-5.5", "https://api.openai.com/v1", False),
        ("gpt-35-turbo", "https://firm.openai.azure.com/openai/v1", False),
        ("gpt-5.6", "https://gateway.test/v1", False),
        ("gpt-5.6", "https://openai.com.gateway.test/v1", False),
    ],
)
async def test_breakpoints_go_only_where_they_are_needed_and_taken(
    through, name, address, is_marked
):
    seen = await through(name, address).chat(talk(3)).ask(model=name)
    marked = [n for n, m in enumerate(seen.messages) if "breakpoint" in json.dumps(m)]
    assert marked == ([3, 5] if is_marked else [])
    assert not {"session_id", "cache_control"} & seen.body.keys()
