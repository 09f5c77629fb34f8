"""Windows that a provider's overflow error teaches."""

import json

import pytest

from harness.provider import request_tokens
from tests.chats import FIXTURES, reply, talk, used, user
from tests.fake_host import ADMIN, HOSTS

pytest_plugins = ["tests.fake_host"]
LONG = talk(12, 2000)
STATED = "This model's maximum context length is 16384 tokens."
REAL = json.loads((FIXTURES / "provider-errors.json").read_text(encoding="utf-8"))
UNSTATED = "Your input exceeds the context window of this model."


async def size_of_another_chat(host, **options):
    return request_tokens((await host.chat(LONG).ask(**options)).body)


@pytest.mark.parametrize("version", HOSTS)
async def test_a_stated_limit_fits_the_retry_and_other_chats_on_any_worker(
    fake_host, version
):
    host = fake_host(version)
    chat = host.chat(LONG)
    failed = await chat.ask(error=STATED)
    assert request_tokens(failed.body) > 24_000
    assert failed.statuses == ["Try again: this model takes only 16k tokens."]
    assert request_tokens((await chat.regenerate()).body) < 16_384
    host.restart()
    assert await size_of_another_chat(host) < 16_384
    assert await size_of_another_chat(host, model="summarizer") > 24_000


@pytest.mark.parametrize(
    "error",
    [
        "prompt is too long: 24310 tokens > 16384 maximum",
        "Your request exceeded model token limit: 16384",
        "Range of input length should be [1, 16384]",
        "Input length (24310) exceeds the maximum allowed length (16384)",
        "maximum context length is 16,384 tokens",
        {"message": "", "type": "exceed_context_size_error", "n_ctx": 16384},
        {
            "metadata": {
                "raw": '{"message":"prompt is too long: 24310 tokens \\u003e 16384 maximum"}'
            }
        },
    ],
    ids=range(7),
)
async def test_a_limit_is_learned_in_any_providers_words(fake_host, error):
    host = fake_host(model_settings="chat: context_window=1M")
    await host.chat(LONG).ask(error=error)
    assert await host.window() == (16_384, "learned")


async def test_the_line_that_an_admin_is_given_makes_the_limit_last(fake_host, clock):
    host = fake_host()
    told = (await host.chat(LONG, owner=ADMIN).ask(error=STATED)).statuses[-1]
    clock.skip(2 * 86_400)
    assert await host.window() == (128_000, "assumed")
    host.valves["model_settings"] = told.split('"')[1]
    assert await host.window() == (16_384, "model_settings")


async def test_an_overflow_that_states_no_limit_shrinks_only_its_own_chat(fake_host):
    host = fake_host()
    chat = host.chat(LONG)
    assert "as a guess" in (await chat.ask(error=UNSTATED)).statuses[-1]
    assert request_tokens((await chat.regenerate()).body) < 16_000
    assert await size_of_another_chat(host) > 24_000


@pytest.mark.parametrize(
    "error",
    [
        "context deadline exceeded",
        "Rate limit reached: context length quota, limit of 8000",
        "Too many tokens, please wait before trying again.",
        "413 Request Entity Too Large",
        "Image too large: limit of 5242880 bytes",
        "Internal Server Error",
    ],
)
async def test_a_rate_limit_or_another_error_is_not_a_window(fake_host, error):
    chat = fake_host().chat(LONG)
    assert (await chat.ask(error=error)).statuses == []
    assert request_tokens((await chat.regenerate()).body) > 24_000


@pytest.mark.parametrize(
    "options",
    [
        {"question": STATED},
        {"answer": STATED},
        {"rounds": [used(STATED)]},
        {"question": STATED, "error": f"Invalid input: {STATED}"},
        {"rounds": [used(STATED)], "error": f"Invalid input: {STATED}"},
    ],
    ids=["question", "answer", "result", "quoted question", "quoted result"],
)
async def test_chat_text_teaches_no_other_chat(fake_host, options):
    host = fake_host()
    await host.chat(LONG).ask(**options)
    assert await host.window() == (128_000, "assumed")


async def test_a_limit_that_the_request_was_far_below_is_not_believed(fake_host):
    host = fake_host()
    await host.chat(talk(1)).ask(error=STATED)
    assert await host.window() == (128_000, "assumed")


async def test_an_error_that_a_user_could_have_written_lowers_only_their_chats(
    fake_host,
):
    host = fake_host()
    await host.chat(LONG).ask(error=STATED, logged=False)
    assert await size_of_another_chat(host) < 16_384
    assert request_tokens((await host.chat(LONG, owner=ADMIN).ask()).body) > 24_000
    await host.chat(LONG, owner=ADMIN).ask(error=STATED, logged=False)
    assert await host.window() == (16_384, "learned")


async def test_an_error_that_quotes_a_parameter_teaches_no_other_chat(fake_host):
    host = fake_host()
    await host.chat(LONG).ask(
        error=f"Bad value: {STATED}", reasoning={"effort": STATED}
    )
    assert await size_of_another_chat(host) > 24_000


