"""What does not change stands before what does, and nothing is lost by moving."""

import json
import re

import pytest

from harness.provider import said
from tests.chats import (
    IMAGE,
    Session,
    reply,
    system,
    talk,
    text,
    used,
    user,
)
from tests.fake_host import TEMPLATE

BOOK = "Die Kündigungsfrist beträgt drei Monate. " * 50
ANNEX = "付録：休暇は二十日です。" * 50
MEMORIES = (
    "<memory_context>\n[User Memory]\n- Is called Ada\n\n"
    "[Relevant Context]\n- {}\n</memory_context>"
)


@pytest.fixture(autouse=True)
def template(cf, monkeypatch):
    """As a host would tell it."""

    async def told(caller):
        return TEMPLATE

    monkeypatch.setattr(cf, "rag_template", told)


def whole(body):
    return {"source": {"type": "file"}, "document": [body]}


def passage(body):
    return whole(body) | {"distances": [0.5]}


def context(*sources, pages=(), template=TEMPLATE):
    named = [(f"f{n}", source["document"][0]) for n, source in enumerate(sources)]
    tags = [
        f'<source id="{n}" name="{name}">{body}</source>'
        for n, (name, body) in enumerate([*named, *((page, "") for page in pages)], 1)
    ]
    return template.replace("{{CONTEXT}}", "\n".join(tags)) + "\n"


async def asked(subject, history, question, *sources, template=TEMPLATE, **options):
    session = Session(subject, sources=sources, user_prompt=question, **options)
    added = context(*sources, template=template) if sources else ""
    await session.request([*history, user(added + question)])
    return session


def sent(session):
    return session.body["messages"]


async def test_each_request_begins_with_all_of_the_one_before(make):
    subject, history, before = make(), [system()], []
    for question in ("Frist?", "Und der Urlaub?", "Danke."):
        now = sent(await asked(subject, history, question, whole(BOOK), whole(ANNEX)))
        assert now[: len(before)] == before
        assert now[:2] == [system(), user(context(whole(BOOK), whole(ANNEX)).strip())]
        assert now[3:] == [*history[1:], user(question)]
        before, history = now, [*history, user(question), reply()]


async def test_a_file_that_is_added_changed_or_removed_is_right_at_once(make):
    subject = make()
    for bodies in ([BOOK], [BOOK, ANNEX], [ANNEX], ["A new version."], []):
        session = await asked(subject, talk(2), "And?", *map(whole, bodies))
        assert re.findall(r'name="f\d">(.*?)</source>', text(sent(session))) == bodies


async def test_documents_stand_before_a_summary_and_are_not_summarized(
    summarizing, gateway
):
    first, _, record, *_ = sent(
        await asked(summarizing(), talk(11), "So?", whole(BOOK))
    )
    assert BOOK in said(first)
    assert "SUMMARY" in said(record)
    assert BOOK not in gateway.summaries[0].text


async def test_passages_stay_with_their_question_under_the_same_ids(make):
    now = sent(await asked(make(), talk(1), "So?", whole(BOOK), passage(ANNEX)))
    assert f'<source id="1" name="f0">{BOOK}' in said(now[0])
    assert re.search(f'(?s)<source id="2" name="f1">{ANNEX}.*So\\?$', said(now[-1]))
    assert text(now).count("Cite as") == 1


async def test_a_template_with_the_question_in_it_stays_with_the_question(make):
    own = "Answer <q>So?</q> from:\n{{CONTEXT}}\nIn German."
    now = sent(await asked(make(), talk(1), "So?", whole(BOOK), template=own))
    assert BOOK in said(now[0])
    assert "So?" not in said(now[0])
    assert re.fullmatch(
        r"(?s)Answer <q>So\?</q> from:.*In German.\nSo\?", said(now[-1])
    )


