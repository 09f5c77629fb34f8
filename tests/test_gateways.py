import ssl

import httpx
import pytest

from harness.gateway import Raw, completion, stream
from harness.openwebui import GATEWAY_KEY, free_port
from tests.answers import (
    GOOD,
    OVERFLOWS,
    PASSING,
    USABLE,
    USELESS,
    Held,
    covered,
    error,
    ok,
    summary_in,
)
from tests.chats import Session, inlet, reply, settled, talk, text, user

pytest_plugins = ["tests.fake_host"]

DUE = [*talk(11), user()]
ITEM = {"type": "message", "content": [{"type": "output_text", "text": GOOD}]}
EMPTY_END = {"type": "response.completed", "response": {"output": []}}
ITEM_DONE = {"type": "response.output_item.done", "item": ITEM}


@pytest.mark.parametrize("server", OVERFLOWS)
async def test_after_each_kind_of_overflow_the_pieces_are_smaller(
    summarizing, gateway, server
):
    answer, window = OVERFLOWS[server]
    gateway.faults.append(answer)
    sent = await inlet(summarizing(), [*talk(11, 1500), user()])
    first, *later = gateway.summaries
    assert covered(sent) == list(range(11))
    assert "SUMMARY" in text(sent)
    assert all(
        r.tokens + r.body["max_tokens"] <= (window or first.tokens * 0.75)
        for r in later
    )
    assert len(later) <= 8


async def test_a_tokenizer_that_is_better_at_russian_is_not_taken_for_truncation(
    summarizing, gateway
):
    said = (
        "Мы договорились перенести выпуск на пятницу, когда миграция будет проверена. "
        * 40
    )
    gateway.faults.append(
        Raw(200, completion(GOOD, prompt_tokens=int(6 * len(said) / 4.5)))
    )
    assert (
        summary_in(await inlet(summarizing(), [user(), reply(said)] * 11 + [user()]))
        == GOOD
    )


async def test_a_count_at_a_windows_size_is_tried_with_less_and_shrinks_no_other_chat(
    summarizing, gateway
):
    gateway.faults.append(Raw(200, completion(f"{GOOD} doubtful", prompt_tokens=2048)))
    subject, came = summarizing(), [*talk(11, 350), user()]
    sent = await inlet(subject, came)
    assert (covered(sent), "doubtful" in text(sent)) == (list(range(11)), False)
    first, second, _ = gateway.summaries
    assert second.tokens < 2048 < first.tokens
    await inlet(subject, [*talk(11, 350, start=20), user()])
    assert [r.tokens for r in gateway.summaries[3:]] == [first.tokens]


QUOTED = "maximum context length is 2000 tokens"


@pytest.mark.parametrize(
    "fault",
    [
        Raw(400),
        Raw(413),
        Raw(504),
        error("Prompt too long"),
        error(f"Bad input: {QUOTED}"),
        ok("Error: context length is 3000"),
    ],
    ids=["blank 400", "413", "504", "no limit", "quotes the chat", "the model's words"],
)
async def test_one_chats_failure_leaves_the_next_its_whole_call(
    summarizing, gateway, fault
):
    other = [*talk(11, 1500, start=20), user()]
    await inlet(summarizing(), other)
    (whole,) = gateway.summaries
    gateway.faults.append(fault)
    subject = summarizing()
    await inlet(subject, [user(QUOTED), reply(), *DUE])
    assert not gateway.faults
    gateway.reset()
    await inlet(subject, other)
    assert [request.body for request in gateway.summaries] == [whole.body]