def named(row):
    return f"{row['provider']}: {row['text'][:30]}"


def of_size(tokens):
    return [m for _ in range(4) for m in (user(), reply("word " * (tokens // 4)))]


def with_cap(row):
    return {"max_tokens": row["output"]} if "output" in row else {}


@pytest.mark.parametrize("row", REAL["overflow"], ids=named)
async def test_a_real_overflow_teaches_its_limit_or_else_a_guess(fake_host, row):
    limit = row.get("limit")
    host = fake_host(model_settings="chat: context_window=2M" if limit else "")
    chat = host.chat(of_size(row.get("input") or limit or 24_000))
    told = (await chat.ask(error=row["text"], **with_cap(row))).statuses[-1]
    assert await host.window() == (
        (limit, "learned") if limit else (128_000, "assumed")
    )
    assert told.startswith("Try again")


@pytest.mark.parametrize("row", REAL["other"], ids=named)
@pytest.mark.parametrize("knows_cap", [False, True])
async def test_a_real_error_of_another_kind_teaches_nothing(
    fake_host, caplog, row, knows_cap
):
    chat = fake_host().chat(of_size(70_000))
    await chat.ask(error=row["text"], **with_cap(row) if knows_cap else {})
    assert "window_learned" not in caplog.text


@pytest.mark.parametrize(
    "error",
    [
        "max_tokens cannot exceed 4096",
        "max_tokens: Input should be less than or equal to 4096",
        "The reply may have 4096 tokens at most.",
    ],
)
async def test_a_limit_on_the_output_is_no_window(fake_host, caplog, error):
    await fake_host().chat(LONG).ask(error=error, max_tokens=8000)
    assert "window_learned" not in caplog.text


@pytest.mark.parametrize("version", HOSTS)
async def test_another_filters_error_teaches_nothing(fake_host, caplog, version):
    chat = fake_host(version).chat(LONG, owner=ADMIN)
    seen = await chat.ask(error=STATED, by_filter=True)
    assert (seen.statuses, "window_learned" in caplog.text) == ([], False)


@pytest.mark.parametrize(
    ("change", "window"),
    [
        (lambda host: host.add_model("chat", max_model_len=65_536), 65_536),
        (lambda host: host.valves.update(context_window=128_000), 128_000),
        (
            lambda host: host.valves.update(model_settings="*: context_window=32k"),
            32_000,
        ),
    ],
    ids=["the server", "the valve", "a line"],
)
async def test_a_newer_fact_wins_at_once(fake_host, change, window):
    host = fake_host()
    await host.chat(LONG).ask(error=STATED)
    change(host)
    assert (await host.window())[0] == window
    assert await size_of_another_chat(host) > 24_000


@pytest.mark.parametrize(
    "error", [STATED, UNSTATED, "prompt is too long: 30000 tokens > 16384 maximum"]
)
async def test_a_message_that_is_too_large_stays_so_and_lowers_nothing(
    fake_host, caplog, error
):
    chat = fake_host(context_window=16_384).chat()
    for _ in range(2):
        (line,) = (await chat.ask("word " * 20_000, error=error)).statuses
        assert line.startswith("Too large for the 16k window")
        chat.go_back(2)
    assert "window_learned" not in caplog.text


async def test_nobody_is_told_to_try_again_what_cannot_fit(fake_host):
    host = fake_host()
    seen = await host.chat().ask("word " * 30_000, error=STATED)
    assert seen.statuses[-1].startswith("Too large for the 16k window")
    assert await host.window() == (16_384, "learned")


async def test_an_error_with_no_number_leaves_a_reported_window_alone(fake_host):
    host = fake_host()
    host.add_model("chat", max_model_len=131_072)
    chat = host.chat(LONG)
    failed = await chat.ask(error="Context size has been exceeded.")
    assert (failed.statuses, (await chat.regenerate()).body) == ([], failed.body)


async def test_a_chat_that_a_provider_counts_higher_is_fitted_by_that_count(fake_host):
    host = fake_host(context_window=32_768)
    chat = host.chat(LONG)
    await chat.ask(error="prompt is too long: 48011 tokens > 32768 maximum")
    assert request_tokens((await chat.regenerate()).body) < 32_768 / 2
    assert await size_of_another_chat(host) > 24_000


@pytest.mark.parametrize("chat_id", ["", "temporary:socket"])
async def test_a_guess_reaches_no_other_conversation_of_a_caller(fake_host, chat_id):
    host = fake_host()
    await host.api([*LONG, user()], chat_id=chat_id, error=UNSTATED)
    other = await host.api([*talk(12, 2000, start=50), user()], chat_id=chat_id)
    assert request_tokens(other.body) > 24_000


async def test_an_admin_is_told_which_line_the_lasting_one_must_precede(fake_host):
    host = fake_host(model_settings="\nch*: context_window=64k")
    told = (await host.chat(LONG, owner=ADMIN).ask(error=STATED)).statuses[-1]
    assert told.endswith(
        'add "chat: context_window=16384" above line 2 of Model Settings.'
    )
