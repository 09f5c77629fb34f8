"""`mode=agent`, against a stand-in runtime that keeps sessions."""

import re

import pytest

from harness.callers import ApiCaller, TemporaryChat, add_model, as_new_user
from harness.gateway import MARK
from harness.openwebui import NEWEST, Chat
from harness.provider import said
from harness.record import PIXEL
from harness.runtime import Runtime
from harness.workloads import Workload
from tests.chats import reply, system, talk, user

ANSWERS = [
    reply("Plain."),
    reply("First paragraph.\n\nSecond, with a list:\n\n- a < b\n- c & d\n\n"),
    reply("After thought.", reasoning_content="Let me see.\n\nYes."),
    reply("<think>In the open.</think>\n\nAfter tags."),
    reply("```py\nprint('é')\n```\n"),
]
UNSAVED = {
    "temporary chat": TemporaryChat,
    "API": ApiCaller,
    "streaming API": lambda host, model: ApiCaller(host, model, stream=True),
}


@pytest.fixture
def runtime(host):
    """Behind the model `runtime.model`. The site has a summarizer, which must stay idle."""
    with Runtime() as runtime:
        runtime.model = add_model(host, runtime.url)
        lines = f"{runtime.model}, piped: mode=agent"
        host.set_valves(summary_model="summarizer", model_settings=lines)
        yield runtime
        host.settle()
        assert not [request.refusal for request in runtime.chats if request.refusal]
        assert not host.gateway.summaries


class ChatWithUploads(Chat):
    def submit(self, **extra):
        """The web page lists a message's documents beside it, too."""
        files = self.body["user_message"].get("files", [])
        documents = [file for file in files if file["type"] != "image"]
        super().submit(files=documents, **extra)


def question(number):
    return f"MARK-{number:04} question"


def questions_in(runtime):
    """Those in the last request's session, each as often as it is there."""
    return [int(mark.removeprefix("MARK-")) for mark in MARK.findall(runtime.held)]


def ask(chat, *numbers, **extra):
    """Returns the id of the last reply."""
    for number in numbers:
        chat.start(question(number), **extra)
        chat.wait()
        chat.host.settle()
    return chat.tip


def regenerate(chat):
    chat.tip = f"{chat.tip}-again"
    chat.body["id"] = chat.tip
    chat.body["user_message"]["childrenIds"].append(chat.tip)
    chat.submit(model=chat.model)
    chat.host.settle()


def assert_seeded_once(chat, runtime, history):
    """The last request began a session with this history, and the next continues it."""
    seeded = runtime.session_id
    assert [request.body["user"] for request in runtime.chats].count(seeded) == 1
    assert questions_in(runtime) == history
    ask(chat, 99)
    assert runtime.session_id == seeded
    assert runtime.chats[-1].messages == [user(question(99))]


@pytest.mark.parametrize("route", ["connection", "pipe"])
def test_turn_six_holds_each_question_once(host, runtime, route):
    if route == "pipe":
        host.add_function(runtime.pipe, "piped")
        host.set_model("piped")
    runtime.script.extend(ANSWERS)
    chat = Chat(host, "piped" if route == "pipe" else runtime.model)
    ask(chat, *range(6))
    assert "Done." in chat.answer()
    assert questions_in(runtime) == list(range(6))
    assert [request.messages for request in runtime.chats] == [
        [user(question(number))] for number in range(6)
    ]


@pytest.mark.parametrize("kind", UNSAVED)
def test_a_caller_with_no_saved_chat_keeps_its_session_until_it_edits(
    host, runtime, kind
):
    caller, history = UNSAVED[kind](host, runtime.model), []
    for number, answer in enumerate([*ANSWERS, reply()]):
        runtime.script.append(answer)
        caller.send([*history, user(question(number))])
        history += [user(question(number)), reply(answer["content"])]
    assert questions_in(runtime) == list(range(6))
    assert len(runtime.sessions) == 1

    edited = [*history[:2], user(question(7))]
    caller.send(edited)
    assert (questions_in(runtime), len(runtime.sessions)) == ([0, 7], 2)
    caller.send([*edited, reply(), user(question(8))])
    assert (questions_in(runtime), len(runtime.sessions)) == ([0, 7, 8], 2)


def test_two_api_chats_that_open_alike_never_share_a_session(host, runtime):
    caller, opening = ApiCaller(host, runtime.model), user(question(0))
    runtime.script.extend([reply("One."), reply(), reply("Two.")])
    caller.send([opening])
    caller.send([opening, reply("One."), user(question(1))])
    caller.send([opening])
    second = runtime.session_id
    caller.send([opening, reply("One."), user(question(2))])
    assert runtime.session_id != second
    assert questions_in(runtime) == [0, 2]


