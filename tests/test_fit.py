import base64
import json
import random
import re

import pytest

from harness.provider import request_tokens
from harness.workloads import call, reading, source_code
from tests.chats import (
    IMAGE,
    TOOL_IMAGES,
    TOOLS,
    Session,
    answers,
    calls_in,
    inlet,
    marks,
    refs,
    reply,
    result,
    system,
    talk,
    text,
    used,
    user,
)

HUGE = source_code(0, 700_000)
PARALLEL = [
    reply("", *(call("read_file", {"n": n}, f"p{n}") for n in range(40))),
    *(result(f"p{n}", source_code(n * 20_000, 20_000)) for n in range(40)),
]
CASES = {
    "200 calls": reading([[8000] * 200]).messages()[1:-1],
    "one huge result": used(HUGE),
    "a huge Chinese result": used("这是一个很长的结果，包含许多文字。" * 40_000),
    "parallel results": PARALLEL,
    "huge arguments": used("ok", "write", content=HUGE),
    "many large arguments": [
        m for n in range(60) for m in used("ok", key=f"w{n}", content=HUGE[:12_000])
    ],
    "many images": [
        m for n in range(100) for m in [*used("shot", key=f"s{n}"), TOOL_IMAGES]
    ],
    "a huge continued reply": [reply(HUGE)],
}


@pytest.mark.parametrize("window", [8000, 128_000])
@pytest.mark.parametrize("case", CASES)
async def test_a_running_turn_of_any_shape_fits(make, case, window):
    session = Session(make(context_window=window))
    sent = await session.request([system(), *talk(2), user("now"), *CASES[case]])
    images = json.dumps(sent).count('"type": "image_url"')
    assert request_tokens(session.body) + 1600 * images < window * 0.88
    assert sent[:5] == [system(), *talk(2)]
    assert sent[5]["content"].startswith("now")
    assert all(made in calls_in(CASES[case]) for made in calls_in(sent))
    assert refs(sent)
    for ref in refs(sent)[:5]:
        assert re.search("; characters 0-|^data:image", await session.recall(ref=ref))


async def test_a_request_that_fits_is_not_touched(make):
    came = [system(), *talk(3), user(), *used(source_code(0, 400_000))]
    assert 85_000 < request_tokens({"messages": came}) < 105_000
    assert await inlet(make(), came) == came


async def test_a_huge_result_keeps_its_head_and_tail_and_the_marker_reads_the_middle(
    make,
):
    session = Session(make(context_window=16_000))
    cut = (await session.request([user(), *used(HUGE)]))[-1]["content"]
    head, rest = re.split(r"\n\[\d+ characters left out.*\]\n", cut)
    assert HUGE.startswith(head)
    assert HUGE.endswith(rest)
    assert await session.read(refs([user(cut)])[0]) == HUGE


@pytest.mark.parametrize(("window", "most_steps"), [(128_000, 7), (32_000, 50)])
async def test_later_rounds_repeat_a_cut_exactly(make, window, most_steps):
    session, loop = (
        Session(make(context_window=window)),
        reading([[8000] * 200]).messages()[:-1],
    )
    previous, steps = [], 0
    for end in range(1, len(loop) + 1, 2):
        sent = await session.request([*talk(3), *loop[:end]])
        assert sent[-1]["content"].endswith(loop[end - 1]["content"])
        steps += sent[: len(previous)] != previous
        previous = sent
    assert 0 < steps <= most_steps
    assert len(session.statuses) == 1


async def test_a_loop_that_was_rewritten_is_cut_like_a_new_one(make):
    earlier, later = (reading([[n] * 60]).messages()[:-1] for n in (8000, 3000))
    session, new = (Session(make(context_window=32_000)) for _ in range(2))
    await session.request(earlier)
    assert await session.request(later) == await new.request(later)


async def test_the_newest_result_stays_whole_where_the_host_merges_rounds(make):
    session, loop = (
        Session(make(context_window=16_000)),
        reading([[8000] * 120]).messages()[1:-1],
    )
    for end in range(2, len(loop) + 1, 2):
        merged = [user(), reply("", *calls_in(loop[:end])), *loop[1:end:2]]
        sent = await session.request(merged)
        assert sent[-1]["content"].endswith(merged[-1]["content"])
        assert request_tokens(session.body) < 14_000


async def test_a_parallel_round_is_not_split_where_an_id_is_used_again(make):
    session, loop = Session(make(context_window=16_000)), [user()]
    both = reply("", call("f", {}, "0"), call("g", {}, "1"))
    parallel = [both, result("0", "a"), result("1", "b")]
    for round_ in (used(HUGE, key="0"), parallel):
        loop += round_
        sent = await session.request(loop)
    assert sent[-3:] == parallel


