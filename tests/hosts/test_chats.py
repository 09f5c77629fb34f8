import json
import re

import pytest

from benchmarks.soak import crowd
from harness.gateway import Pause, Raw
from harness.openwebui import NEWEST, WITH_REQUEST_HOOK, Chat, until
from harness.provider import said, tokens
from harness.record import PIXEL, screenshot
from harness.workloads import Workload, call, is_whole, play, reading, source_code
from tests.chats import block, marks, reply, talk, user

IN_LOOP = pytest.mark.on(*WITH_REQUEST_HOOK)


def test_a_steady_chat_remembers_every_turn_and_never_waits(host, gateway):
    work = reading([[3000, 500]] * 30)
    figures = play(host, work, chat := Chat(host))
    assert is_whole(figures), figures
    assert (figures["held"], figures["summaries"]) == (0, 4)
    *old, _, _ = (said(m) for m in gateway.chats[-1].messages if m["role"] == "tool")
    assert sum(map(tokens, old)) <= 8000 < sum(map(tokens, work.results[38:58]))
    assert "24 turns summarized" in chat.statuses()[-1]
    saved = chat.saved().values()
    assert not [message for message in saved if message.get("sources")]
    assert json.dumps(work.results[0])[1:-1] in json.dumps(list(saved))
    assert "tools_run" not in json.dumps([m["content"] for m in saved])


def test_a_settled_host_has_stored_the_summary_that_was_due(host, gateway):
    gateway.summarizer_seconds = 1
    chat = Chat(host, history=talk(10))
    chat.start("Go on.")
    host.settle()
    assert host.covered(chat) == [6]


def test_a_summary_that_one_long_answer_makes_due_is_ready_too(host, gateway):
    host.set_valves(summary_model="summarizer", token_budget=3000, freeze_turns=1)
    work = reading([[500]] * 4)
    work.ask("At length.").use(("read_file", {}, "r")).say("word " * 2000)
    figures = play(host, work.ask("Thanks.").say("Welcome."))
    assert is_whole(figures), figures
    assert (figures["held"], figures["summaries"]) == (0, 1)


def test_old_blocks_are_stripped_and_the_trim_stands_in_for_a_summary(host):
    host.set_valves()
    history = [*talk(24), user("q"), reply(f"a\n{block('secret', path='p')}\nb")]
    request = Chat(host, history=history).send("Go on.")
    assert request.remembered == list(range(10, 24))
    assert "read_file(p)" in said(request.messages[-3])
    assert request.messages[-2] == reply("a\n\nb")
    assert not request.refusal


@pytest.mark.parametrize(
    "valves",
    [{"max_recent_turns": 4}, {"summary_model": "summarizer", "freeze_turns": 0}],
)
def test_each_upload_keeps_its_own_tag_when_turns_are_dropped(host, gateway, valves):
    def upload(number):
        return [
            {
                "type": "doc",
                "id": f"f{number}",
                "url": f"f{number}",
                "name": f"upload-{number}",
            }
        ]

    host.set_model("chat", builtin_tools=True)
    host.set_valves(**valves)
    history = talk(12)
    for number in (0, 1, 2, 9, 11):
        history[2 * number]["files"] = upload(number)
    chat = Chat(host, history=history)
    work = Workload().ask("").use(("screenshot", {}, PIXEL)).say("Seen.")
    host.set_tools(work)
    gateway.script.extend(work.turns[0][1])
    chat.send("MARK-0012 question")
    request = chat.send("MARK-0013 question", files=upload(13))
    questions = [
        said(m).rpartition("</earlier_conversation>")
        for m in request.messages
        if m["role"] == "user"
    ]
    for lead, _, question in questions:
        own = [
            number
            for number in marks([user(question)])
            if number in (0, 1, 2, 9, 11, 13)
        ]
        assert re.findall(r'name="upload-(\d+)"', lead + question) == list(
            map(str, own)
        )
    assert "upload-13" in said(request.messages[-1])
    assert len(questions) < 7


@pytest.mark.parametrize("ending", ["error", "cancel"])
def test_the_next_summary_is_made_however_the_reply_ends(host, gateway, ending):
    chat = Chat(host, history=talk(10))
    with Pause(Raw(500, {"error": {"message": "down"}})) as pause:
        gateway.script.append(pause)
        chat.start("Go on.")
        pause.wait()
        if ending == "cancel":
            chat.stop()
    host.settle()
    assert host.covered(chat) == [6]


