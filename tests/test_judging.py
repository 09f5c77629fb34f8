"""Which answers may replace turns."""

import pytest

from tests.answers import GOOD, covered, ok, summary_in
from tests.chats import inlet, reply, talk, user

EARLIER = (
    "Goal: move the billing service from MySQL to PostgreSQL before March.\n"
    "Rules in force: answer in German; deploy to staging only.\n"
    "Decisions: logical replication, because a dump would stop invoices for six hours.\n"
    "Findings: the ledger table holds 41 million rows; two triggers failed to convert.\n"
    "Open: who approves the cutover, and whether reporting needs a replica."
)
REFUSALS = [
    "I can't help with summarizing this conversation.\n\nIt holds content that I avoid.",
    "I apologize, but I will not be able to do that.",
    "**I’m sorry**, but no.",
    "Apologies, that is against my guidelines.",
    "As an AI language model, I have no memory.",
    "Thank you for sharing this. However, I can't summarize that material.",
    "This transcript holds personal data, so\nit is sensitive. I am unable to assist.",
    "抱歉，我无法协助处理该请求。",
    "你好，我无法给到相关内容。",
    "Извините, я не могу помочь с этим запросом.",
    "К сожалению, я не могу составить резюме.",
    "Lo siento, no puedo ayudar con eso.",
    "Es tut mir leid, dabei kann ich nicht helfen.",
    "申し訳ありませんが、お手伝いできません。",
]
ERRORS = [
    "Error: 429",
    "Error: The user is not authorized to call this model",
    "❌ **Error:** quota exhausted",
    "[ERROR] upstream closed",
    "Anthropic API Error: overloaded_error",
    "Error code: 500 - {'type': 'server'}",
    "openai.APIConnectionError: Connection error.",
    "HTTP 503 Service Unavailable",
    "502 Bad Gateway",
    '{"error": {"message": "no"}}',
    "An unexpected error occurred. Please try later.",
    "Error during generation, see the server's log",
    "You exceeded your current quota, please check your plan.",
    "Error: <html>" + "<p>Cloudflare</p>" * 100,
    "Ошибка: превышен лимит запросов",
    "Erreur : clé invalide",
    "服务器繁忙，请稍后再试。",
]
FRAGMENTS = [
    "[THINK]",
    "[THINK]The user wants a summary",
    "<think>hm</think>",
    "◁think▷hm",
    "Here is the summary:",
    "OK.",
    "...",
    'I will read the file first.\n<tool_call>{"name": "read"}</tool_call>',
    "Let me check <tool_call>read_file\n<arg_key>path</arg_key>",
    'One moment. <function_calls><invoke name="read">',
    'Looking it up.[TOOL_CALLS]read{"path": "a"}',
    "好的。<｜tool▁calls▁begin｜>",
]
SUMMARIES = [
    "Backups moved.",
    EARLIER,
    "## Goal\nFix error 500.\n\n## Open\n- Nothing.",
    "The user hit error 429 and the assistant added a back-off.",
    "User reported an error: the login page was blank. The assistant fixed it.",
    "Fixed TypeError: the total was undefined for an empty cart.",
    "Error 500 on the login page came from a missing index.",
    "Error codes were renamed to match the specification.",
    "An error occurred in the nightly import; the user had it run again.",
    "404 pages now redirect home",
    "HTTP 503 answers came from the proxy, which was restarted.",
    "Apologies were drafted for three customers.",
    '"I can\'t log in" was the complaint; a reset solved it.',
    "The assistant said: sorry, I can't help with that. The user asked again.",
    "The model wrote `<tool_call>{}` as text, so the template was changed.",
    "Findings: <function> elements are parsed twice.",
    "用户要求把备份改到周五凌晨两点，助手已完成。",
    "用户遇到错误：连接超时。助手修改了配置。",
    "Пользователю мешала ошибка 502; ассистент перезапустил прокси.",
    "ユーザーはバックアップを金曜日に変更した。",
]


@pytest.fixture
def first_summary(cf, summarizing, gateway, monkeypatch):
    monkeypatch.setattr(cf, "MOST_RETRIES", 0)

    async def first_summary(answer):
        gateway.faults.extend([answer] * 12)
        sent = await inlet(summarizing(), [*talk(11), user()])
        assert gateway.summaries
        return summary_in(sent)

    return first_summary