async def test_a_stated_limit_serves_other_chats_for_an_hour(
    summarizing, gateway, clock
):
    gateway.faults.append(OVERFLOWS["anthropic"][0])
    subject, caps = summarizing(), []
    for start, seconds in ((0, 0), (20, 0), (40, 3600)):
        clock.skip(seconds)
        await inlet(subject, [*talk(11, start=start), user()])
        caps.append(gateway.summaries[-1].body["max_tokens"])
    assert caps[1:] == [4097 // 4, 4000]


@pytest.mark.parametrize("status", [408, 504, 524])
async def test_after_a_proxys_timeout_the_piece_is_smaller(
    summarizing, gateway, status
):
    def impatient(request):
        if request.tokens > 6000:
            return Raw(status, "<html>Timeout</html>")
        return gateway.summary(request)

    gateway.faults.extend([impatient] * 9)
    sent = await inlet(summarizing(), [*talk(11, 1500), user()])
    assert summary_in(sent)
    assert covered(sent) == list(range(11))
    assert [request.tokens > 6000 for request in gateway.summaries].count(True) == 1


@pytest.mark.parametrize("kind", USABLE)
async def test_a_good_summary_is_taken_out_of_its_wrapping(summarizing, gateway, kind):
    gateway.faults.append(USABLE[kind])
    assert summary_in(await inlet(summarizing(), DUE)) == GOOD


@pytest.mark.parametrize(
    "said",
    [
        "They strip <think>x</think> tags.",
        "It ends at `</think>`.",
        "The </think> tag leaked.",
        "</think>\nis what the template left behind.",
    ],
)
async def test_a_summary_that_quotes_think_tags_stays_whole(summarizing, gateway, said):
    gateway.faults.append(ok(said := f"{GOOD}\n{said}"))
    assert summary_in(await inlet(summarizing(), DUE)) == said


@pytest.mark.parametrize("kind", PASSING)
async def test_a_passing_failure_is_retried_at_full_size(summarizing, gateway, kind):
    gateway.faults.append(PASSING[kind])
    assert "SUMMARY" in text(await inlet(summarizing(), DUE))
    first, second = gateway.summaries
    assert first.messages == second.messages


async def test_the_name_of_the_output_cap_is_remembered(summarizing, gateway):
    gateway.faults.append(PASSING["output cap"])
    subject = summarizing()
    for turns in (11, 17):
        await inlet(subject, [*talk(turns), user()])
    assert ["max_completion_tokens" in r.body for r in gateway.summaries] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("kind", USELESS)
async def test_a_useless_answer_means_phase_one_and_a_named_reason(
    summarizing, gateway, caplog, kind
):
    answer, reason = USELESS[kind]
    gateway.faults.extend([answer] * 9)
    session = Session(summarizing(summary_api_key=GATEWAY_KEY))
    assert await session.request(DUE) == DUE
    assert f"compress_failed | reason={reason} " in caplog.text
    assert len(gateway.summaries) <= 3
    assert {r.headers["authorization"] for r in gateway.summaries} == {
        f"Bearer {GATEWAY_KEY}"
    }
    told = caplog.text + session.statuses[-1]
    assert GATEWAY_KEY not in told
    assert "MARK" not in told


@pytest.mark.parametrize(
    ("answer", "summary"),
    [
        (
            {
                "status": "completed",
                "error": None,
                "output": [{"type": "reasoning"}, ITEM],
            },
            GOOD,
        ),
        (stream(ITEM_DONE, EMPTY_END), GOOD),
        (
            stream({"type": "response.output_text.delta", "delta": GOOD}, EMPTY_END),
            GOOD,
        ),
        (stream(ITEM_DONE), ""),
        (stream(ITEM_DONE, {"type": "response.failed", "response": {}}), ""),
        ({"status": "incomplete", "output": [ITEM]}, ""),
        ({"status": "cancelled", "output": [ITEM]}, ""),
        ({"status": "in_progress", "output": [ITEM]}, ""),
        (completion(GOOD), ""),
    ],
    ids=range(9),
)
async def test_the_responses_protocol_is_read_and_never_swapped(
    summarizing, gateway, caplog, answer, summary
):
    gateway.faults.extend([Raw(200, answer)] * 3)
    sent = await inlet(summarizing(summary_base_url=f"{gateway.url}/responses/"), DUE)
    assert summary_in(sent) == summary
    assert {request.path for request in gateway.summaries} == {"/v1/responses"}
    assert not summary or "summary_call | protocol=responses" in caplog.text


async def test_a_hanging_call_ends_and_shrinks_no_other_chats(
    cf, summarizing, gateway, caplog, monkeypatch
):
    held = Held(gateway)
    session = Session(subject := summarizing(summary_timeout_seconds=0))
    with monkeypatch.context() as patch:
        patch.setattr(cf, "CALL_SECONDS", 0.2)
        assert await session.request(DUE) == DUE
        await session.end()
    assert caplog.text.count("compress_failed | reason=timeout") == 2
    held.release.set()
    await inlet(subject, [*talk(11, 1500, start=20), user()])
    await settled(subject)
    (later,) = [r for r in gateway.summaries if "MARK-0020" in r.text]
    assert (later.body["max_tokens"], later.tokens > 9000) == (4000, True)


async def test_a_secret_in_the_address_is_sent_but_not_logged(
    summarizing, gateway, caplog
):
    caplog.set_level("DEBUG")
    caplog.set_level("DEBUG", "context_filter")
    address = gateway.url.replace("//", "//me:hunter2@") + "?key=SECRET"
    assert summary_in(await inlet(summarizing(summary_base_url=address), DUE))
    assert gateway.summaries[0].headers["authorization"] == "Basic bWU6aHVudGVyMg=="
    assert gateway.summaries[0].path == "/v1/chat/completions?key=SECRET"
    assert "httpcore" in caplog.text
    assert "hunter2" not in caplog.text
    assert "SECRET" not in caplog.text


async def test_a_dead_proxy_is_named(summarizing, caplog, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert await inlet(summarizing(), DUE) == DUE
    assert "reason=proxy_failed" in caplog.text


@pytest.mark.parametrize(
    "env",
    [
        {"all_proxy": "socks5://{}"},
        {"http_proxy": "https://{}"},
        {"https_proxy": "http://{}", "no_proxy": "fd00::/8"},
        {"http_proxy": "http://{}", "no_proxy": "other, 127.0.0.1"},
    ],
)
async def test_a_proxy_that_the_host_would_not_use_is_not_used(
    summarizing, monkeypatch, env
):
    for name, value in ({"no_proxy": ""} | env).items():
        monkeypatch.setenv(name, value.format(f"127.0.0.1:{free_port()}"))
    assert "SUMMARY" in text(await inlet(summarizing(), DUE))


async def test_a_live_proxy_carries_the_call(summarizing, gateway, monkeypatch):
    monkeypatch.setenv("http_proxy", gateway.root)
    monkeypatch.setenv("no_proxy", "")
    address = f"http://127.0.0.1:{free_port()}/v1"
    assert "SUMMARY" in text(await inlet(summarizing(summary_base_url=address), DUE))
    assert gateway.summaries[0].path == f"{address}/chat/completions"


async def test_an_untrusted_certificate_is_named(summarizing, caplog, respx_mock):
    failure = httpx.ConnectError(str(ssl.SSLError("[SSL: CERTIFICATE_VERIFY_FAILED]")))
    respx_mock.post("https://localhost/v1/chat/completions").mock(side_effect=failure)
    assert (
        await inlet(summarizing(summary_base_url="https://localhost/v1/"), DUE) == DUE
    )
    assert "reason=tls_failed" in caplog.text