@pytest.mark.parametrize("caller", [{}, {"chat_id": "local:s", "id": "m"}])
def test_api_callers_and_temporary_chats_are_summarized_in_memory(
    host, gateway, caller
):
    def ask(turns):
        host.post(
            "/api/chat/completions",
            {"model": "chat", "messages": [*talk(turns), user()]} | caller,
        )

    ask(10)
    host.settle()
    assert gateway.summaries
    ask(11)
    assert "SUMMARY-1" in gateway.chats[-1].text
    assert "tools" not in gateway.chats[-1].body
    assert len(gateway.summaries) == 1
    unsaved = Chat(host)
    unsaved.id = caller.get("chat_id", "")
    assert not host.rows(unsaved)


def test_a_summary_survives_a_kill_and_a_deleted_chats_does_not(host, gateway):
    kept, deleted = Chat(host, history=talk(11)), Chat(host, history=talk(11))
    for chat in (kept, deleted):
        chat.send("Go on.")
    assert host.rows(deleted)
    host.http.delete(f"/api/v1/chats/{deleted.id}")
    host.kill()
    gateway.faults.extend([Raw(500)] * 9)
    host.start()
    assert "SUMMARY-1" in kept.send("Go on.").text
    assert len(gateway.summaries) == 2
    until(lambda: not host.rows(deleted))


def test_claude_gets_its_cache_marks(host):
    request = Chat(host, "claude-chat", talk(11)).send("Go on.")
    assert "cache_control" in request.messages[0]["content"][0]
    assert "cache_control" in request.messages[-2]["content"][-1]


@pytest.mark.on(NEWEST)
def test_claudes_tool_loop_is_read_from_the_cache_behind_openrouter(host, gateway):
    host.set_model("claude-routed")
    play(host, reading([[8000] * 10]), Chat(host, "claude-routed"))
    first, *_, last = gateway.chats
    assert "cache_control" not in first.body
    assert last.billed < last.tokens / 3


def test_a_workspace_models_own_prompt_is_counted(host, gateway):
    gateway.window = 16_000
    host.set_valves(model_settings="chat: context_window=16k")
    host.set_model("wordy", "chat", system="word " * 7000)
    work = reading([[2000] * 2] * 2)
    figures = play(host, work, Chat(host, "wordy", talk(10, 1000, 100)))
    assert is_whole(figures), figures
    assert said(gateway.chats[-1].messages[0]).startswith("word word")


@pytest.mark.on("0.9.1", "0.11.0")
def test_a_chat_that_overflowed_in_one_turn_works_in_the_next(host, gateway):
    figures = play(host, reading([[2000], [900_000], [2000]]))
    assert [size > gateway.window for size in figures["largest_by_turn"]] == [
        False,
        True,
        False,
    ]
    assert figures["answered"] == 2
    assert "recall_context" not in json.dumps(
        [request.body for request in gateway.chats]
    )


@IN_LOOP
@pytest.mark.parametrize("window", [8000, 128_000])
def test_no_turn_overflows(host, gateway, window):
    gateway.window = window
    host.set_valves(summary_model="summarizer", context_window=window)
    work = reading([[8000] * 80, [2_000_000]])
    work.ask("All at once.").use(
        *(("read_file", {}, source_code(n, 30_000)) for n in range(30))
    ).say("Read.")
    work.ask("Write.").use(("write", {"content": source_code(0, 600_000)}, "ok")).say(
        "Written."
    )
    figures = play(host, work.ask("Thanks.").say("Welcome."))
    assert is_whole(figures), figures
    assert said(gateway.chats[80].messages[-1]).endswith(work.results[79])


