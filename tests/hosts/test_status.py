"""The line above a reply, as the host saves it."""

import re

import pytest

from harness.gateway import Pause, Raw
from harness.openwebui import NEWEST, Chat, until
from harness.workloads import play, reading
from tests.chats import talk

pytestmark = pytest.mark.on(NEWEST)


def test_a_long_loop_ends_with_the_figures_of_its_last_request(host, gateway):
    gateway.window = 32_000
    host.set_valves(context_window=32_000)
    work = reading([[8000] * 40])
    play(host, work, chat := Chat(host))
    last, statuses = gateway.chats[-1], chat.statuses()
    shown = sum(message["role"] == "tool" for message in last.messages)
    assert 0 < shown < 40
    assert statuses[-1].startswith(f"{40 - shown} older tool results left out")
    assert "the model can look up the rest" in statuses[-1]
    thousands = float(re.search(r"→ ([\d.]+)k tokens", statuses[-1])[1])
    # The figure is an estimate, which runs high for indented code.
    assert 1000 * thousands == pytest.approx(last.tokens, rel=0.35)
    assert len(statuses) <= 3


def test_turns_left_out_are_told_before_the_summarizers_failure(host, gateway):
    gateway.faults.extend([Raw(401)] * 9)
    chat = Chat(host, history=talk(25))
    left_out = 25 - len(chat.send("Go on.").remembered)
    news, failure, *_ = chat.statuses()[-1].split(" · ")
    assert news.startswith(f"{left_out} earlier turns left out")
    assert failure.startswith("no new summary: the summarizer refused the key")


def test_the_wait_for_a_summary_ends_on_stop(host, gateway):
    chat = Chat(host, history=talk(11))
    with Pause(gateway.summary) as pause:
        gateway.faults.append(pause)
        chat.start("Go on.")
        until(chat.statuses)
        assert chat.statuses() == ["Summarizing earlier turns…"]
        chat.stop()
    host.settle()
    assert not gateway.chats
    assert chat.reply()["statusHistory"][-1] == {
        "description": "Stopped while summarizing earlier turns",
        "done": True,
    }


def test_a_chat_that_lost_nothing_has_no_status(host):
    play(host, reading([[500]] * 3), chat := Chat(host))
    assert not [each for each in chat.saved().values() if each.get("statusHistory")]


@pytest.mark.on("0.9.1", NEWEST)
def test_an_admin_is_told_of_a_bad_valve_on_their_next_message(host):
    for valves, words in [
        ({"summary_model": "sumarizer"}, "'sumarizer' is not in the model list"),
        ({"summary_model": "summarizer", "max_recent_turns": 5}, "must be below"),
        ({"model_settings": "chat 8k"}, "model_settings line 1"),
        ({"no_summary_models": "claud-chat"}, "the nearest is 'claude-chat'"),
        ({"model_settings": "chat: contxt_window=8k"}, "context_window"),
    ]:
        host.set_valves(**valves)
        chat = Chat(host)
        chat.send("Hello.")
        (status,) = chat.statuses()
        assert status.startswith("Correct Context Filter's valves: ")
        assert words in status
        assert "Done." in chat.answer()


@pytest.mark.on("0.11.0", NEWEST)
def test_the_hosts_line_about_a_file_does_not_hide_what_a_command_did(host):
    chat = Chat(host, history=talk(2))
    chat.attach("plan.txt", "The launch is on 3 May.")
    chat.send("/pin")
    host.settle()
    assert "sources_retrieved" in chat.statuses()
    assert chat.statuses()[-1] == "The last exchange is pinned"