@pytest.mark.parametrize("window", [8000, 16_000, 128_000])
async def test_the_newest_screenshot_stays_when_a_turns_images_overflow(make, window):
    shots = [{"type": "image_url", "image_url": {"url": f"{n}"}} for n in range(90)]
    loop = [m for n in range(90) for m in used("shot", key=f"s{n}")]
    gathered = user([TOOL_IMAGES["content"][0], *shots])
    sent = await inlet(make(context_window=window), [user(), *loop, gathered])
    _, *kept, note = sent[-1]["content"]
    assert "left out" in note["text"]
    assert kept == shots[-len(kept) :]
    assert 0 < 1600 * len(kept) < window * 0.6


async def test_old_history_goes_before_the_running_turns_results(make):
    loop = [user("now"), *used("word " * 5000)]
    sent = await inlet(make(context_window=16_000), [*talk(10, 1000), *loop])
    assert sent[-3:] == loop
    assert 0 < answers(sent)[0] < answers(sent)[-1] == 9
    assert marks(sent) == list(range(10))
    assert "left out" in sent[0]["content"]


async def test_history_is_dropped_in_steps_as_a_chat_grows(make):
    subject = make(context_window=8000, max_recent_turns=100)
    firsts = [
        answers(await inlet(subject, [*talk(n, 400), user()]))[0] for n in range(1, 41)
    ]
    assert firsts == sorted(firsts)
    assert 1 < len(set(firsts)) <= 8


async def test_a_huge_result_keeps_its_ends_through_the_next_small_rounds(make):
    loop = [user(), *used(HUGE), *used("ok", key="c2"), *used("ok", key="c3")]
    sent = await inlet(make(context_window=32_000), loop)
    assert sent[2]["content"].startswith(HUGE[:9000])
    assert sent[2]["content"].endswith(HUGE[-4000:])
    assert sent[3:] == loop[3:]


async def test_a_huge_old_question_loses_its_middle_not_its_neighbours(make):
    sent = await inlet(
        make(),
        [*talk(2), user(f"start {HUGE} end"), reply(), *talk(1, start=2), user()],
    )
    assert marks(sent) == [0, 1, 2]
    assert sent[4]["content"].startswith("start")
    assert sent[4]["content"].endswith("end")
    assert "ref=" not in sent[4]["content"].partition("left out to fit")[2][:40]


async def test_the_bulk_in_the_newest_finished_turn_is_counted_and_stored_usage_is_not(
    make,
):
    heavy = reading([[130_000] * 34]).messages()
    assert (
        request_tokens(
            {"messages": await inlet(make(keep_tool_turns=1), [*heavy, user()])}
        )
        < 110_000
    )
    came = [user(), reply(usage={"input_tokens": 10**7}), user()]
    assert await inlet(make(), came) == [user(), reply(), user()]


async def test_an_image_is_not_counted_as_text(make):
    came = [*talk(2), user([{"type": "text", "text": "look"}, IMAGE])]
    assert await inlet(make(context_window=8000), came) == came


@pytest.mark.parametrize(
    ("body", "metadata", "model"),
    [
        (
            {
                "tools": [
                    *TOOLS,
                    {"function": {"name": "x", "description": "word " * 15_000}},
                ]
            },
            {},
            {},
        ),
        ({"max_tokens": 16_000}, {}, {}),
        ({}, {"base_system_prompt": "word " * 15_000}, {}),
        ({}, {}, {"info": {"params": {"system": "word " * 15_000}}}),
        ({"model": "claude-opus-4-7"}, {}, {}),
    ],
)
async def test_tools_reply_room_the_models_prompt_and_its_tokenizer_are_counted(
    make, body, metadata, model
):
    came, subject = [*talk(20, 1000), user()], make(context_window=32_000)
    assert await Session(subject).request(came) == came
    assert (
        answers(await Session(subject, model=model, **metadata).request(came, **body))[
            0
        ]
        > 0
    )