@IN_LOOP
def test_a_model_gets_back_facts_from_stripped_and_cut_results(host, gateway):
    facts = {
        "who owns the deployments": "Ingrid owned the deployment.",
        "серебряного ключа": "Серебряный ключ лежит в подвале.",
        "备用钥匙": "仓库的备用钥匙放在花盆下面。",
    }
    middle = [source_code(0, 400_000), *facts.values(), source_code(400_000, 400_000)]
    work = Workload().ask("Read.").use(("read_file", {}, "\n".join(middle)))
    searches = [
        call("recall_context", {"query": query}, f"r{n}")
        for n, query in enumerate(facts)
    ]

    def by_ref(request):
        ref = re.search(r"ref=(r\d+)", request.text)[1]
        return reply(
            "", call("recall_context", {"ref": ref, "offset": 399_900}, "page")
        )

    work.step(reply("", *searches)).step(by_ref).say("Found.")
    work.ask("Again.").step(reply("", *searches)).say("Found.")
    assert is_whole(play(host, work))
    asked, cut, searched, paged, asked_again, searched_again = gateway.chats
    assert not [fact for fact in facts.values() if fact in cut.text + asked_again.text]
    for request in (searched, searched_again):
        assert all(
            fact in said(answer)
            for fact, answer in zip(facts.values(), request.messages[-3:])
        )
    assert "\n".join(facts.values()) in said(paged.messages[-1])
    assert [tool["function"]["name"] for tool in paged.body["tools"]] == [
        "read_file",
        "recall_context",
    ]


@IN_LOOP
def test_a_turn_of_many_screenshots_still_shows_the_newest(host, gateway):
    host.set_valves(context_window=16_000)
    work = Workload().ask("Browse.")
    for shade in range(12):
        work.use(("screenshot", {}, screenshot(shade)))
    assert is_whole(play(host, work.say("Seen.")))
    shown = [request.pictures for request in gateway.chats[1:]]
    assert list(map(len, shown[:3])) == [1, 2, 3]
    assert max(map(len, shown)) < 12
    assert [pictures[-1] for pictures in shown] == work.results


@IN_LOOP
def test_a_continued_reply_fits(host, gateway):
    chat = Chat(host, history=talk(11, start=100))
    play(host, reading([[2_000_000, 2000]]), chat)
    chat.submit(assistant_message_id=chat.tip)
    chat.wait()
    request = gateway.chats[-1]
    assert (len(gateway.chats), request.overflow, request.refusal) == (4, False, None)
    assert said(request.messages[-1]).startswith("The heart of part 0")
    assert "SUMMARY-1" in request.text


@IN_LOOP
@pytest.mark.parametrize("tool", ["read_file", "recall_context"])
def test_a_reply_resumed_after_approval_fits_and_has_recall(host, gateway, tool):
    huge = "answer 2 word\n" + source_code(0, 2_000_000)
    host.set_tools(Workload().ask("").use(("read_file", {}, huge)))
    gateway.script.append(reply("", call(tool, {"n": 0, "query": "answer 2"}, "c")))
    chat = Chat(host, history=talk(11))
    chat.send("Go on.", params={"tool_approval_mode": "ask"})
    assert len(gateway.chats) == 1
    chat.resolve("c", "approve")
    _, resumed = gateway.chats
    assert (resumed.overflow, resumed.refusal) == (False, None)
    assert (resumed.text.count("SUMMARY-1"), resumed.messages.count(talk(11)[-1])) == (
        1,
        1,
    )
    assert "answer 2 word" in said(resumed.messages[-1])


@IN_LOOP
def test_it_works_beside_the_hosts_own_compaction(host, gateway):
    on = {"ENABLE_CONTEXT_COMPACTION": True, "CONTEXT_COMPACTION_MODEL": "summarizer"}
    on["CONTEXT_COMPACTION_TOKEN_THRESHOLD"] = 30_000
    with host.configured("/api/v1/chats/config", **on):
        figures = play(host, reading([[60_000] * 3] * 3 + [[30_000] * 30, [2000]]))
    assert (figures["answered"], figures["invalid"]) == (5, 0)
    assert any("[CONVERSATION SUMMARY]" in request.text for request in gateway.chats)


@pytest.mark.on(NEWEST)
def test_fifty_chats_at_once_stay_apart(host):
    host.set_valves(
        summary_model="summarizer", compress_trigger_turns=1, freeze_turns=1
    )
    figures = crowd(host, 50, 3)
    assert (figures["requests"], figures["failed"], figures["leaks"]) == (450, 0, 0)
    assert figures["summaries"] >= 50
