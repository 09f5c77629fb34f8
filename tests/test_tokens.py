import base64
import random
import threading

import pytest

from harness import plugin
from harness.provider import tokens
from harness.workloads import call, reading, source_code
from tests.chats import inlet, reply, result, talk, used, user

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


@pytest.mark.parametrize("kind", TEXTS)
def test_the_estimate_errs_high_but_not_far(cf, kind):
    assert 0.98 <= cf.estimate(TEXTS[kind]) / tokens(TEXTS[kind]) <= 1.6


def test_a_million_spaces_do_not_panic_the_tokenizer(cf):
    assert 5000 < cf.count(" " * 1_100_000 + "a") < 20_000


async def test_no_request_waits_for_the_vocabulary(cf, monkeypatch):
    download = threading.Event()
    monkeypatch.setattr("tiktoken.get_encoding", lambda name: download.wait() and None)
    module = plugin.load()
    subject = module.Filter()
    subject.valves = subject.Valves(context_window=4000)
    assert len(await inlet(subject, [*talk(10, 900), user()])) < 10
    assert module.VOCABULARY.loader.is_alive()
    download.set()


async def test_what_is_about_to_be_deleted_is_not_tokenized(cf, make, monkeypatch):
    counted = []
    monkeypatch.setattr(cf.VOCABULARY, "tokens", lambda text: counted.append(text) or 1)
    await inlet(
        make(context_window=2000), [*reading([[200_000]] * 9).messages(), user()]
    )
    assert 0 < sum(map(len, counted)) < 20_000


CODE = TEXTS["code"][:4000]


@pytest.mark.parametrize(
    "message",
    [
        reply("", call("write", {"text": CODE}), tool_call_id=None),
        {"role": "assistant", "tool_calls": [call("write", {"text": CODE})]},
        reply("", reasoning_content=CODE),
        reply(None, reasoning_details=[{"index": 0, "summary": [{"text": CODE}]}]),
        result("a", [{"type": "text", "text": CODE}]),
    ],
)
def test_text_is_counted_wherever_a_message_holds_it(cf, message):
    assert 1 <= cf.size([message]) / tokens(CODE) < 1.3


@pytest.mark.parametrize("turns", [0, 3, 2000])
@pytest.mark.parametrize("kind", TEXTS)
def test_the_logged_size_follows_the_bulk_wherever_it_lies(cf, kind, turns):
    whale = TEXTS[kind] * (1_000_000 // len(TEXTS[kind]))
    messages = [*talk(turns), user(), *used(whale), reply(), *talk(turns), user()]
    tally = cf.parse(messages).tally
    assert 0.8 < tally.tokens() / (cf.estimate(whale) + cf.size(2 * talk(turns))) < 1.25
    assert tally.results == 1


BULK = source_code(0, 300_000)


@pytest.mark.parametrize(
    ("messages", "valves"),
    [
        ([user(), *used(BULK)], {}),
        ([user(), reply(BULK), user()], {}),
        ([user(), *used(BULK), reply(), user()], {"keep_tool_turns": 1}),
        ([user(), *used(BULK), reply(), user()], {"keep_tools": "read_file"}),
    ],
)
async def test_long_text_is_tokenized_off_the_event_loop(
    cf, make, monkeypatch, messages, valves
):
    threads = set()

    def counted(text):
        threads.add(threading.current_thread())
        return len(text) // 4

    monkeypatch.setattr(cf.VOCABULARY, "tokens", counted)
    monkeypatch.setattr(cf.VOCABULARY, "counts", {})
    await inlet(make(context_window=16_000, **valves), messages)
    assert threads
    assert threading.current_thread() not in threads
