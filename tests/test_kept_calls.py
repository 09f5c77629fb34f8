"""Which calls of finished turns stay with their results."""

import json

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


def edit(number, lines=20):
    new = f"def written_{number}():\n" + "    pass\n" * lines
    return used("ok", "change", key=f"e{number}", file="a.py", text=new)


async def sent_by(subject, history, **options):
    return await Session(subject, **options).request([*history, user()])


async def test_a_chat_within_the_budget_is_sent_as_it_came(make):
    history = [m for n in range(7) for m in turn(used(HITS, key=f"c{n}"))]
    assert 2500 < request_tokens({"messages": history}) < 3000
    assert await sent_by(make(), history) == [*history, user()]
    assert not calls_in(await sent_by(make(keep_tool_tokens=0), history))
    assert not calls_in(await inlet(make(), [*history, user()]))


async def test_a_small_result_stays_after_and_beside_large_ones(make):
    history = turn(used(BIG)) + turn(used(HITS), used(BIG)) + turn(used("the plan"))
    assert results_in(await sent_by(make(), history)) == [HITS, "the plan"]


async def test_of_much_work_the_models_newest_writing_stays(make):
    reads = [used(source_code(n * 3000, 3000), path=f"{n}.py") for n in range(6)]
    failed = [edit(9)[0], result("e9", "Error: no such file")]
    history = turn(edit(1, 150), *reads, edit(2, 150), edit(3), failed) + turn(*reads)
    assert calls_in(await sent_by(make(), history)) == calls_in(edit(2, 150) + edit(3))


@pytest.mark.parametrize("size", [200, 1500, 30_000])
async def test_the_budget_holds_and_the_prefix_changes_rarely(make, size):
    subject, history, previous, breaks = make(max_recent_turns=99), [], [], 0
    for n in range(30):
        history += turn(used(source_code(n * size, size), key=f"c{n}"))
        sent = await sent_by(subject, history)
        traffic = [m for m in sent if m["role"] == "tool" or "tool_calls" in m]
        assert request_tokens({"messages": traffic}) <= 3000
        breaks += sent[: len(previous)] != previous
        previous = sent[:-1]
    assert breaks <= {200: 1, 1500: 5, 30_000: 0}[size]


async def test_keep_tool_turns_keeps_at_least_that_many_and_strips_in_steps(make):
    subject, kept = make(keep_tool_turns=1, keep_tool_tokens=0), []
    for turns in range(1, 7):
        sent = await sent_by(subject, reading([[9000]] * turns).messages())
        kept.append(len(results_in(sent)))
    assert kept == [1, 2, 1, 2, 1, 2]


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