def test_the_system_text_and_the_newest_files_arrive(host, runtime):
    def files(name):
        note = {"type": "text", "name": name, "content": f"The text of {name}."}
        return [note | {"context": "full"}, {"type": "image", "url": PIXEL}]

    host.set_model(runtime.model, builtin_tools=True, system="The model's rule.")
    chat = ChatWithUploads(host, runtime.model)
    for number, name in enumerate(["first.txt", "second.txt"]):
        chat.start(question(number), files(name), messages=[system("The chat's rule.")])
        host.settle()
        rules, message = runtime.chats[-1].messages
        assert "The model's rule." in said(rules)
        assert "The chat's rule." in said(rules)
        assert re.findall(r"The text of (\w+\.txt)", said(message)) == [name]
        assert [part["type"] for part in message["content"]].count("image_url") == 1
    ask(chat, 2)
    assert questions_in(runtime) == [0, 1, 2]
    assert len(runtime.sessions) == 1


def test_the_id_differs_by_user_and_chat_and_survives_a_restart(host, runtime):
    other = as_new_user(host)
    chats = [Chat(host, runtime.model), Chat(host, runtime.model)]
    for chat in chats:
        ask(chat, 0)
    # With no chat, only the user tells that the second does not go on from the first.
    ApiCaller(host, runtime.model).send([user(question(0))])
    body = {"model": runtime.model, "messages": [user(question(0)), reply(), user()]}
    other.post("/api/chat/completions", body)
    ids = list(runtime.sessions)
    assert len(ids) == 4
    assert all(re.fullmatch("owui-[0-9a-f]{32}", name) for name in ids)

    host.kill()
    host.start()
    for chat, name in zip(chats, ids):
        ask(chat, 1)
        assert (runtime.session_id, questions_in(runtime)) == (name, [0, 1])


def test_an_edited_question_begins_a_session_without_the_other_branch(host, runtime):
    chat = Chat(host, runtime.model)
    fork = ask(chat, 0)
    ask(chat, 1, 2)
    chat.tip = fork
    ask(chat, 3)
    assert_seeded_once(chat, runtime, [0, 3])


def test_a_regeneration_begins_a_session_without_the_first_answer(host, runtime):
    runtime.script.extend([reply("Kept."), reply("Discarded.")])
    chat = Chat(host, runtime.model)
    ask(chat, 0, 1)
    regenerate(chat)
    assert "Kept." in runtime.held
    assert "Discarded." not in runtime.held
    assert_seeded_once(chat, runtime, [0, 1])


def test_a_switch_of_branch_never_continues_the_other_branchs_session(host, runtime):
    chat = Chat(host, runtime.model)
    fork, middle, end = ask(chat, 0), ask(chat, 1), ask(chat, 2)
    own = runtime.session_id
    chat.tip = fork
    ask(chat, 3)

    chat.tip = end
    ask(chat, 4)
    assert (runtime.session_id, questions_in(runtime)) == (own, [0, 1, 2, 4])
    chat.tip = middle
    ask(chat, 5)
    assert_seeded_once(chat, runtime, [0, 1, 5])


def test_another_models_turn_begins_a_session_that_is_told_of_it(host, runtime):
    work = Workload().ask("").use(("read_file", {}, "A raw result. " * 400))
    host.set_tools(work.step(reply("The other model's answer.")))
    host.gateway.script.extend(work.turns[0][1])
    chat = Chat(host, runtime.model)
    ask(chat, 0)
    ask(chat, 1, model="chat")
    assert "A raw result." in host.gateway.chats[-1].text
    ask(chat, 2)
    assert "The other model's answer." in runtime.held
    assert "A raw result." not in runtime.held
    assert_seeded_once(chat, runtime, [0, 1, 2])


def test_an_answer_that_another_model_gave_again_begins_a_session(host, runtime):
    chat = Chat(host, runtime.model)
    ask(chat, 0)
    chat.model = "chat"
    regenerate(chat)  # in the very same words
    chat.model = runtime.model
    ask(chat, 1)
    assert_seeded_once(chat, runtime, [0, 1])


def test_an_edited_answer_begins_a_session(host, runtime):
    caller = TemporaryChat(host, runtime.model)
    caller.send([user(question(0))])
    caller.send([user(question(0)), reply("Corrected."), user(question(1))])
    assert len(runtime.sessions) == 2
    assert "Corrected." in runtime.held


@pytest.mark.on("0.11.4", NEWEST)
def test_a_seed_is_not_sent_again_after_a_call_to_the_hosts_tools(host, runtime):
    work = Workload().ask("").use(("read_file", {}, "A result.")).step(reply())
    host.set_tools(work)
    runtime.script.extend(work.turns[0][1])
    chat = Chat(host, runtime.model, talk(2))
    ask(chat, 2)
    assert "A result." in runtime.held
    assert questions_in(runtime).count(0) == 1
    ask(chat, 3)
    assert len(runtime.sessions) == 1
