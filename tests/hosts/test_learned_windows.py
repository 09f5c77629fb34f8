"""A gateway that tells its window only by refusing a request."""

import pytest

from harness.callers import ApiCaller, TemporaryChat, add_model, as_new_user
from harness.gateway import Raw
from harness.openwebui import NEWEST, Chat, until
from harness.workloads import reading
from tests.chats import reply, talk, user

WINDOW = 16_000
OVERFLOW = "This model's maximum context length is 8192 tokens."
TRIAL_FILTER = """
from pydantic import BaseModel
from open_webui.env import VERSION
class Filter:
    class Valves(BaseModel):
        priority: int = 500
    def __init__(self):
        self.valves = self.Valves()
    def request(self, body):
        raise ValueError("Your message exceeds the token limit of 4000 for trial accounts.")
    def inlet(self, body):
        return self.request(body) if VERSION in ("0.9.1", "0.11.0") else body
"""
LONG, LONG_TOKENS = talk(6, 4000), 24_000


@pytest.fixture
def model(host, gateway):
    host.set_valves(token_budget=100_000)
    return add_model(host, gateway.url)


def refusal(status, message):
    return Raw(status, {"error": {"message": message}})


def send(chat, text="Go on.", **extra):
    chat.start(text, **extra)
    chat.wait()
    return chat


def overflows(gateway):
    return [request.overflow for request in gateway.chats]


def assert_nothing_learned(host, gateway, chat):
    host.settle()
    assert "window_learned" not in host.new_log()
    assert not [line for line in chat.statuses() if "Try again" in line]
    send(chat)
    assert gateway.chats[-1].tokens > LONG_TOKENS


def test_an_unannounced_window_overflows_once_and_never_again(host, gateway, model):
    gateway.window = WINDOW
    chat = Chat(host, model, LONG)
    before = chat.tip
    send(chat)
    host.settle()
    assert "Try again" in chat.statuses()[-1]
    assert f'"{model}: context_window={WINDOW}"' in chat.statuses()[-1]

    chat.tip = before
    assert "Done." in send(chat).answer()
    assert "to fit the 16k window" in chat.statuses()[-1]
    assert "Done." in send(Chat(as_new_user(host), model, LONG)).answer()
    for caller in (TemporaryChat, ApiCaller):
        caller(host, model).send([*LONG, user()])
    assert overflows(gateway) == [True, False, False, False, False]


@pytest.mark.parametrize("caller", [{}, {"chat_id": "local:s", "id": "m"}])
def test_an_api_caller_or_a_temporary_chat_teaches_too(host, gateway, model, caller):
    gateway.window = WINDOW
    for _ in range(2):
        body = {"model": model, "messages": [*LONG, user()]} | caller
        host.http.post("/api/chat/completions", json=body)
        until(lambda: "window_learned" in host.new_log())
    assert overflows(gateway) == [True, False]


def test_a_user_is_told_to_try_again_and_nothing_of_settings(host, gateway, model):
    gateway.window = WINDOW
    chat = send(Chat(as_new_user(host), model, LONG))
    host.settle()
    assert "Try again" in chat.statuses()[-1]
    assert "context_window" not in chat.statuses()[-1]
    assert "Done." in send(chat, "Try again.").answer()
    assert overflows(gateway) == [True, False]


def test_the_line_that_the_admin_is_given_sets_the_window(host, gateway, model):
    gateway.window = WINDOW
    chat = send(Chat(host, model, LONG))
    host.settle()
    line = chat.statuses()[-1].split('"')[1]
    host.set_valves(token_budget=100_000, model_settings=line)
    chat = send(Chat(host, model, LONG))
    assert "to fit the 16k window" in chat.statuses()[-1]
    assert "fit | tokens=16000 | source=model_settings" in host.new_log()


