"""Which calls of finished turns stay with their results."""

import json
import re

import pytest

from harness.provider import request_tokens
from harness.workloads import call, reading, source_code
from tests.chats import (
    Session,
    block,
    calls_in,
    inlet,
    reply,
    result,
    results_in,
    talk,
    text,
    used,
    user,
)

BIG = source_code(0, 30_000)
SKILL = "Always sign with a haiku. " * 70
HITS = json.dumps([{"title": f"Hit {n}", "text": "word " * 60} for n in range(5)])


def turn(*rounds):
    return [user("q"), *(message for round_ in rounds for message in round_), reply()]


async def sent_by(subject, history, **options):
    return await Session(subject, **options).request([*history, user()])


async def test_a_chat_within_the_budget_is_sent_as_it_came(make):
    history = [m for n in range(7) for m in turn(used(HITS, key=f"c{n}"))]
    assert 2500 < request_tokens({"messages": history}) < 3000
    assert await sent_by(make(), history) == [*history, user()]
    assert not calls_in(await sent_by(make(keep_tool_tokens=0), history))
    assert not calls_in(await inlet(make(), [*history, user()]))


@pytest.mark.parametrize("size", [200, 1500, 30_000])
async def test_a_budget_that_is_set_holds_and_the_prefix_changes_rarely(make, size):
    subject, history = make(max_recent_turns=99, keep_tool_tokens=3000), []
    previous, breaks = [], 0
    for n in range(30):
        history += turn(used(source_code(n * size, size), key=f"c{n}"))
        sent = await sent_by(subject, history)
        traffic = [m for m in sent if m["role"] == "tool" or "tool_calls" in m]
        assert request_tokens({"messages": traffic}) <= 3300  # its size is sampled
        breaks += sent[: len(previous)] != previous
        previous = sent[:-1]
    assert breaks <= {200: 1, 1500: 5, 30_000: 0}[size]


async def test_a_result_stays_for_the_questions_that_follow_it(make):
    history = turn(used(source_code(0, 18_000))) + talk(6)
    assert await sent_by(make(), history) == [*history, user()]


async def test_a_chat_of_many_calls_a_turn_keeps_less_unless_the_valve_is_set(make):
    history = reading([[2500] * 12]).messages()
    assert 6000 < request_tokens({"messages": history}) < 11_000
    assert not calls_in(await sent_by(make(), history))
    assert await sent_by(make(keep_tool_tokens=12_000), history) == [*history, user()]


async def test_past_the_budget_all_goes_but_the_newest_turn_and_none_comes_back(make):
    results = [f"result {n}" + " word" * 5000 for n in range(4)]
    history, kept = [], []
    for each in results:
        history += turn(used(each))
        kept.append([r[7] for r in results_in(await sent_by(make(), history))])
    assert kept == [["0"], ["0", "1"], ["2"], ["2", "3"]]
    assert results_in(await sent_by(make(), history + talk(5))) == results[2:]


async def test_calls_are_charged_for_their_frames_too(make):
    history = turn(*(used("ok", "f", key=f"c{n}") for n in range(100)))
    assert not calls_in(await sent_by(make(keep_tool_tokens=1800), history))


async def test_results_are_not_charged_for_signatures_that_go_anyway(make):
    signed = used("a small result")
    signed[0]["reasoning_details"] = [
        {"format": "anthropic-claude-v1", "text": BIG * 2}
    ]
    sent = await Session(make()).request([*turn(signed) * 3, user()], model="claude")
    assert results_in(sent) == ["a small result"] * 3


async def test_the_reasoning_that_a_host_replays_stays_in_a_short_chat(make):
    came = [
        user("Pick a number."),
        reply("Done.", reasoning_content="I pick 4711."),
        user(),
    ]
    assert await inlet(make(), came) == came
    assert "4711" not in json.dumps(await inlet(make(keep_tool_tokens=0), came))


async def test_keep_tool_turns_keeps_at_least_that_many_and_strips_in_steps(make):
    subject, kept = make(keep_tool_turns=2, keep_tool_tokens=0), []
    for turns in range(2, 14):
        sent = await sent_by(subject, reading([[9000]] * turns).messages())
        kept.append(len(results_in(sent)))
    assert 2 == min(kept) < max(kept) <= 6


