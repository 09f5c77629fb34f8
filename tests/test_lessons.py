"""Windows that a provider's overflow error teaches."""

import pytest

from harness.provider import request_tokens
from tests.chats import talk, used
from tests.fake_host import ADMIN, HOSTS

pytest_plugins = ["tests.fake_host"]
LONG = talk(12, 2000)
STATED = "This model's maximum context length is 16384 tokens."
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
    assert failed.statuses == [
        "This model takes only 16k tokens. Try again: the chat will now be fitted."
    ]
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
    assert "about" in (await chat.ask(error=UNSTATED)).statuses[-1]
    assert request_tokens((await chat.regenerate()).body) < 16_000
    assert await size_of_another_chat(host) > 24_000


@pytest.mark.parametrize(
    "error",
    [
        "Request too large for m on tokens per min (TPM): Limit 6000, Requested 24000",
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
