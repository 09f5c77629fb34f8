"""Any model can summarize, and a summary outlives neither its messages nor its permission."""

import base64
import json

import pytest

from harness.gateway import Pause
from harness.openwebui import NEWEST, WITH_REQUEST_HOOK, Chat
from harness.record import PIXEL
from harness.workloads import Workload, is_whole, play, reading
from tests.chats import reply, talk, user

OLDEST_MIDDLE_NEWEST = ("0.9.1", "0.11.0", NEWEST)


@pytest.mark.on(*OLDEST_MIDDLE_NEWEST)
@pytest.mark.parametrize(
    ("model", "summary_model", "called"),
    [("chat", "piped", "piped"), ("chat", "same", "chat"), ("piped", "same", "piped")],
)
def test_a_long_chat_is_summarized_with_no_wait_and_no_trace(
    host, gateway, model, summary_model, called
):
    host.add_pipe()
    host.set_valves(summary_model=summary_model)
    chat = Chat(host, model, talk(10, start=100))
    chats = len(host.get("/api/v1/chats/list"))
    work = Workload()
    for _ in range(8):
        work.ask("And then?").say("Then this.")
    figures = play(host, work, chat)
    assert is_whole(figures), figures
    assert (figures["held"], host.covered(chat)) == (0, [6, 12])
    assert "SUMMARY-2 MARK-0000 MARK-0001 MARK-0100" in gateway.chats[-1].text
    for request in gateway.summaries:
        assert (request.body["model"], request.body.get("tools")) == (called, None)
    saved = json.dumps(chat.saved())
    assert "SUMMARY-" not in saved
    assert "Pipe task: context_summary" not in saved
    assert len(host.get("/api/v1/chats/list")) == chats


@pytest.mark.on(*OLDEST_MIDDLE_NEWEST)
def test_same_in_an_arena_is_the_model_that_answered(host, gateway):
    host.set_valves(summary_model="same")
    arena = {"id": "duel", "name": "Duel", "meta": {"model_ids": ["claude-chat"]}}
    with host.configured(
        "/api/v1/evaluations/config",
        ENABLE_EVALUATION_ARENA_MODELS=True,
        EVALUATION_ARENA_MODELS=[arena],
    ):
        host.get("/api/models?refresh=true")
        request = Chat(host, "duel", talk(11)).send("Go on.")
    assert "SUMMARY-1" in request.text
    assert [call.body["model"] for call in gateway.summaries] == ["claude-chat"]


@pytest.mark.on("0.11.0", *WITH_REQUEST_HOOK)
@pytest.mark.parametrize("summary_model", ["summarizer", ""])
def test_a_deleted_messages_summary_is_gone_by_the_next_request(
    host, gateway, summary_model
):
    chat = Chat(host, history=talk(12))
    chat.send("Go on.")
    assert "MARK-0002" in str(host.rows(chat))
    host.set_valves(summary_model=summary_model)
    chat.delete(chat.id_of("MARK-0002"))
    request = chat.send("Go on.")
    assert "MARK-0002" not in str(host.rows(chat)) + request.text
    assert request.remembered == [0, 1, *range(3, 12)]


def test_living_branches_keep_their_summaries_and_their_turns(host, gateway):
    host.set_valves(
        summary_model="summarizer", compress_trigger_turns=4, freeze_turns=1
    )
    # The host sends neither a picture nor a failed reply as it has saved them.
    png = base64.b64decode(PIXEL.partition(",")[2])
    question = user("MARK-0100 question")
    question["files"] = [host.upload("pixel.png", png, "image/png")]
    chat = Chat(host, history=[question, reply("", error={"content": "down"})])
    fork = chat.tip
    play(host, reading([[500]] * 4), chat)
    assert gateway.chats[0].pictures == [PIXEL]
    first = chat.send("Go on.").remembered, chat.tip
    chat.tip = fork
    for turn in range(200, 204):
        chat.send(f"MARK-{turn:04} question")
    second = chat.send("Go on.").remembered, chat.tip
    assert first[0] == [0, 1, 2, 3, 100, 5001]
    assert second[0] == [100, 200, 201, 202, 203]

    for number, (remembered, chat.tip) in enumerate([first, second], 1):
        request = chat.send("And now?")
        host.settle()
        assert f"SUMMARY-{number}" in request.text
        assert request.remembered == remembered
    assert (len(gateway.summaries), host.covered(chat)) == (2, [4, 4])


@pytest.mark.on("0.9.1", NEWEST)
@pytest.mark.parametrize(
    "change",
    [{}, {"no_summary_models": "chat"}, {"summary_model": ""}, "deleted"],
    ids=["allowed", "barred", "cleared", "deleted"],
)
def test_a_job_goes_on_only_while_it_is_allowed(host, gateway, change):
    valves = {"summary_model": "summarizer", "summary_timeout_seconds": 0}
    valves["model_settings"] = "summarizer: context_window=8k"
    host.set_valves(**valves)
    chat = Chat(host, history=talk(11, 3000))
    with Pause(gateway.summary) as pause:
        gateway.faults.append(pause)
        chat.send("Go on.")
        pause.wait()
        if change == "deleted":
            host.http.delete(f"/api/v1/chats/{chat.id}").raise_for_status()
        else:
            host.set_valves(**valves | change)
    host.settle()
    assert (len(gateway.summaries) == 1) == bool(change)


@pytest.mark.on(NEWEST)
def test_api_conversations_that_open_alike_are_summarized_apart(host, gateway):
    for turns in range(9, 18):
        for start in range(100, 1300, 100):
            messages = [*talk(1), *talk(turns, start=start), user()]
            host.post("/api/chat/completions", {"model": "chat", "messages": messages})
            assert gateway.chats[-1].remembered == [0, *range(start, start + turns)]
        host.settle()
    assert len(gateway.summaries) == 12 * 2


@pytest.mark.on("0.11.0", NEWEST)
def test_a_table_that_was_dropped_is_made_again(host):
    for _ in range(2):
        chat = Chat(host, history=talk(11))
        chat.send("Go on.")
        host.settle()
        assert host.covered(chat) == [6]
        with host.database() as db:
            db.execute("DROP TABLE context_filter_summaries")


@pytest.mark.on(*OLDEST_MIDDLE_NEWEST)
def test_a_first_turn_that_needs_a_summary_gets_it_early(host, gateway):
    host.set_valves(summary_model="summarizer", token_budget=1500, freeze_turns=0)
    work = Workload().ask("At length.").say("word " * 3000).ask("Thanks.").say("Yes.")
    figures = play(host, work)
    assert "SUMMARY-1" in gateway.chats[-1].text
    assert (figures["held"], figures["summaries"]) == (0, 1)
