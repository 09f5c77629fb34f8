import asyncio
import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.provider import request_tokens
from harness.workloads import call, source_code
from tests.chats import (
    TOOL_IMAGES,
    Session,
    block,
    inlet,
    refs,
    reply,
    result,
    system,
    text,
    user,
)

FRAGMENTS = [
    "word ",
    "\n",
    "```",
    "`",
    "<details>",
    "</details>",
    "Tool Executed",
    "日本",
    block("r"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
contents = st.none() | texts | texts.map(lambda text: [{"type": "text", "text": text}])
keys = st.sampled_from("abc")
calls = st.lists(
    st.builds(call, st.sampled_from(["kept", "other"]), st.just({}), keys), max_size=3
)
anything = st.lists(
    st.builds(user, contents)
    | st.builds(lambda content, made: reply(content, *made), contents, calls)
    | st.builds(result, keys, contents)
    | st.just(system())
    | st.just({**TOOL_IMAGES, "content": TOOL_IMAGES["content"][:1]}),
    max_size=25,
)
valves = st.fixed_dictionaries(
    {
        "max_recent_turns": st.integers(0, 6),
        "keep_tool_turns": st.integers(0, 2),
        "keep_tools": st.sampled_from(["", "kept"]),
        "cache_control": st.sampled_from(["always", "never"]),
    }
)
code = st.builds(
    source_code, st.integers(0, 10**6), st.sampled_from([1, 40, 900, 9000, 60_000])
)


@st.composite
def rounds(draw, results=texts, most=3):
    messages = []
    for number in range(draw(st.integers(0, most))):
        ids = [f"{number}-{n}" for n in range(draw(st.integers(1, 3)))]
        messages.append(
            reply(
                draw(texts), *(call("f", {"text": draw(results)}, key) for key in ids)
            )
        )
        messages += [result(key, draw(results)) for key in ids]
    return messages


def turns(results=texts):
    return st.builds(
        lambda q, middle, a: [user("q" + q), *middle, reply(a)],
        results,
        rounds(results),
        results,
    )


def configured(cf, **values):
    subject = cf.Filter()
    subject.valves = subject.Valves(**values)
    return subject


@given(anything, rounds(), valves)
def test_any_history_comes_out_valid_and_the_running_turn_untouched(
    cf, history, loop, values
):
    running = [user("now"), *loop]
    sent = asyncio.run(inlet(configured(cf, **values), history + running))
    assert sent[-len(running) :] == running


@given(anything, anything, valves)
def test_any_running_turn_comes_out_valid(cf, history, loop, values):
    loop = [message for message in loop if message["role"] in ("assistant", "tool")]
    assert user("now") in asyncio.run(
        inlet(configured(cf, **values), [*history, user("now"), *loop])
    )


@given(st.lists(turns(), min_size=2, max_size=9))
def test_the_prefix_changes_only_at_a_trim_step(cf, history):
    subject, previous, came = configured(cf, max_recent_turns=6), [], []
    for finished, turn in enumerate(history, 1):
        came += turn
        sent = asyncio.run(inlet(subject, [*came, user()]))[:-1]
        assert (sent[: len(previous)] == previous) == (finished != 7)
        previous = sent


@settings(max_examples=60)
@given(
    st.lists(turns(code), max_size=4),
    rounds(code, 8),
    st.sampled_from([2000, 8000, 32_000]),
)
def test_any_request_fits_and_every_ref_in_it_resolves(cf, history, loop, window):
    async def check():
        session = Session(configured(cf, context_window=window))
        sent = await session.request([system(), *sum(history, []), user("now"), *loop])
        assert request_tokens(session.body) < window * 0.85
        assert sent[0] == system()
        for ref in [ref for ref in refs(sent) if ref == "current" or ref[1:].isdigit()][
            :3
        ]:
            assert "; characters 0-" in await session.recall(ref=ref)

    asyncio.run(check())


@settings(max_examples=40)
@given(st.lists(rounds(code, 2), max_size=12), st.sampled_from([4000, 16_000]))
def test_a_growing_loop_fits_in_every_round_whatever_a_later_filter_does(
    cf, steps, window
):
    async def check():
        session, loop = Session(configured(cf, context_window=window)), [user()]
        for step in steps:
            loop += step
            sent = await session.request(copy.deepcopy(loop))
            assert request_tokens(session.body) < window * 0.85
            assert "EDITED" not in text(sent)
            for message in sent:
                message["content"] += "EDITED"

    asyncio.run(check())
