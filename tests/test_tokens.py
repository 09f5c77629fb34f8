import base64
import random
import re
import threading

import pytest

from harness import plugin
from harness.provider import request_tokens, tokens
from harness.workloads import call, reading, source_code
from tests.chats import Session, inlet, reply, result, talk, text, used, user

RANDOM = random.Random(7)
TEXTS = {
    "English": "We agreed to move the release to Friday, once the migration has been tested. "
    * 20,
    "Russian": "Мы договорились перенести выпуск на пятницу, когда миграция будет проверена. "
    * 20,
    "Chinese": "我们同意把发布推迟到星期五，等数据库迁移测试完成以后再通知客户。" * 20,
    "code": source_code(500_000, 100_000),
    "base64": base64.b64encode(RANDOM.randbytes(30_000)).decode(),
    "hex": RANDOM.randbytes(10_000).hex(),
    "numbers": ",".join(str(RANDOM.randrange(10**5)) for _ in range(3000)),
}


ODD = {
    "single digits": ",".join(RANDOM.choices("0123456789", k=9000)),
    "genes": " ".join("".join(RANDOM.choices("acgt", k=10)) for _ in range(2000)),
    "Tibetan": "བོད་སྐད་ནི་བོད་ཀྱི་སྐད་ཡིག་ཡིན། " * 200,
    "Braille": "".join(chr(0x2800 + RANDOM.randrange(64)) for _ in range(5000)),
    "Armenian": "Մենք պայմանավորվեցինք թողարկումը տեղափոխել ուրբաթ օրվան։ " * 100,
}
CODE = TEXTS["code"][:4000]


async def shown_of(subject, said, model="gpt-4o"):
    """What a window of 8,000 shows of a result that passes it by a little."""
    repeated = said * (1 + 9000 // tokens(said))
    return (await inlet(subject, [user(), *used(repeated)], model))[-1]["content"]


def unloaded(monkeypatch, download, **valves):
    monkeypatch.setattr("tiktoken.get_encoding", lambda name: download.wait() and None)
    module = plugin.load()
    subject = module.Filter()
    subject.valves = subject.Valves(**valves)
    return module, subject


@pytest.mark.parametrize("kind", TEXTS | ODD)
async def test_with_no_vocabulary_nobody_waits_and_the_estimate_errs_high(
    make, monkeypatch, kind
):
    said, download = (TEXTS | ODD)[kind], threading.Event()
    exact = tokens(await shown_of(make(context_window=8000), said))
    with monkeypatch.context() as patch:
        module, subject = unloaded(patch, download, context_window=8000)
        estimated = await shown_of(subject, said)
        assert module.VOCABULARY.loader.is_alive()
    download.set()
    assert 0.97 <= exact / tokens(estimated) <= 1.65


@pytest.mark.parametrize("model", ["qwen3", "mistral-small", "unknown"])
@pytest.mark.parametrize("kind", ["numbers", "hex"])
async def test_a_model_that_spends_a_token_on_each_digit_does_not_overflow(
    make, model, kind
):
    came = [m for n in range(60) for m in used(TEXTS[kind][n : n + 3000], key=f"c{n}")]
    for end in range(2, len(came), 2):
        sent = text(
            await inlet(make(context_window=16_000), [user(), *came[:end]], model)
        )
        assert (
            tokens(re.sub(r"\d+", "\n", sent)) / 2 + len(re.findall(r"\d", sent))
            < 14_000
        )


@pytest.mark.parametrize("kind", ["English", "code"])
async def test_prose_and_code_lose_no_room_to_that(make, kind):
    known, unknown = [
        await shown_of(make(context_window=8000), TEXTS[kind], m)
        for m in ("gpt-4o", "unknown")
    ]
    assert len(unknown) > 0.97 * len(known)


async def test_a_million_spaces_do_not_panic_the_tokenizer(make):
    came = [user(), *used(" " * 1_100_000 + "a")]
    assert await inlet(make(), came) == came


@pytest.fixture
def counted(cf, monkeypatch):
    """Each text that is tokenized, with the thread that asked."""
    seen, tokens_of = [], cf.VOCABULARY.tokens

    def spy(piece):
        seen.append((piece, threading.current_thread()))
        return tokens_of(piece)

    monkeypatch.setattr(cf.VOCABULARY, "tokens", spy)
    return seen


async def test_what_is_about_to_be_deleted_is_not_tokenized(make, counted):
    await inlet(
        make(context_window=8000), [*reading([[200_000]] * 9).messages(), user()]
    )
    assert 0 < sum(len(piece) for piece, _ in counted) < 60_000


async def test_nothing_is_tokenized_on_the_event_loop(summarizing, counted):
    session = Session(summarizing(context_window=16_000))
    await session.request(
        [*talk(12, 900), user(), *used(TEXTS["code"])], max_tokens=8000
    )
    await session.recall(query="class")
    await session.end()
    assert counted
    assert threading.current_thread() not in [thread for _, thread in counted]


@pytest.mark.parametrize(
    "message",
    [
        reply("", call("write", {"text": CODE}), tool_call_id=None),
        {"role": "assistant", "tool_calls": [call("write", {"text": CODE})]},
        reply("", call("f", {}), reasoning_content=CODE),
        reply(None, call("f", {}), reasoning_details=[{"summary": [{"text": CODE}]}]),
        reply([{"type": "text", "text": CODE}], call("f", {})),
    ],
)
async def test_text_is_counted_wherever_a_message_holds_it(make, message):
    came = [user(), *[message, result("call_1", "r")] * 12]
    assert len(await inlet(make(context_window=8000), came)) < 20


@pytest.mark.parametrize("turns", [0, 3, 2000])
@pytest.mark.parametrize("kind", TEXTS)
async def test_the_logged_size_follows_the_bulk_wherever_it_lies(
    make, caplog, kind, turns
):
    times = 1_000_000 // len(TEXTS[kind])
    around = talk(turns)
    await inlet(
        make(), [*around, user(), *used(TEXTS[kind] * times), reply(), *around, user()]
    )
    logged = int(re.search(r"before_tokens=~(\d+)", caplog.text)[1])
    real = tokens(TEXTS[kind]) * times + 2 * request_tokens({"messages": around})
    assert 0.8 < logged / real < 1.25
