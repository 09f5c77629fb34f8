import asyncio
import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.provider import refusal, request_tokens, said, tokens
from harness.workloads import call, source_code
from tests.chats import (
    TOOL_IMAGES,
    Session,
    answers,
    block,
    inlet,
    refs,
    reply,
    result,
    system,
    talk,
    text,
    used,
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


@pytest.fixture(autouse=True)
def no_internal_error(make):
    """`make` fails a test in whose course the filter logged one."""


def configured(cf, **values):
    subject = cf.Filter()
    subject.valves = subject.Valves(**values)
    return subject


@given(anything, rounds(), valves)
def test_any_history_comes_out_valid_and_the_running_turn_untouched(
    cf, history, loop, values
):
    running = [user("now"), *loop]
    history += [reply()] * bool(history)
    sent = asyncio.run(inlet(configured(cf, **values), history + running))
    assert sent[-len(running) :] == running


@given(anything, anything, valves)
def test_any_running_turn_comes_out_valid(cf, history, loop, values):
    loop = [message for message in loop if message["role"] in ("assistant", "tool")]
    sent = asyncio.run(
        configured(cf, **values).inlet({"messages": [*history, user("now"), *loop]})
    )["messages"]
    assert any(said(m).endswith("now") for m in sent if m["role"] == "user")
    # A result that the user has spoken after goes out as it came.
    after_result = [m["role"] for m in sent].count("tool") and history
    assert refusal(sent) is None or (
        after_result and "user out of turn" in refusal(sent)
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


WINDOWS = [4000, 8000, 16_000, 32_000, 128_000, 1_000_000]
SKILL = "skill " * 200
sizes = st.sampled_from([0.001, 0.01, 0.05, 0.3, 0.8, 2])


def worded(name, count):
    """About this many tokens, between two ends that tell whose they are."""
    return f"{name}-head{' word' * int(count)} {name}-tail"


@st.composite
def crowded(draw):
    """A window, a request whose fixed text fills up to 110% of it, and its output cap."""
    window = draw(st.sampled_from(WINDOWS))
    share = draw(st.sampled_from([0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.99, 1.1]))
    question, answer, newest, old = (
        draw(sizes) * min(window, 200_000) for _ in range(4)
    )
    older = [
        m
        for n in range(draw(st.integers(0, 6)))
        for m in used("old " * int(old / 4), key=f"o{n}")
    ]
    came = [
        system("word " * int(share * window)),
        *[user("Load it."), *used(SKILL, "view_skill", key="s"), reply()],
        *talk(draw(st.integers(0, 12)), int(old / 8)),
        *[user(worded("question", question)), reply(worded("answer", answer))],
        *[user("now"), *older, *used(worded("newest", newest), key="n")],
    ]
    return window, came, draw(st.sampled_from([{}, {"max_tokens": window // 2}]))


def fitted(cf, window, came, body):
    session = Session(configured(cf, context_window=window))
    asyncio.run(session.request(came, **body))
    return session


def shown_sizes(session):
    """How much is shown of the last exchange, the newest result and the pinned one."""
    sent = text(session.body["messages"])
    texts = (
        re.search(f"{name}-head.*{name}-tail", sent, re.S)
        for name in ("question", "answer", "newest")
    )
    return [found[0].count(" word") if found else -1 for found in texts] + [
        sent.count(SKILL)
    ]


def is_too_large(session):
    return any(line.startswith("Too large") for line in session.statuses)


@settings(max_examples=120)
@given(crowded())
def test_the_newest_result_and_the_last_exchange_stay_and_every_cut_helps(cf, case):
    window, came, body = case
    session = fitted(cf, window, came, body)
    sent, size = session.body["messages"], request_tokens(session.body)
    assert min(shown_sizes(session)[:3]) >= 0
    assert user("now") in sent
    assert sent[0] == came[0] or not came[0]["content"]
    if is_too_large(session):
        assert "left out to fit" not in text(sent)
        assert tokens(came[0]["content"]) > window - 700
    else:
        assert size + session.body.get("max_tokens", 0) <= window
    whole = request_tokens(session.body | {"messages": came})
    if "to fit" in text(sent) + "".join(session.statuses):
        assert size < whole
        assert whole * 1.15 + body.get("max_tokens", min(window // 8, 4096)) > window


@settings(max_examples=80)
@given(crowded(), st.sampled_from([1.03, 1.1, 1.5, 3]))
def test_a_larger_window_never_shows_less_of_what_matters_most(cf, case, growth):
    window, came, body = case
    small, large = (fitted(cf, w, came, body) for w in (window, int(window * growth)))
    if not is_too_large(small):
        assert all(a <= b for a, b in zip(shown_sizes(small), shown_sizes(large)))


@settings(max_examples=80)
@given(crowded())
def test_no_turn_vanishes_untold(cf, case):
    session = fitted(cf, *case)
    sent = session.body["messages"]
    if gone := len(answers(case[1])) - len(answers(sent)):
        assert "Earlier turns are left out" in text(sent)
        assert f"{gone + 1} earlier turns left out" in session.statuses[-1]


ROWS = ["newest", "tool", "pinned", "said", "reply document older", "old"]


def ranked_request(sizes):
    """With this many tokens in each row of the table of claims."""

    def of(name, share=1):
        return worded(name, sizes[name.rstrip("0123456789")] * share)

    said = [
        m
        for n in range(25)
        for m in (user(of(f"said{n}", 0.04)), reply(of(f"reply{n}", 0.04)))
    ]
    tools = [
        {"function": {"name": f"t{n}", "description": of(f"tool{n}", 0.2)}}
        for n in range(5)
    ]
    return tools, [
        *[user("Load."), *used(of("pinned", 0.2), "view_skill"), reply()],
        *said,
        *[user("Read."), *used(of("old")), reply()],
        user(f'<source id="1" name="f">{of("document")}</source>\nnow'),
        *used(of("older"), key="a"),
        *used(of("newest"), key="b"),
    ]


def is_whole(cf, sizes):
    """By name, whether all of a row is sent in a window of 16,000 tokens."""
    tools, came = ranked_request(sizes)
    session = Session(configured(cf, context_window=16_000, max_recent_turns=99))
    sent = text(asyncio.run(session.request(came, tools=tools, model="gpt")))
    assert request_tokens(session.body) < 14_000
    sent, came = sent + str(session.body["tools"]), text(came) + str(tools)
    texts = {
        name: re.findall(rf"\b{name}\d*-head[ word]* \w+-tail", came) for name in sizes
    }
    return {name: all(each in sent for each in own) for name, own in texts.items()}


row_sizes = st.sampled_from([400, 1500, 3000, 3600, 9000, 11_000])


@settings(max_examples=120)
@given(st.fixed_dictionaries(dict.fromkeys(" ".join(ROWS).split(), row_sizes)))
def test_no_row_is_cut_while_a_lower_one_remains(cf, sizes):
    sizes["said"] = min(sizes["said"], 3000)  # a long message ranks lower
    whole = is_whole(cf, sizes)
    for place, row in enumerate(ROWS[:-1]):
        if not all(whole[name] for name in row.split()):
            assert not whole["old"]
            # Every claim keeps a few hundred tokens, so that the model knows of it.
            lower = dict.fromkeys(" ".join(ROWS[place + 1 :]).split(), 0)
            alone = is_whole(cf, sizes | lower | {"newest": sizes["newest"] + 600})
            assert not all(alone[name] for name in row.split())
