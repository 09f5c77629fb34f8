import pytest

from tests.chats import inlet, talk, user


@pytest.mark.parametrize(
    "line",
    [
        "gpt-4o* = 128k",
        "GPT-4O*=128K",
        "\ufeff\r\n  gpt-4o-mini = 128,000 \r\n",
        "gpt* = 128 000 tokens",
        "*mini: 128.000",
        "x = 8k\ngpt-4o* = 0.128M # note\n* = 4k",
        '"gpt-4o*" = 128_000',
        "a, gpt* = 128000",
    ],
)
def test_window_lines_are_read_as_people_type_them(cf, line):
    assert cf.Model(["gpt-4o-mini"]).window(cf.Valves(model_windows=line)) == (
        128_000,
        "model_windows",
    )
    assert cf.window_rules(line)[1] == []


@pytest.mark.parametrize(
    "line", ["chat", "chat = lots", "= 8k", "chat = 128", "chat = -4", "gemma3:270m"]
)
async def test_an_unreadable_line_is_named_and_skipped(make, caplog, line):
    sent = await inlet(
        make(model_windows=f"\n{line}\nchat = 2k"), [*talk(5, 900), user()]
    )
    assert len(sent) < 11
    assert f"model_windows line 2 ({line!r})" in caplog.text


@pytest.mark.parametrize(
    ("entry", "tokens"),
    [
        ({"max_model_len": 4096}, 4096),
        ({"meta": {"n_ctx": 4096, "n_ctx_train": 131_072}}, 4096),
        ({"meta": {"n_ctx_train": 131_072}}, 128_000),
        ({"context_length": 200_000, "top_provider": {"context_length": 4096}}, 4096),
        ({"context_length": 4096, "top_provider": {"context_length": None}}, 4096),
        ({"openai": {"max_input_tokens": "4096", "max_tokens": 512}}, 4096),
        (
            {
                "max_context_length": 262_144,
                "loaded_instances": [{"config": {"context_length": 4096}}],
            },
            4096,
        ),
        ({"context_window": 0}, 128_000),
    ],
)
def test_the_window_that_a_provider_reports_is_used(cf, entry, tokens):
    assert cf.Model(["m"], entry).window(cf.Valves()).tokens == tokens


async def test_ollamas_num_ctx_is_the_window_unless_a_line_says_otherwise(make):
    came = [*talk(5, 900), user()]
    assert await inlet(make(), came, options={"num_ctx": 2048}) != came
    assert (
        await inlet(make(model_windows="* = 32k"), came, options={"num_ctx": 2048})
        == came
    )


def test_num_ctx_is_not_the_window_of_a_model_that_ignores_it(cf):
    model = cf.Model(["gpt"], {"owned_by": "openai"}, {"num_ctx": 2048})
    assert model.window(cf.Valves()).tokens == 128_000


def test_choices_and_amounts_are_read_as_people_type_them(cf):
    valves = cf.Valves(recall=" Always ", context_window="32k", summary_model=" m\r\n")
    assert (valves.recall, valves.context_window, valves.summary_model) == (
        "always",
        32_000,
        "m",
    )
