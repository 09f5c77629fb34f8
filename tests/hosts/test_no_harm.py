"""A request that works without the filter works with it."""

import pytest

from harness.gateway import Pause
from harness.openwebui import NEWEST, WITH_REQUEST_HOOK, Chat
from harness.provider import said
from harness.workloads import Workload, play, source_code
from tests.chats import reply, talk, used, user

RESULT = source_code(0, 2400).strip()
LONG_RESULT = source_code(0, 40_000).strip()


def read_once(host, content):
    """The model's next step reads this."""
    work = Workload().ask("").use(("read_file", {"path": "notes.txt"}, content))
    host.set_tools(work)
    host.gateway.script.extend(work.turns[0][1])


@pytest.mark.on(NEWEST)
@pytest.mark.parametrize("crowding", ["a file", "the host's tools", "the output cap"])
def test_a_crowded_window_keeps_the_last_exchange_and_the_new_result(
    host, gateway, crowding
):
    chat, output_cap = Chat(host, history=talk(3, 60)), 0
    if crowding == "a file":
        chat.attach("book.txt", "word " * 116_000)
    elif crowding == "the host's tools":
        gateway.window = 8000
        host.set_valves(
            summary_model="summarizer", model_settings="chat: context_window=8000"
        )
        host.set_model("chat", builtin_tools=True)
    else:
        output_cap = 64_000
        host.set_model("chat", system="word " * 59_000, max_tokens=output_cap)

    for _ in range(2):
        read_once(host, RESULT)
        request = chat.send("Read my notes.")
        host.settle()
        size = request.tokens + request.body.get("max_tokens", 0)
        assert 0.75 * gateway.window < request.tokens + output_cap
        assert size <= gateway.window
        assert said(request.messages[-1]) == RESULT
        assert not request.refusal
    assert talk(3, 60)[-1] in gateway.chats[1].messages
    assert reply("Done.") in request.messages
    # Tool specs rank above older replies.
    assert not gateway.summaries or crowding == "the host's tools"


@pytest.mark.on(NEWEST)
def test_a_result_that_stop_left_unanswered_is_sent_with_the_next_message(
    host, gateway
):
    host.set_valves(keep_tool_tokens=0)
    chat = Chat(host, history=talk(2))
    read_once(host, LONG_RESULT)
    with Pause(reply()) as pause:
        gateway.script.append(pause)
        chat.start("Read my notes.")
        pause.wait()
        chat.stop()
    request = chat.send("continue")
    assert list(map(said, request.messages[-2:])) == [LONG_RESULT, "continue"]
    assert not request.refusal
    assert LONG_RESULT not in chat.send("Thanks.").text


def test_an_api_agents_reminder_after_a_result_is_sent_as_it_came(host, gateway):
    messages = [user("Read my notes."), *used(LONG_RESULT), user("Keep it short.")]
    host.post("/api/chat/completions", {"model": "chat", "messages": messages})
    assert gateway.chats[-1].messages == messages


@pytest.mark.on(*WITH_REQUEST_HOOK)
def test_the_note_of_a_rejected_call_says_so(host, gateway):
    host.set_valves(keep_tool_tokens=0)
    read_once(host, "never read")
    chat = Chat(host)
    chat.send("Read my notes.", params={"tool_approval_mode": "ask"})
    chat.resolve("call_0", "reject")
    request = chat.send("What now?")
    assert "read_file(notes.txt -> rejected)" in said(request.messages[0])


def test_the_note_of_a_failed_call_says_so(host, gateway):
    host.set_valves(keep_tool_tokens=0)
    work = Workload().ask("Delete it.")
    work.use(("remove", {"path": "a.txt"}, "Error: permission denied")).say("Hm.")
    play(host, work.ask("What now?").say("Ask an admin."))
    assert "remove(a.txt -> failed)" in said(gateway.chats[-1].messages[0])


@pytest.mark.on("0.9.1", NEWEST)
def test_a_pipes_own_blocks_are_scrubbed_and_an_authors_stay(host, gateway):
    def block(title, text):
        return f"<details>\n<summary>{title}</summary>\n\n{text}\n\n</details>\n\n"

    titles = ["🔧 Results for search", "Code Execution Result", "Thought (7s)"]
    bulk = "".join(block(title, "```\nBULK\n```") for title in titles)
    survey = block("Results of the survey", "Most said yes.")
    gateway.script.append(reply(f"{bulk}{survey}The answer."))
    host.add_pipe()
    chat = Chat(host, "piped")
    chat.send("Look it up.")
    assert chat.answer().count("BULK") >= 3
    request = chat.send("Go on.")
    assert said(request.messages[1]).strip() == f"{survey}The answer."