@pytest.mark.parametrize(
    ("model", "signed"),
    [
        ("claude-sonnet-4-5", True),
        ("claude-4.7-opus", True),
        ("claude-3-7-sonnet-20250219", True),
        ("gemini-3", True),
        ("claude-opus-5-5", False),
        ("claude-mythos-5-1", False),
        ("~anthropic/claude-opus-latest", False),
    ],
)
async def test_the_open_round_keeps_the_reasoning_that_its_provider_needs(
    make, model, signed
):
    details = [{"format": "anthropic-claude-v1", "signature": "s"}]
    loop = reading([[8000] * 60]).messages()[:-1]
    loop[1::2] = [
        m | {"reasoning_details": details, "reasoning_content": "why"}
        for m in loop[1::2]
    ]
    sent = await inlet(make(context_window=16_000), loop, model)
    for kept, came in ((sent[1], loop[1]), (sent[-2], loop[-2])):
        assert kept == {
            key: came[key] for key in came if signed or key != "reasoning_details"
        }


async def test_a_message_too_large_by_itself_is_sent_whole_and_the_user_is_told(make):
    session = Session(make(context_window=8000, show_status=False))
    sent = await session.request([system(), *talk(3), user(HUGE)])
    assert (sent[0], sent[-1]) == (system(), user(HUGE))
    assert session.statuses == ["Too large for the 8.0k window: shorten your message."]


async def test_a_message_that_nearly_fills_the_window_keeps_the_last_exchange(make):
    question = user("word " * 7000)
    sent = await inlet(make(context_window=8000), [*talk(3, 500), question])
    assert sent[-2:] == [talk(3, 500)[-1], question]
    assert request_tokens({"messages": sent}) < 7900


async def test_claudes_signatures_go_when_a_summary_is_swapped_in_and_not_before(
    summarizing,
):
    signed = used("r")
    signed[0]["reasoning_details"] = [
        {"format": "anthropic-claude-v1", "signature": "s"}
    ]
    session = Session(summarizing(context_window=32_000))
    first = await session.request([*talk(6, 1000), user()], model="claude-opus-5-5")
    assert signed[0] in await session.request(
        [*first, *signed], model="claude-opus-5-5"
    )
    sent = await session.request(
        [*first, *signed, *used("word " * 15_000)], model="claude-opus-5-5"
    )
    assert "SUMMARY" in text(sent)
    assert "signature" not in json.dumps(sent)


@pytest.mark.parametrize(
    ("window", "fixed", "body"),
    [
        (128_000, 116_000, {}),
        (8000, 6500, {}),
        (128_000, 59_000, {"max_tokens": 64_000}),
    ],
)
async def test_a_crowded_request_that_fits_is_not_made_worse(
    summarizing, gateway, window, fixed, body
):
    came = [system("word " * fixed), *talk(3, 50), user(), *used("fresh " * 300)]
    session = Session(summarizing(context_window=window))
    assert await session.request(came, **body) == came
    await session.end()
    assert not gateway.summaries
    assert not session.statuses


@pytest.mark.parametrize("cap", ["max_tokens", "max_completion_tokens"])
async def test_the_output_cap_is_lowered_to_what_is_left(make, cap):
    session = Session(make(context_window=128_000))
    await session.request([system("word " * 70_000), user()], **{cap: 64_000})
    assert 40_000 < session.body[cap] <= 128_000 - request_tokens(session.body)
    await (session := Session(make())).request([user()], **{cap: 64_000})
    assert session.body[cap] == 64_000


@pytest.mark.parametrize("characters", [90_000, 400_000])
async def test_the_error_of_a_call_with_huge_arguments_reaches_the_model(
    make, characters
):
    failed = used(
        "Error: permission denied", "write_file", path="a", text=HUGE[:characters]
    )
    session = Session(make(context_window=32_000))
    sent = await session.request([*talk(3, 2000), user(), *used("r" * 9000), *failed])
    assert "Error: permission denied" in sent[-1]["content"]
    assert request_tokens(session.body) < 28_500


async def test_the_last_turns_kept_calls_go_before_its_words(make):
    last = [user("Why?"), *used(HUGE), reply("Because.")]
    sent = await inlet(
        make(context_window=16_000, keep_tool_turns=1), [*talk(2), *last, user()]
    )
    assert sent[:4] + sent[5:] == [*talk(2), reply("Because."), user()]
    assert sent[4]["content"].startswith("Why?")


async def test_loop_budget_holds_the_rounds_in_steps_and_keeps_the_newest_whole(make):
    session, loop = (
        Session(make(loop_budget="8k")),
        reading([[4000] * 60 + [60_000]]).messages()[:-1],
    )
    previous, steps = [], 0
    for end in range(1, len(loop), 2):
        sent = await session.request(loop[:end])
        assert request_tokens({"messages": sent[1:]}) <= 8000
        steps += sent[: len(previous)] != previous
        previous = sent
    assert 5 < steps < 15
    assert (await session.request(loop))[-1]["content"].endswith(loop[-1]["content"])


