"""What differs between versions of Open WebUI."""

import pytest

from harness.provider import request_tokens, said
from tests.answers import covered, replies_in, summary_in
from tests.chats import TOOL_IMAGES, reply, talk, text, used, user
from tests.fake_host import ADMIN, CONNECTION_KEY, HOSTS, INLET_ONLY, USER

pytest_plugins = ["tests.fake_host"]
on_every_host = pytest.mark.parametrize("version", HOSTS)


@on_every_host
async def test_a_steady_chat_is_summarized_through_the_hosts_connection(
    fake_host, gateway, version
):
    host = fake_host(version, summary_model="Summarizer")
    chat = host.chat(talk(10))
    await chat.ask("MARK-0010", answer="answer 10")
    (call,) = gateway.summaries
    seen = await chat.ask()
    assert summary_in(seen.messages)
    assert covered(seen.messages) == list(range(11))
    assert gateway.summaries == [call]
    assert call.headers["authorization"] == f"Bearer {CONNECTION_KEY}"


@on_every_host
async def test_a_connections_prefix_is_left_off_and_its_switch_obeyed(
    fake_host, gateway, caplog, version
):
    host = fake_host(version, summary_model="lab.summarizer")
    host.add_model("lab.summarizer")
    host.config["openai.api_configs"] = {"0": {"prefix_id": "lab"}}
    await host.chat(talk(11)).ask()
    host.config["openai.enable"] = False
    await host.chat(talk(11)).ask()
    assert [call.body["model"] for call in gateway.summaries] == ["summarizer"]
    assert "reason=connection_disabled" in caplog.text


@on_every_host
@pytest.mark.parametrize("name", ["Иван", "李雷", "Zoë", "Ada "])
async def test_a_header_may_hold_a_name_in_any_script(
    fake_host, gateway, version, name
):
    host = fake_host(version, summary_model="summarizer")
    host.config["openai.api_configs"] = {"0": {"headers": {"X-Who": "{{USER_NAME}}"}}}
    await host.chat(talk(11), owner=USER | {"name": name}).ask()
    sent = gateway.summaries[0].headers["x-who"]
    assert sent.encode("latin-1").decode() == name.strip()


@on_every_host
async def test_recall_is_a_tool_only_where_the_request_hook_exists(fake_host, version):
    seen = await fake_host(version).chat(talk(25)).ask()
    offered = [tool["function"]["name"] for tool in seen.body["tools"]]
    assert ("recall_context" in offered) == (version not in INLET_ONLY)
    assert list(seen.metadata["tools"]) == offered
    assert replies_in(seen.messages) == list(range(10, 25))


@on_every_host
async def test_a_tool_loop_fits_after_a_long_history(fake_host, version):
    """Without the `request` hook, only the room that `inlet` has left can make it fit."""
    chat = fake_host(version, context_window=32_000).chat(talk(12, 1900))
    seen = await chat.ask(rounds=[used("word " * 5000, key=key) for key in "ab"])
    assert 12_000 < request_tokens(seen.body) < 32_000 - 4000


@pytest.mark.parametrize("version", INLET_ONLY)
async def test_a_chat_that_gets_no_tools_leaves_less_room_for_them(fake_host, version):
    host, shown = fake_host(version, context_window=32_000), []
    for native in (True, False):
        seen = await host.chat(talk(12, 1700)).ask(native=native)
        shown.append(len(replies_in(seen.messages)))
    assert shown[0] < shown[1]


@on_every_host
@pytest.mark.parametrize(
    "valves", [{"keep_tools": "read_file"}, {"keep_tool_turns": 1}]
)
async def test_a_request_without_tools_holds_no_calls_since_bedrock_refuses_them(
    fake_host, version, valves
):
    host, kept = fake_host(version, keep_tool_tokens=0, **valves), []
    for native in (True, False):
        chat = host.chat()
        await chat.ask(rounds=[used("the result")])
        seen = await chat.ask(native=native)
        kept.append(any(message["role"] == "tool" for message in seen.messages))
    assert kept == [True, False]


@on_every_host
async def test_a_request_whose_history_the_provider_holds_is_left_alone(
    fake_host, version
):
    host, came = fake_host(version), [*talk(25), user()]
    assert (await host.api(came, previous_response_id="resp_1")).messages == came
    assert (await host.api(came)).messages != came


@pytest.mark.parametrize(
    ("model", "margin"),
    [("claude-sonnet-4", 1.25), ("claude-opus-4-7", 1.55), ("gpt-4o", 1.1)],
)
async def test_a_request_leaves_room_for_a_tokenizer_that_counts_more(
    fake_host, model, margin
):
    host = fake_host(context_window=32_000, max_recent_turns=100)
    host.add_model(model)
    whole = []
    for share in (0.95, 1.03):
        words = int((32_000 - 4000) / margin * share / 10)
        came = [*talk(10, words), user()]
        whole.append(
            text((await host.api(came, model=model)).messages).count("word")
            == 10 * words
        )
    assert whole == [True, False]


@pytest.mark.parametrize("version", HOSTS[:3])
async def test_an_upload_keeps_its_tags_when_earlier_turns_are_left_out(
    fake_host, version
):
    chat = fake_host(version).chat(
        [user("first") | {"files": ["old.pdf"]}, reply(), *talk(24)]
    )
    seen = await chat.ask("last", files=["new.pdf"])
    assert len(seen.messages) < 40
    assert (
        said(seen.messages[-1]).count("new.pdf")
        == text(seen.messages).count("new.pdf")
        == 1
    )
    assert text(seen.messages).count('<file url="old.pdf"') == 0


@pytest.mark.parametrize("version", HOSTS[:3])
async def test_an_upload_keeps_its_tags_after_a_turn_with_tool_images(
    fake_host, version
):
    chat = fake_host(version).chat()
    await chat.ask(rounds=[[*used("a picture"), TOOL_IMAGES]])
    seen = await chat.ask("last", files=["new.pdf"])
    assert "new.pdf" in said(seen.messages[-1])


@on_every_host
async def test_only_an_admin_can_probe(fake_host, gateway, version):
    host = fake_host(version, summary_model="summarizer")
    assert await host.probe("chat", sender=USER) is None
    assert not gateway.summaries
    report = await host.probe("chat", sender=ADMIN)
    assert report["summarizer"]["route"] == "chat_completions"