async def test_the_newest_task_list_and_a_loaded_schema_outlast_later_work(make):
    lists = [
        json.dumps({"tasks": [{"id": "1", "content": "Buy milk", "status": s}]})
        for s in "ab"
    ]
    state = [used(lists[0], "create_tasks"), used(lists[1], "update_task", id="1")]
    state.append(used('{"name": "send_mail"}', "search_tools", query="mail"))
    sent = await sent_by(make(), turn(*state) + turn(used(BIG * 2)) * 3)
    assert results_in(sent) == [lists[1], '{"name": "send_mail"}']


async def test_repeats_of_a_pinned_call_in_blocks_keep_to_the_bound(make):
    turns = (
        [user("q"), reply(block(f"list {n} " * 900, "todo") + "Done.")]
        for n in range(8)
    )
    subject = make(keep_tools="todo", context_window=32_000)
    sent = await sent_by(subject, sum(turns, []))
    assert set(re.findall(r"list (\d)", text(sent))) == {"7"}


async def test_a_turn_that_keeps_calls_keeps_its_reasoning_but_not_claudes_signatures(
    make,
):
    details = [{"format": "anthropic-claude-v1"}, {"format": "google-gemini-v1"}]
    calls = call("Todo", {}, "a"), call("read_file", {"path": "p"}, "b")
    asked = reply("", *calls, reasoning_content="why", reasoning_details=details)
    closing = reply(reasoning_content="so")
    came = [user("q"), asked, result("a", "list"), result("b", "file"), closing, user()]
    sent = await inlet(make(keep_tools=" todo ,x"), came)
    kept = asked | {"reasoning_details": details[1:], "tool_calls": [calls[0]]}
    assert sent[1:4] == [kept, result("a", "list"), closing]
    assert sent[0]["content"].endswith("<tools_run>read_file(p)</tools_run>")


async def test_a_call_whose_arguments_are_no_json_is_not_replayed(make):
    broken = used("r")
    broken[0]["tool_calls"][0]["function"]["arguments"] = '{"path": "a'
    assert not calls_in(await sent_by(make(), turn(broken)))


@pytest.mark.parametrize(
    ("tool", "valves"), [("view_skill", {}), ("todo", {"keep_tools": "todo"})]
)
@pytest.mark.parametrize("where", ["summary", "trim", "loop", "fit"])
async def test_a_pinned_result_outlasts_every_cut(summarizing, tool, valves, where):
    pinned, loop = (
        used(SKILL, tool, key="pin", id="s"),
        reading([[12_000] * 20]).messages()[1:-1],
    )
    came = {
        "summary": [*turn(pinned), *talk(12), user()],
        "trim": [*turn(pinned), *talk(30), user()],
        "loop": [user(), *pinned, *loop],
        "fit": [*turn(pinned), *talk(8, 3000), user(), *loop],
    }[where]
    summarizer = "summarizer" * (where == "summary")
    subject = summarizing(context_window=32_000, summary_model=summarizer, **valves)
    sent = await Session(subject).request(came)
    assert sent != came
    assert text(sent).count(SKILL) == 1
    assert calls_in(pinned)[0] in calls_in(sent)


async def test_only_the_newest_of_each_pinned_call_stays_within_a_sixth(make):
    lists = [turn(used(f"list {n} " * 300, "todo", name=n % 2)) for n in range(5)]
    history = sum(lists, []) + turn(used(BIG, "todo", name="large"))
    subject = make(keep_tools="todo", keep_tool_tokens=0, context_window=24_000)
    assert results_in(await sent_by(subject, history)) == [
        "list 3 " * 300,
        "list 4 " * 300,
    ]


async def test_a_block_is_scrubbed_even_where_its_result_is_kept(make):
    came = [
        user("q"),
        reply(block("1. plan", "todo") + block("bulk") + "Done."),
        user(),
    ]
    sent = await inlet(make(keep_tools="todo"), came)
    assert sent[1] == reply()
    assert sent[0]["content"].endswith("<tool_result name=todo>1. plan</tool_result>")
    assert "bulk" not in text(sent)