async def test_nothing_points_to_recall_where_it_is_absent(make):
    came = [
        *reading([[100]] * 25).messages(),
        user(),
        *CASES["200 calls"],
        *used("word " * 99_000),
    ]
    sent = text(await inlet(make(context_window=8000), came))
    assert "left out" in sent
    assert "ref=" not in sent
    assert "recall" not in sent


async def test_a_request_past_the_size_limit_is_only_stripped_and_the_user_is_told(
    summarizing, gateway
):
    session = Session(summarizing())
    sent = await session.request([*talk(50_001), user()])
    assert answers(sent)[0] == 49_990
    assert not gateway.summaries
    assert session.body["tools"] == TOOLS
    assert "past the size limit" in session.statuses[0]


def tool(name, words=150):
    description = f"Works with {name.replace('_', ' ')}." + " word" * words
    return {"type": "function", "function": {"name": name, "description": description}}


MANY_TOOLS = [
    tool(name) for name in [*(f"other_{n}" for n in range(38)), "calendar", "notes"]
]


async def test_a_window_smaller_than_the_tools_keeps_those_that_matter(make):
    runnable = {each["function"]["name"]: {} for each in MANY_TOOLS}
    session = Session(make(context_window=4096), tools=dict(runnable))
    came = [user("Write."), *used("ok", "notes"), reply(), user("Is my calendar free?")]
    sent = await session.request(came, tools=MANY_TOOLS)
    names = [each["function"]["name"] for each in session.body["tools"]]
    assert names == ["calendar", "notes", "recall_context"]
    assert list(session.metadata["tools"]) == names
    assert (sent[-2:], request_tokens(session.body) < 3500) == (came[-2:], True)
    assert session.statuses[-1].startswith(
        "38 of 41 tools left out to fit the 4.1k window"
    )


async def test_tools_that_a_large_result_pushed_out_can_run_again_afterwards(make):
    runnable = {each["function"]["name"]: {} for each in MANY_TOOLS}
    session, counts = Session(make(context_window=16_000), tools=dict(runnable)), []
    await session.request([user()], tools=MANY_TOOLS)
    for loop in (large := used("word " * 9000), [*large, *used("ok", key="c2")]):
        await session.round(loop)
        counts.append(len(session.body["tools"]))
        assert len(session.metadata["tools"]) == counts[-1]
    assert counts[0] < counts[1] == 41


async def test_recall_is_not_the_tool_that_passes_a_providers_limit(make):
    session = Session(make(max_recent_turns=2))
    tools = [tool(f"t{n}", 0) for n in range(128)]
    came = [user("q"), reply("The key is under the pot."), *talk(6), user("Which key?")]
    sent = await session.request(came, tools=tools)
    assert session.body["tools"] == tools
    assert "under the pot" in text(sent)


async def test_a_task_outlasts_a_stop_and_a_round_with_mistrals_bridge(make):
    came = [user("Task: keep to the rules."), *used("first"), user("continue")]
    session = Session(make())
    first = await session.request(came, model="mistral-large")
    assert await session.round(used("second")) == [*first, *used("second")]
    assert first[0] == came[0]


async def test_encrypted_reasoning_counts_as_the_text_that_it_stands_for(make):
    loop = reading([[4000] * 16]).messages()[:-1]
    for n, opener in enumerate(loop[1::2]):
        data = base64.b64encode(random.Random(n).randbytes(9000)).decode()
        opener["reasoning_details"] = [{"type": "reasoning.encrypted", "data": data}]
    assert await inlet(make(context_window=80_000), loop, "gpt") == loop


async def test_a_replys_prose_is_never_edited(make):
    said = [
        "Let me be clear: I dropped the orders table.",
        "Let's use port 8443 instead",
    ] * 3
    loop = [
        m
        for words in said
        for m in (reply(words, call("f", {})), result("call_1", "r"))
    ]
    sent = await inlet(make(), [user("q"), *loop, reply(), user()])
    assert sent[1] == reply("\n\n".join([*said, "Done."]))


async def test_pinned_results_yield_to_the_newest_one(make):
    pinned = [user("q"), *used("skill " * 2500, "view_skill"), reply(), *talk(1)]
    session = Session(make(context_window=16_000))
    sent = await session.request([*pinned, user(), *used("word " * 12_000)])
    assert sent[-1]["content"] == "word " * 12_000
    assert request_tokens(session.body) < 14_000
