"""Where a chat's text goes, and when it leaves again."""

import asyncio
import re

import pytest

from tests.answers import GOOD, Held, covered, summary_in
from tests.chats import reply, talk, text, user
from tests.fake_host import CONNECTION_KEY, HOSTS

pytest_plugins = ["tests.fake_host"]
SECRET = "MARK-7777"  # the gateway's summaries keep every mark
WITH_SECRET = [*talk(2), user(f"The password is {SECRET}"), reply(), *talk(8, start=3)]


def sources(seen):
    return [e["data"]["document"][0] for e in seen.events if e["type"] == "source"]


@pytest.mark.parametrize("version", HOSTS)
async def test_a_summary_is_not_saved_in_the_chat_by_default(fake_host, version):
    seen = await fake_host(version, summary_model="summarizer").chat(WITH_SECRET).ask()
    assert SECRET in summary_in(seen.messages)
    assert SECRET not in str(seen.events)


async def test_a_summary_is_shown_once_on_each_branch_and_as_text(fake_host, gateway):
    gateway.faults.append({"content": f"{GOOD} ![x](http://a/b) ``` <img>"})
    chat = fake_host(summary_model="summarizer", show_summary=True).chat(talk(11))
    (shown,) = sources(await chat.ask())
    assert not re.search(r"(?<!\\)[]<>`]", shown)
    assert "img" in shown
    assert sources(await chat.regenerate()) == [shown]
    assert sources(await chat.ask()) == []


@pytest.mark.parametrize("version", HOSTS)
@pytest.mark.parametrize(
    "valves", [{}, {"summary_model": ""}, {"mode": "off"}], ids=str
)
async def test_a_deleted_message_leaves_the_table_with_the_next_request(
    fake_host, version, valves
):
    host = fake_host(version, summary_model="summarizer")
    chat = host.chat(WITH_SECRET)
    await chat.ask()
    assert SECRET in str(host.rows("text"))
    chat.delete_turn(2)
    host.valves |= valves
    seen = await chat.ask()
    assert SECRET not in str(host.rows("text")) + text(seen.messages)


async def test_a_reply_edited_in_place_leaves_the_table_and_no_worker_puts_it_back(
    fake_host,
):
    host = fake_host(summary_model="summarizer")
    chat, first = host.chat([user(), reply(SECRET), *talk(10)]), host.worker
    await chat.ask()
    assert SECRET in str(host.rows("text"))
    chat.path[1]["content"] = "(removed)"
    host.restart()
    for worker in (host.worker, first):
        host.worker = worker
        await chat.ask()
        assert SECRET not in str(host.rows("text"))


@pytest.mark.parametrize("version", HOSTS)
async def test_switching_between_living_branches_loses_no_summary(
    fake_host, gateway, version
):
    host = fake_host(version, summary_model="summarizer")
    chat = host.chat(talk(11))
    await chat.ask()
    first = chat.current
    chat.go_back(20)
    chat.add(*talk(9, start=50))
    await chat.ask()
    chat.current = first
    host.restart()
    seen = await chat.ask()
    assert "SUMMARY-1" in summary_in(seen.messages)
    assert covered(seen.messages) == list(range(11))
    assert len(gateway.summaries) == len(host.rows()) == 2


WITHDRAWALS = {
    "nothing": lambda host, chat: None,
    "no_summary_models": lambda host, chat: host.valves.update(no_summary_models="ch*"),
    "model cleared": lambda host, chat: host.valves.update(summary_model=""),
    "model changed": lambda host, chat: host.valves.update(summary_model="chat"),
    "a line": lambda host, chat: host.valves.update(model_settings="chat: mode=off"),
    "filter off": lambda host, chat: setattr(host, "is_active", False),
    "chat deleted": lambda host, chat: chat.delete(),
}


@pytest.mark.parametrize("change", WITHDRAWALS)
async def test_a_job_stops_at_its_next_call_once_it_is_not_allowed(
    fake_host, gateway, change
):
    host = fake_host(
        summary_model="summarizer", model_settings="summarizer: context_window=8k"
    )
    held, chat = Held(gateway), host.chat(talk(20, 1500))
    asking = asyncio.create_task(chat.ask())
    await held.arrived()
    WITHDRAWALS[change](host, chat)
    held.release.set()
    await asking
    assert (len(gateway.summaries) > 1) == (change == "nothing")
    assert change != "chat deleted" or not host.rows()


@pytest.mark.parametrize("version", HOSTS)
async def test_the_call_has_the_summarizers_routing_but_not_its_prompt_or_tools(
    fake_host, gateway, version
):
    host = fake_host(version, summary_model="private")
    custom = {"provider": {"zdr": True}, "tools": [{"type": "web"}], "user": "session"}
    params = {"system": "Be a pirate.", "reasoning_effort": "low", "max_tokens": 9}
    host.add_model(
        "private",
        params | {"custom_params": custom},
        info={"base_model_id": "summarizer"},
    )
    host.config["models.default_params"] = {"seed": 7}
    await host.chat(talk(11)).ask(temperature=2)
    (call,) = gateway.summaries
    assert call.body | {"messages": None} == {
        "model": "summarizer",
        "messages": None,
        "stream": False,
        "max_tokens": 4000,
        "provider": {"zdr": True},
        "reasoning_effort": "low",
        "seed": 7,
    }
    assert "pirate" not in call.text


async def test_a_connection_that_forwards_cookies_gets_them(fake_host, gateway):
    host = fake_host(summary_model="summarizer")
    await host.chat(talk(11)).ask()
    host.config["openai.api_configs"] = {"0": {"auth_type": "session"}}
    await host.chat(talk(11)).ask()
    cookies = [call.headers.get("cookie") for call in gateway.summaries]
    assert cookies == [None, "token=cookie-token"]


async def test_no_log_holds_a_key_or_a_word_of_the_chat(fake_host, caplog):
    host = fake_host(summary_model="summarizer")
    caplog.set_level("DEBUG")
    await host.chat(WITH_SECRET).ask()
    assert "summary_call" in caplog.text
    assert CONNECTION_KEY not in caplog.text
    assert "MARK" not in caplog.text


async def test_the_hosts_own_api_is_never_the_summarizer(fake_host, gateway, caplog):
    host = fake_host(summary_model="summarizer", summary_base_url=f"{gateway.root}/api")
    host.address = gateway.root.removeprefix("http://")
    await host.chat(talk(11)).ask()
    assert "reason=own_api" in caplog.text
    assert not gateway.summaries
