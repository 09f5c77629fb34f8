"""What the model still needs stays: the user's words, and small tool traffic."""

import json

import pytest

from harness.openwebui import NEWEST, WITH_REQUEST_HOOK, Chat
from harness.provider import said, tokens
from harness.workloads import Workload, call, is_whole, play, reading, source_code
from tests.chats import reply, talk, user

QUESTION = {
    "id": "env",
    "header": "Target",
    "question": "Where should I deploy?",
    "options": [
        {"label": "Everywhere", "description": "All at once."},
        {"label": "Production", "description": "Live only."},
    ],
}


@pytest.mark.parametrize("summary_model", ["", "summarizer"])
def test_a_rule_stays_word_for_word_when_its_turn_has_gone(host, summary_model):
    host.set_valves(summary_model=summary_model)
    rule = [user("Always answer in German."), reply("Verstanden.")]
    request = Chat(host, history=rule + talk(21)).send("Go on.")
    assert "Verstanden." not in request.text
    assert "Always answer in German." in said(request.messages[0])


@pytest.mark.on("0.9.1", NEWEST)
def test_an_agent_whose_results_are_user_messages_keeps_its_task(host, gateway):
    host.set_valves()
    messages = [user("Fix the failing test in cart.py.")]
    for step in range(22):
        messages += [reply(f"step {step}."), user(source_code(step * 9000, 9000))]
    host.post("/api/chat/completions", {"model": "chat", "messages": messages})
    (request,) = gateway.chats
    assert reply("step 0.") not in request.messages
    assert "Fix the failing test in cart.py." in said(request.messages[0])


@pytest.mark.on(*WITH_REQUEST_HOOK)
def test_an_answer_to_ask_user_stays_as_the_users_words(host, gateway):
    host.set_model("chat", builtin_tools=True)
    gateway.script.append(reply("", call("ask_user", {"questions": [QUESTION]}, "c")))
    chat = Chat(host)
    chat.send("Deploy it.")
    typed = {"env": {"type": "other", "text": "only staging"}}
    chat.resolve("c", "answer", answers=typed)
    assert "only staging" in chat.send("go").text

    record = '<user_answer to="Where should I deploy?">only staging</user_answer>'
    host.set_valves(keep_tool_tokens=0)
    assert record in said(chat.send("go").messages[0])
    host.set_valves(
        summary_model="summarizer", compress_trigger_turns=2, freeze_turns=1
    )
    lead = said(chat.send("go").messages[0]).partition("</earlier_conversation>")[0]
    assert "SUMMARY-1" in lead
    assert record in lead


def test_small_results_stay_as_real_calls(host, gateway):
    hits = [{"url": f"https://example.com/{n}", "title": f"Hit {n}"} for n in range(5)]
    plan = [{"id": n, "step": f"Step {n} of the move"} for n in range(5)]
    work = Workload().ask("Search.").use(("search", {}, json.dumps(hits))).say("Five.")
    work.ask("Plan.").use(("plan", {}, json.dumps(plan))).say("Planned.")
    assert is_whole(play(host, work.ask("The third one, and continue.").say("Yes.")))
    results = [said(m) for m in gateway.chats[-1].messages if m["role"] == "tool"]
    assert results == work.results
    assert "<tools_run" not in gateway.chats[-1].text


def test_a_pasted_contract_outlives_the_summary_of_its_turn(host):
    contract = " ".join(f"Clause {n}: the tenant pays on time." for n in range(3000))
    assert 30_000 < tokens(contract) < 36_000
    history = [user(contract), reply("Received."), *talk(11)]
    request = Chat(host, history=history).send("And clause 1500?")
    assert "SUMMARY" in request.text
    assert "Received." not in request.text
    assert contract in request.text


@pytest.mark.on("0.11.0", NEWEST)
def test_claude_reads_a_history_with_kept_calls_from_its_cache(host, gateway):
    host.set_model("claude-chat")
    chat = Chat(host, "claude-chat", talk(2, 4000, start=100))
    assert is_whole(play(host, reading([[600]] * 6), chat))
    opening = gateway.chats[-2]
    assert [message["role"] for message in opening.messages].count("tool") == 5
    for request in gateway.chats[1:]:
        assert request.billed < request.tokens / 4
