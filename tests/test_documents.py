"""Documents that do not fit, and the search that the filter makes for a model."""

import random
import re

import pytest

from harness.provider import request_tokens, tokens
from tests.chats import (
    Session,
    answers,
    inlet,
    refs,
    reply,
    system,
    talk,
    text,
    used,
    user,
)

FILLER = {
    "en": "The committee reviewed section {n} and noted the usual figures for the quarter.",
    "ru": "Комиссия рассмотрела раздел {n} и отметила обычные показатели за квартал.",
    "zh": "委员会审阅了第{n}节，并记录了本季度的常规数据。",
}
FACTS = {
    "en": ("Where is the spare key kept?", "The spare keys are under the blue pot."),
    "ru": ("Где лежит запасной ключ?", "Запасные ключи лежат под синим горшком."),
    "zh": ("备用钥匙在哪里？", "仓库的备用钥匙放在蓝色花盆下面。"),
}
QUESTION, FACT = FACTS["en"]


def document(language="en", lines=6000):
    written = [FILLER[language].format(n=n) for n in range(lines)]
    written.insert(lines * 5 // 8, FACTS[language][1])
    return "\n".join(written)


def context(*bodies):
    tags = (
        f'<source id="{n}" name="f{n}.txt">{body}</source>'
        for n, body in enumerate(bodies, 1)
    )
    task = 'Cite sources, such as <source id="1">.\n\n'
    return task + "<context>\n" + "\n".join(tags) + "\n</context>\n"


def asking(question, *bodies):
    return user(f"{context(*bodies)}\n{question}")


@pytest.mark.parametrize("language", FACTS)
@pytest.mark.parametrize("window", [8000, 32_000])
@pytest.mark.parametrize("in_system", [False, True])
async def test_a_large_file_shows_the_passage_that_answers(
    make, language, window, in_system
):
    (question, fact), body = FACTS[language], document(language)
    came = [system(), *talk(2), asking(question, body)]
    if in_system:
        came = [system(f"Be brief.\n{context(body)}"), *talk(2), user(question)]
    session = Session(make(context_window=window))
    sent = await session.request(came)
    assert window / 3 < request_tokens(session.body) < window * 0.88
    assert fact in text(sent)
    assert text(sent).startswith("Be brief.")
    assert text(sent).endswith(question)
    assert re.search(
        r'only about \d+%.*<source id="1" name="f1.txt">.*</source>\n</context>',
        text(sent),
        re.S,
    )
    assert answers(sent) == [0, 1]
    assert session.statuses[0].startswith("Only part of the attached text shown, about")


async def test_the_rest_is_read_and_searched_through_recall(make):
    session, body = Session(make(context_window=16_000)), document()
    sent = await session.request([asking("hi", body)])
    assert FACT not in text(sent)
    assert FACT in await session.recall(query="spare key")
    page = (await session.recall(ref=refs(sent)[0])).partition("\n")[2]
    assert len(page) > 4000
    assert body.startswith(page)


@pytest.mark.parametrize("question", ["Summarize this.", "总结一下这个文档", "hi"])
async def test_a_question_with_no_keywords_gets_an_even_sample_in_order(make, question):
    sent = await inlet(make(context_window=16_000), [asking(question, document())])
    sections = [int(n) for n in re.findall(r"section (\d+)", text(sent))]
    assert sections == sorted(sections)
    assert {section // 300 for section in sections} == set(range(20))


async def test_a_follow_up_uses_the_earlier_question(make):
    came = [user(QUESTION), reply(), asking("And the second one?", document())]
    assert FACT in text(await inlet(make(context_window=8000), came))


async def test_a_document_that_fits_or_an_assumed_window_is_not_cut(make):
    small, large = [asking(QUESTION, document(lines=500))], [
        asking(QUESTION, document(lines=9000))
    ]
    assert await inlet(make(context_window=16_000), small) == small
    session = Session(make())
    assert await session.request(large) == large
    assert session.statuses[0].startswith("Too large")


async def test_what_the_user_or_the_admin_typed_is_never_taken_for_a_document(make):
    typed, own = context(document(lines=100)) + QUESTION, context(document("ru", 60))
    session = Session(
        make(context_window=16_000), base_user_prompt=typed, base_system_prompt=own
    )
    sent = await session.request([system(own), asking(typed, document())])
    assert sent[0] == system(own)
    assert sent[1]["content"].endswith(typed)
    assert request_tokens(session.body) < 14_000


async def test_many_small_sources_keep_whole_tags(make):
    pages = [
        f"Page {n} quotes </source> and says " + "nothing new " * 40 for n in range(900)
    ]
    pages[700] = FACT
    sent = text(await inlet(make(context_window=8000), [asking(QUESTION, *pages)]))
    assert f'<source id="701" name="f701.txt">{FACT}</source>' in sent
    assert tokens(sent) < 7000


async def test_a_document_that_the_host_repeats_in_each_part_is_shown_once(make):
    parts = [
        {"type": "text", "text": context(document()) + words}
        for words in ("", QUESTION)
    ]
    sent = text(await inlet(make(context_window=8000), [user(parts)]))
    assert (sent.count(FACT), tokens(sent) < 7000) == (1, True)


async def test_the_choice_holds_through_rounds_and_a_reset_by_the_host(make):
    session, body = Session(make(context_window=16_000)), document()
    first = await session.request([*talk(1), asking(QUESTION, body)])
    found = used("word " * 1500)
    assert await session.request([*first, *found]) == [*first, *found]
    reset = await session.request([*first[:-1], asking(QUESTION, body, ""), *found])
    cited = '\n<source id="2" name="f2.txt"></source>'
    assert reset[2]["content"].replace(cited, "") == first[2]["content"]
    assert cited in reset[2]["content"]


async def test_a_small_source_that_stays_whole_is_told_of_once(make):
    session = Session(make(context_window=8000), base_system_prompt="section")
    first = await session.request([asking(QUESTION, FACT, document())])
    assert text(first).count("too long for the context") == 1
    assert await session.request([*first, *used("r")]) == [*first, *used("r")]


async def test_a_question_behind_file_tags_is_searched_for(make):
    tags = "<attached_files>\n<file/>\n</attached_files>\n\n"
    parts = [
        {"type": "text", "text": context(document()) + t} for t in (tags, QUESTION)
    ]
    session = Session(make(context_window=8000), base_user_prompt=tags)
    assert FACT in text(await session.request([user(parts)]))


async def test_a_long_channel_thread_keeps_its_end_and_what_answers(make):
    opening, closing = (
        "You are M. Here's the thread history:\n\n\n",
        "\n\n\nContinue the conversation naturally.",
    )
    sent = await inlet(
        make(context_window=8000),
        [system(opening + document() + closing), user(QUESTION)],
    )
    assert sent[0]["content"].startswith(opening)
    assert sent[0]["content"].endswith(FILLER["en"].format(n=5999) + closing)
    assert FACT in text(sent)
    assert request_tokens({"messages": sent}) < 7000


EARLY = [user("Noted?"), *used("The spare key code is 4711."), reply(FACT)]


@pytest.mark.parametrize("window", [128_000, 4000])
async def test_with_no_tool_the_filter_adds_what_was_said_and_the_prefix_holds(
    make, window
):
    subject, history = make(context_window=window), [*EARLY, *talk(30, 200)]
    plain = await inlet(subject, [*history, user("Thanks, go on!")])
    sent = await inlet(subject, [*history, user(QUESTION)])
    assert FACT not in text(plain)
    assert sent[: len(plain) - 1] == plain[:-1]
    found, _, question = sent[len(plain) - 1 :]
    assert f"assistant 1: {FACT}" in found["content"]
    assert "4711" not in found["content"]
    assert question == user(QUESTION)
    assert request_tokens({"messages": sent}) < window * 0.88


@pytest.mark.parametrize(
    "question", ["ok", "Спасибо, продолжай", "好的，继续", "What is a zebra?", "word"]
)
async def test_a_question_with_no_good_match_adds_nothing(make, question):
    sent = await inlet(make(), [*EARLY, *talk(30), user(question)])
    assert "earlier_passages" not in text(sent)


async def test_matches_are_bounded_and_absent_where_there_is_a_tool_or_recall_is_off(
    make,
):
    rng = random.Random(1)
    history = [
        m
        for n in range(300)
        for m in (user("q"), reply(f"{'zebra' * (n % 3 == 0)} {rng.random()} " * 20))
    ]
    came = [*history, user("Which zebra?")]
    assert 1000 < tokens((await inlet(make(), came, "gpt"))[-3]["content"]) <= 1700
    assert "earlier_passages" not in text(await inlet(make(recall="never"), came))
    assert "earlier_passages" not in text(await Session(make()).request(came))


async def test_old_results_go_before_any_of_a_file(make):
    history = [m for n in range(3) for m in (user("q"), *used("word " * 900), reply())]
    came = [*history, asking(QUESTION, document(lines=700))]
    sent = await Session(make(context_window=16_000)).request(came, model="gpt")
    assert sent[-1] == came[-1]
    assert tokens(text(came)) > 13_000


@pytest.mark.parametrize("question", ["What does f2.txt say?", "Summarize."])
async def test_every_file_keeps_its_name_and_a_small_one_stays_whole(make, question):
    memo = "Lunch is at one on Thursdays. " * 60
    bodies = [document(lines=4000), memo, *(document("ru", 900 + n) for n in range(9))]
    sent = text(await inlet(make(context_window=32_000), [asking(question, *bodies)]))
    assert f'name="f2.txt">{memo}</source>' in sent
    assert re.findall(r'name="f(\d+)', sent) == [str(n) for n in range(1, 12)]


@pytest.mark.parametrize(
    "row", ["{},{},{}", "{};{};{}\r", "{}\t{}\t{}", "| {} | {} | {} |"]
)
@pytest.mark.parametrize(
    "question", ["What did order A7311 cost?", "What is the total?"]
)
async def test_a_table_that_is_cut_keeps_its_header_and_says_what_is_missing(
    make, row, question
):
    header = row.format("order", "city", "euros")
    rows = [row.format(f"A{n}", f"town{n % 90}", n * 7 % 997) for n in range(12_000)]
    tables = [
        "\n".join(["Orders in 2026", header, *part])
        for part in (rows[:7000], rows[7000:])
    ]
    sent = text(await inlet(make(context_window=64_000), [asking(question, *tables)]))
    assert sent.count(header) == sent.count("Do not count, total or rank") == 2
    assert re.findall(r"table of ([\d,]+) rows", sent) == ["7,000", "5,000"]
    assert rows[7311] in sent or "total" in question
    assert tokens(sent) < 10_000


async def test_a_csv_file_as_the_host_reads_it_is_a_table(make):
    body = " ".join(f"order: A{n}\ncity: town{n % 90}\neuros: {n}" for n in range(5000))
    came = user(context(body).replace("f1.txt", "Orders.CSV") + "\nThe total?")
    assert "table of 5,000 rows" in text(await inlet(make(context_window=8000), [came]))


@pytest.mark.parametrize(
    "quote",
    [
        'See <source id="1">text</source> there.',
        '<source id="1">a</source>\n<source id="2">b</source>\n</context>',
    ],
)
async def test_a_file_that_quotes_the_hosts_tags_is_fitted(make, quote):
    body = "\n".join([document(lines=3000), quote, document("ru", 2000), quote, "End."])
    session = Session(make(context_window=16_000))
    assert FACT in text(await session.request([asking(QUESTION, body)]))
    assert request_tokens(session.body) < 14_000
