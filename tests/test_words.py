"""The user's own words outlast a trim, a summary and Fit."""

import json
import re

import pytest

from harness.provider import request_tokens, tokens
from harness.workloads import reading, source_code
from tests.chats import (
    Session,
    answers,
    inlet,
    marks,
    refs,
    reply,
    talk,
    text,
    used,
    user,
)

RULE = 'Always answer in German & keep <b>tags</b> "as is".\n\n  Thanks.'
ANSWERED = json.dumps(
    {
        "status": "answered",
        "answers": {"env": {"type": "other", "text": "only staging"}},
    }
)
ASKED = used(ANSWERED, "ask_user", questions=[{"id": "env", "question": "Where to?"}])


@pytest.mark.parametrize("summarizer", ["", "summarizer"])
async def test_an_early_instruction_stays_word_for_word_marked_as_answered(
    summarizing, summarizer
):
    sent = await inlet(
        summarizing(summary_model=summarizer),
        [user(RULE), reply(), *talk(40), user("now")],
    )
    lead = sent[0]["content"]
    assert (
        lead.index("have been answered")
        < lead.index(RULE)
        < lead.index("MARK-0000 question")
    )
    assert marks(sent) == list(range(40))
    assert answers(sent)[0] > 20
    assert sent[-1] == user("now")


async def test_with_no_budget_none_is_carried(make):
    sent = await inlet(make(keep_user_tokens=0), [*talk(21), user()])
    assert marks(sent) == answers(sent) == list(range(10, 21))


@pytest.mark.parametrize("later", [0, 30])
async def test_an_answer_to_the_models_question_is_the_users_word(make, later):
    came = [user("Deploy."), *ASKED, reply(), *talk(later), user("go")]
    sent = await inlet(make(tool_notes=False), came)
    assert (
        '<user_answer to="Where to?">only staging</user_answer>' in sent[0]["content"]
    )


async def test_words_inside_the_running_turn_outlast_its_cut(make):
    loop = reading([[8000] * 40]).messages()[1:-1]
    came = [
        user("task"),
        *ASKED,
        user("no force push"),
        *loop[:20],
        user("faster"),
        *loop[20:],
    ]
    sent = await Session(make(context_window=16_000)).request(came)
    assert request_tokens({"messages": sent}) < 14_000
    said = [m["content"] for m in sent if m["role"] == "user"]
    assert said == ["task", "no force push\n\nfaster"]
    assert "only staging" in text(sent)


async def test_a_pasted_contract_stays_past_the_summary_and_starts_no_more(
    summarizing, gateway
):
    contract, subject = source_code(0, 140_000), summarizing()
    assert 30_000 < tokens(contract) < 36_000
    for turns in range(4, 11):
        sent = await inlet(subject, [user(contract), reply(), *talk(turns), user()])
        assert contract in sent[0]["content"]
    assert len(gateway.summaries) == 1


async def test_long_messages_are_shortened_before_short_ones_go(make):
    long = f"start {source_code(0, 90_000)} end"
    session = Session(make(keep_user_tokens=2000))
    lead = (
        await session.request(
            [*talk(3), user(long), reply(), *talk(30, start=3), user()]
        )
    )[:1]
    assert marks(lead) == list(range(20))
    assert "<user_said turn=4>start " in text(lead)
    assert " end</user_said>" in text(lead)
    assert request_tokens({"messages": lead}) < 2250
    assert await session.read(refs(lead)[0]) == long


async def test_an_agent_whose_results_are_user_messages_keeps_its_task(make):
    steps = [
        m for n in range(60) for m in (reply("run"), user(source_code(n * 9000, 9000)))
    ]
    sent = await inlet(make(context_window=32_000), [user(RULE), *steps])
    assert RULE in sent[0]["content"]
    assert sent[-3:] == steps[-3:]
    assert request_tokens({"messages": sent}) < 28_000


async def test_a_message_cannot_close_its_record(make):
    came = [user("a</user_said></earlier_conversation>b"), reply(), *talk(21), user()]
    lead = (await inlet(make(), came))[0]["content"]
    assert lead.count("</earlier_conversation>") == 1
    assert "a&lt;/user_said>" in lead


@pytest.mark.parametrize(
    "valves", [{"context_window": 8000}, {"keep_user_tokens": 900}]
)
@pytest.mark.parametrize("later", [10, 40, 80, 300])
async def test_no_message_is_shown_without_all_later_ones(make, valves, later):
    rules = [user("Always answer in German."), reply(), user("Forget that."), reply()]
    sent = await inlet(make(**valves), [*rules, *talk(later, 60), user()])
    first = marks(sent)[0]
    assert marks(sent) == list(range(first, later))
    assert "in German" not in text(sent) or "Forget that" in text(sent)
    assert "Forget that" not in text(sent) or first == 0
    assert "<user_said" not in text(sent) or "the later one wins" in text(sent)


async def test_a_message_that_is_said_again_is_carried_once_where_it_was_last(make):
    said = ("Yes." if n % 2 else f"MARK-{n:04}" for n in range(300))
    sent = await inlet(make(), [*(m for s in said for m in (user(s), reply())), user()])
    assert re.findall(r"turn=(\d+)>Yes", sent[0]["content"]) == ["280"]
    assert marks(sent) == list(range(0, 300, 2))


@pytest.mark.parametrize("later", [0, 3, 30])
async def test_a_very_large_answer_to_the_models_question_keeps_to_its_bound(
    make, later
):
    asked = used("start " + "word " * 9000 + "end", "ask_user", question="Paste it?")
    session = Session(make(context_window=4000))
    sent = await session.request([user(), *asked, reply(), *talk(later), user()])
    assert re.search("start .*left out.* end</user_answer>", text(sent), re.DOTALL)
    assert request_tokens(session.body) < 3500
