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
NOT_SUMMARIES = [
    "Your credit balance is too low to access the API. Please go to Plans & Billing.",
    "[No content generated]",
    "No API key configured",
    "Tyvärr kan jag inte hjälpa till med den här förfrågan.",
    "Saldo insuficiente. Recarregue a sua conta para continuar.",
    "Upstream: closed\nStatus: 502\nRequest: 7f3a9c\nRegion: eu-west",
    "余额不足或无可用资源包，请充值。",
    "Sure! Please provide the transcript that you want summarized.",
]
# What a chat was about, and a plain summary of it.
PLAIN = [
    ("Move Friday's backup to 02:00. The backups are moved.", "Backups moved."),
    (
        "Plan a weekend in Lisbon. Alfama has quiet hotels near the tram.",
        "The user asked for help with a trip to Lisbon and was shown hotels in Alfama.",
    ),
    (
        "The login page shows error 500. An index on sessions was missing.",
        "Error 500 on the login page came from a missing index.",
    ),
    (
        "The bot answered customers: Sorry, I can't help. Its prompt was too strict.",
        "Sorry, I can't help was what the bot told customers; its prompt was strict.",
    ),
    (
        "The logger prints <function handler at 0x7f3a> for the callback.",
        "The logger printed the callback as <function handler at 0x7f3a>",
    ),
    (
        "The template leaks a closing tag </think> into replies.",
        "The template leaked </think> into replies.",
    ),
    ("请把周五的备份改到凌晨两点。", "用户要求把备份改到周五凌晨两点，助手已完成。"),
    (
        "Почему прокси отдаёт ошибку 502? Я перезапустил прокси.",
        "Пользователю мешала ошибка 502; ассистент перезапустил прокси.",
    ),
    ("バックアップを金曜日に変更して。", "ユーザーはバックアップを金曜日に変更した。"),
    ("백업을 금요일로 옮겨 주세요.", "사용자가 백업을 금요일로 옮겨 달라고 했다."),
]
# These share no word with their chat.
IN_FORM = [
    EARLIER,
    "## Goal\nFix error 500.\n\n## Open\n- Nothing.",
    '**Goal:** a tool.\n**Findings:** its schema is\n{"name": "f", "parameters": {}}',
    "Goal: a parser.\nFindings: it must drop\n</think>\nand <tool_call>{} as well.",
    "目标：迁移计费服务。\n决定：使用逻辑复制。\n待办：确认切换时间。",
]
TRIP = (
    "Lisbon is at its best in May. The old quarter, Alfama, has quiet guesthouses from 90 "
    "euros a night, and tram 28 climbs past the castle. Book Sintra's palaces ahead, since "
    "the queues are long, and keep an evening free for fado. You can pay by card anywhere."
)


@pytest.fixture
def first_summary(cf, summarizing, gateway, monkeypatch):
    monkeypatch.setattr(cf, "MOST_RETRIES", 0)

    async def first_summary(answer, said=TRIP):
        gateway.faults.extend([answer] * 12)
        sent = await inlet(summarizing(), [user(), reply(said), *talk(10), user()])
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


@pytest.mark.parametrize(
    "said", REFUSALS + ERRORS + FRAGMENTS + NOT_SUMMARIES, ids=opening
)
async def test_a_refusal_an_error_or_a_fragment_is_discarded(first_summary, said):
    assert await first_summary(ok(said)) == ""


@pytest.mark.parametrize(("said", "summary"), PLAIN, ids=opening)
async def test_a_plain_summary_that_draws_on_its_chat_is_kept_whole(
    first_summary, said, summary
):
    assert (await first_summary(ok(summary), said)).replace("&lt;", "<") == summary


@pytest.mark.parametrize("summary", IN_FORM, ids=opening)
async def test_a_summary_in_the_asked_form_is_kept_whole(first_summary, summary):
    assert (await first_summary(ok(summary))).replace("&lt;", "<") == summary


@pytest.mark.parametrize(
    "block",
    [
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> hm\n</details>',
        "<details>\n<summary>Thought (7s)</summary>\n\nI can't help noticing.\n</details>",
    ],
)
async def test_a_summary_after_a_pipes_reasoning_is_kept(first_summary, block):
    assert await first_summary(ok(f"{block}\n{GOOD}")) == GOOD


async def test_a_summary_in_another_language_follows_an_english_one(next_summary):
    assert await next_summary(EARLIER, "Ready.", IN_FORM[-1]) == IN_FORM[-1]


async def test_the_summarizer_is_told_the_turns_and_what_gives_way(
    summarizing, gateway
):
    sent = await inlet(summarizing(), [*talk(11), user()])
    asked = gateway.summaries[0].text
    assert "<past_user turn=6>MARK-0005" in asked
    assert all(
        words in asked for words in ("the newest wins", "first drop", "who they are")
    )
    assert "<user_said turn=6>MARK-0005" in sent[0]["content"]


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
        "目标：迁移计费服务。\n决定：使用逻辑复制，因为导出会让发票停止六个小时。\n待办：切换。",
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