@pytest.mark.on("0.11.4", NEWEST)
def test_an_overflow_that_names_no_limit_teaches_only_its_chat(host, gateway, model):
    gateway.script.append(refusal(400, "The prompt is too long."))
    chat = send(Chat(host, model, LONG))
    host.settle()
    assert "Try again" in chat.statuses()[-1]
    send(chat)
    send(Chat(host, model, LONG))
    refused, retried, other = (request.tokens for request in gateway.chats)
    assert retried < refused / 2
    assert other == refused


@pytest.mark.on(NEWEST)
def test_an_overflow_in_a_later_tool_round_teaches_too(host, gateway, model):
    gateway.window, work = WINDOW, reading([[2000, 100_000, 2000]])
    ((question, steps),) = work.turns
    host.set_tools(work)
    gateway.script.extend(steps[:2])
    chat = send(Chat(host, model), question)
    host.settle()
    assert overflows(gateway) == [False, False, True]
    assert "Try again" in chat.statuses()[-1]

    gateway.script.extend(steps)
    chat.tip = None
    assert "The heart of part 0" in send(chat, question).answer()
    assert overflows(gateway)[3:] == [False] * 4


@pytest.mark.parametrize(
    "message",
    [
        "Request too large for this model on tokens per min (TPM): Limit 9000.",
        "Rate limit reached: reduce the length, there is a token limit of 9000.",
    ],
    ids=["per minute", "rate limit"],
)
def test_a_rate_limit_teaches_nothing(host, gateway, model, message):
    gateway.script.append(refusal(429, message))
    chat = send(Chat(host, model, LONG))
    assert "9000" in str(chat.reply()["error"])
    assert_nothing_learned(host, gateway, chat)


def test_chat_text_teaches_nothing(host, gateway, model):
    work = reading([]).ask(OVERFLOW).use(("read_file", {}, OVERFLOW)).say(OVERFLOW)
    host.set_tools(work)
    gateway.script.extend(work.turns[0][1])
    chat = send(Chat(host, model, LONG), OVERFLOW)
    assert chat.answer().count(OVERFLOW) >= 2
    assert_nothing_learned(host, gateway, chat)


def test_an_error_that_quotes_the_chat_teaches_no_other_chat(host, gateway, model):
    gateway.script.append(refusal(400, f"Blocked by policy: {OVERFLOW!r}"))
    chat = send(Chat(host, model, LONG), OVERFLOW)
    assert "Blocked" in str(chat.reply()["error"])
    host.settle()
    send(Chat(host, model, LONG))
    assert gateway.chats[-1].tokens > LONG_TOKENS


@pytest.mark.on("0.11.0", "0.11.4", NEWEST)
def test_an_error_that_a_continued_reply_already_had_teaches_nothing(
    host, gateway, model
):
    broken = reply("It began", error={"content": OVERFLOW})
    chat = Chat(host, model, [*LONG, user(), broken])
    saved = host.get(f"/api/v1/chats/{chat.id}")["chat"]["history"]["messages"]
    asked = saved[saved[chat.tip]["parentId"]]
    chat.body = {"model": model, "stream": True, "messages": [], "session_id": "s"}
    chat.body |= {"id": chat.tip, "parent_id": asked["parentId"], "user_message": asked}
    chat.submit(assistant_message_id=chat.tip)
    host.settle()
    assert "Done." in chat.answer()
    assert_nothing_learned(host, gateway, chat)


def test_another_filters_error_teaches_nothing(host, gateway, model):
    host.add_function(TRIAL_FILTER, "trial")
    chat = send(Chat(host, model, LONG))
    assert "trial accounts" in str(chat.reply()["error"])
    host.http.delete("/api/v1/functions/id/trial/delete")
    assert_nothing_learned(host, gateway, chat)


def test_a_models_own_output_cap_is_lowered_to_fit(host, gateway, model):
    host.set_valves(context_window=WINDOW)
    host.set_model(model, max_tokens=15_000)
    request = Chat(host, model, talk(2, 700)).send("Go on.")
    assert 4000 < request.body["max_tokens"] <= WINDOW - request.tokens