@pytest.mark.parametrize(
    ("valves", "options", "source"),
    [
        ({}, {}, passage(BOOK)),
        ({"arrange_for_cache": False}, {}, whole(BOOK)),
        ({}, {"model": {"id": "chat", "pipe": {"type": "pipe"}}}, whole(BOOK)),
    ],
)
async def test_what_is_not_to_move_is_sent_as_it_came(make, valves, options, source):
    session = await asked(make(**valves), talk(2), "So?", source, **options)
    assert sent(session) == session.came["messages"]


async def test_a_paste_of_the_hosts_tags_is_the_users_own_text(make):
    paste = f"What is this?\n{context(whole(BOOK))}{MEMORIES.format('Likes tea')}"
    session = await asked(make(), [system(), *talk(2)], paste)
    assert sent(session) == session.came["messages"]
    session = await asked(make(), talk(2), paste, whole(ANNEX))
    assert sent(session)[-1] == user(paste)


async def test_documents_that_an_admin_keeps_in_the_system_text_stay_there(make):
    came = [system(f"Be brief.\n{context(whole(BOOK))}"), *talk(2), user()]
    session = Session(make(), sources=[whole(BOOK)], system_prompt="Be brief.")
    assert await session.request(came) == came


async def test_a_question_keeps_its_image_and_loses_only_the_documents(make):
    parts = [{"type": "text", "text": f"{context(whole(BOOK))}And this?"}, IMAGE]
    session = Session(make(), sources=[whole(BOOK)], user_prompt="And this?")
    now = await session.request([*talk(1), user(parts)])
    assert BOOK in said(now[0])
    assert now[-1] == user([{"type": "text", "text": "And this?"}, IMAGE])


async def test_a_document_that_is_cut_stays_with_the_question_that_chose_its_parts(
    make,
):
    subject = make(context_window=4000)
    now = sent(await asked(subject, talk(1), "Frist?", whole(BOOK * 30)))
    assert now[:2] == talk(1)
    assert "only about" in said(now[-1])


@pytest.mark.parametrize("sources", [[], [whole(BOOK)]])
async def test_each_round_begins_with_the_one_before_whatever_it_cites(make, sources):
    session, loop, pages = await asked(make(), talk(1), "Look.", *sources), [], []
    start = before = sent(session)
    for number in range(3):
        pages.append(f"https://a.test/{number}")
        loop += used(f"Page {number}", "fetch_url", key=f"c{number}", url=pages[-1])
        reset = user(context(*sources, pages=pages) + "Look.")
        body = session.base | {"messages": [*start[:-1], reset, *loop]}
        now = session.checked(await session.hook("request", body))
        assert now[: len(before)] == before
        tag = f'<source id="{len(sources) + number + 1}" name="{pages[-1]}"></source>'
        assert re.match(f"(?s)Page {number}.*{tag}", said(now[-1]))
        assert (text(now).count("Cite as"), text(now).count(BOOK)) == (1, len(sources))
        before = now


async def test_memories_for_a_question_go_with_it_and_lasting_ones_stay(make):
    subject, systems = make(), []
    for memory in ("Likes tea", "Живёт в Риге"):
        own = system(f"Be brief.\n{MEMORIES.format(memory)}\nSkills: none.")
        session = await asked(subject, [own, *talk(2)], "So?")
        first, *history, last = sent(session)
        chosen = f"<memory_context>\n[Relevant Context]\n- {memory}\n</memory_context>"
        assert (history, last) == (talk(2), user(f"{chosen}\n\nSo?"))
        assert (await session.round(used("ok")))[:-2] == [first, *history, last]
        systems.append(said(first))
    lasting = "<memory_context>\n[User Memory]\n- Is called Ada\n</memory_context>"
    assert systems == [f"Be brief.\n{lasting}\nSkills: none."] * 2


async def test_claudes_four_marks_follow_the_layout(summarizing):
    entry = {"id": "chat", "name": "claude-5", "top_provider": {}}
    subject = summarizing(cache_control="always")
    session = await asked(subject, talk(11), "So?", whole(BOOK), model=entry)
    now = await session.round(used("ok"))
    marked = [n for n, m in enumerate(now) if "cache_control" in json.dumps(m)]
    assert marked == [0, 2, len(now) - 4]
    assert "cache_control" in session.body