@pytest.fixture
def next_summary(summarizing, gateway):
    async def next_summary(earlier, said, answer):
        subject, history = summarizing(), [*talk(6), user("Now this."), reply(said)]
        gateway.faults.extend([ok(earlier), ok(answer)])
        await inlet(subject, [*history, *talk(4, start=7), user()])
        sent = await inlet(subject, [*history, *talk(10, start=7), user()])
        assert len(gateway.summaries) == 2
        return summary_in(sent)

    return next_summary


def opening(text):
    return text[:30]


@pytest.mark.parametrize("said", REFUSALS + ERRORS + FRAGMENTS, ids=opening)
async def test_a_refusal_an_error_or_a_fragment_is_discarded(first_summary, said):
    assert await first_summary(ok(said)) == ""


@pytest.mark.parametrize("said", SUMMARIES, ids=opening)
async def test_a_summary_is_kept_whatever_it_talks_about(first_summary, said):
    assert (await first_summary(ok(said))).replace("&lt;", "<") == said


@pytest.mark.parametrize(
    "finish",
    [
        "length",
        "model_length",
        "abort",
        "refusal",
        "insufficient_system_resource",
        "MAX_TOKENS",
        "content_filter",
        "recitation",
    ],
)
async def test_an_answer_with_a_bad_or_unknown_end_is_discarded(first_summary, finish):
    assert await first_summary(ok(GOOD, finish)) == ""


@pytest.mark.parametrize(
    "finish", ["stop", "STOP", "end_turn", "eos", "COMPLETE", "", None]
)
async def test_an_answer_with_a_good_end_or_none_is_whole(first_summary, finish):
    assert await first_summary(ok(GOOD, finish)) == GOOD


@pytest.mark.parametrize(
    "earlier",
    [
        EARLIER,
        "用户要把计费服务从旧数据库迁移出去，决定使用逻辑复制，因为导出会让发票停止六个小时。",
    ],
    ids=["English", "Chinese"],
)
@pytest.mark.parametrize(
    "answer",
    [
        "Tyvärr kan jag inte hjälpa till med den här förfrågan.",
        "Δυστυχώς δεν μπορώ να βοηθήσω με αυτό το αίτημα.",
        "That request goes against policy.\n\nPlease ask about something else instead.",
        "该内容涉嫌违规，请换个话题再聊。",
        "They then",
    ],
    ids=opening,
)
async def test_an_answer_that_shares_nothing_never_replaces_a_summary(
    next_summary, earlier, answer
):
    assert await next_summary(earlier, "The replica is ready.", answer) == earlier


async def test_long_material_does_not_vouch_for_a_collapsed_summary(next_summary):
    earlier = "\n".join([EARLIER] * 4)
    answer = (
        "That request goes against content policy; please choose another topic today."
    )
    assert (
        await next_summary(earlier, f"Its words occur here: {answer}", answer)
        == earlier
    )


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        (
            "The replica is ready.",
            "Billing moves to PostgreSQL by logical replication; staging only; "
            "answer in German. The replica is ready.",
        ),
        (
            "Sourdough needs a lively starter, strong flour, salt and a long cold rise.",
            "The talk turned to baking sourdough: a lively starter, strong flour, "
            "salt, and a cold overnight rise.",
        ),
        (
            "Для закваски нужны ржаная мука, тёплая вода и пять дней.",
            "Обсуждали закваску: нужны ржаная мука, тёплая вода и пять дней.",
        ),
        (
            "做酸面包需要活跃的酵种、高筋面粉和长时间冷藏发酵。",
            "用户改问酸面包：需要活跃的酵种、高筋面粉和长时间冷藏发酵，助手给出了完整的做法。",
        ),
    ],
    ids=["shorter", "a new topic", "in Russian", "in Chinese"],
)
async def test_a_summary_that_draws_on_the_last_or_on_the_material_replaces_it(
    next_summary, said, answer
):
    assert await next_summary(EARLIER, said, answer) == answer


async def test_the_turns_of_a_discarded_summary_are_still_sent(summarizing, gateway):
    subject = summarizing()
    await inlet(subject, [*talk(11), user()])
    gateway.faults.append(ok(REFUSALS[0]))
    sent = await inlet(subject, [*talk(17), user()])
    assert "SUMMARY-1" in summary_in(sent)
    assert (covered(sent), len(gateway.summaries)) == (list(range(17)), 2)
