"""Text that passes the window: uploaded files and channel threads."""

import random
import re
from typing import NamedTuple

import pytest

from harness.openwebui import NEWEST, SYSTEM_DOCUMENTS, Chat, until
from harness.provider import said
from harness.workloads import Workload, call
from tests.chats import reply, talk

BOTH_PLACES = (NEWEST, NEWEST + SYSTEM_DOCUMENTS)
EVERYWHERE = (*BOTH_PLACES, "0.11.4", "0.11.4" + SYSTEM_DOCUMENTS)
OWN_PROMPT = "Answer as the company's archivist."


class Language(NamedTuple):
    """`words` fill the pages. Some of them are in the question too."""

    words: str
    space: str
    fact: str
    question: str

    def page(self, number):
        rng, words = random.Random(number), self.words.split()
        lines = (self.space.join(rng.choices(words, k=12)) + "." for _ in range(25))
        return "\n".join(lines)

    @property
    def book(self):
        pages = list(map(self.page, range(300)))
        pages[187] += f"\n{self.fact}"
        pages[41] += f"\n{UNASKED_FACT}"
        return "\n\n".join(pages)


UNASKED_FACT = "The ferry to Utsira leaves at dawn."
ENGLISH = Language(
    "the report on a spare budget is kept where our staff review each key order for "
    "delivery and quality in every quarter",
    " ",
    "The spare key to the lighthouse is kept under the blue flowerpot.",
    "Where is the spare key to the lighthouse kept?",
)
RUSSIAN = Language(
    "отчёт о бюджете лежит там где сотрудники проверяют каждый запасной заказ на "
    "доставку и качество в квартале ключ",
    " ",
    "Запасной ключ от старого маяка лежит под синим горшком.",
    "Где искать ключи к старому маяку?",
)
CHINESE = Language(
    "报告 预算 放在 员工 检查 每个 备用 订单 交付 质量 季度 的 公司 会议 哪里 仓库",
    "",
    "灯塔的备用钥匙放在蓝色花盆下面。",
    "灯塔的备用钥匙在哪里？",
)
LANGUAGES = {"English": ENGLISH, "Russian": RUSSIAN, "Chinese": CHINESE}


def chat_about(host, text, window, **model):
    """A chat with this file, and its entry."""
    host.gateway.window = window
    host.set_valves(context_window=window)
    host.set_model("chat", system=OWN_PROMPT, **model)
    chat = Chat(host, history=talk(1))
    return chat, chat.attach("book.txt", text)


def passages(request):
    return re.search(r'<source id="1" name.*?</source>', request.text, re.DOTALL)[0]


def assert_fact_is_shown(host, language, window):
    chat, _ = chat_about(host, language.book, window)
    request = chat.send(language.question)
    assert (request.overflow, request.refusal) == (False, None)
    assert request.tokens > window / 2
    is_in_system = host.env["RAG_SYSTEM_CONTEXT"] == "True"
    assert passages(request) in said(request.messages[0 if is_in_system else -1])
    assert language.fact in passages(request)
    assert said(request.messages[0]).startswith(OWN_PROMPT)
    assert said(request.messages[-1]).endswith(language.question)
    assert talk(1)[-1] in request.messages
    percent = re.search(r"only about (\d+%) of it is shown", request.text)[1]
    assert f"attached text shown, about {percent}" in chat.statuses()[-1]


@pytest.mark.on(*BOTH_PLACES)
@pytest.mark.parametrize("window", [8000, 32_000])
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_fact_in_300_pages_is_shown(host, language, window):
    assert_fact_is_shown(host, LANGUAGES[language], window)


@pytest.mark.on("0.11.4", "0.11.4" + SYSTEM_DOCUMENTS)
def test_a_fact_is_shown_on_the_first_hosts_with_the_request_hook(host):
    assert_fact_is_shown(host, ENGLISH, 8000)


@pytest.mark.on(*BOTH_PLACES)
def test_a_file_that_fits_is_sent_whole(host):
    text = "\n".join(map(ENGLISH.page, range(30)))
    chat, _ = chat_about(host, text, 32_000)
    assert text in chat.send(ENGLISH.question).text


@pytest.mark.on(*EVERYWHERE)
def test_the_passages_hold_through_rounds_and_a_citation_tool(host, gateway):
    chat, file = chat_about(host, ENGLISH.book, 32_000, builtin_tools=True)
    work = Workload().ask("").use(("read_file", {}, "Some notes."))
    opening = {"file_id": file["id"], "max_chars": 300}
    work.step(reply("", call("view_knowledge_file", opening)))
    host.set_tools(work.use(("read_file", {}, "More notes.")))
    gateway.script.extend(work.turns[0][1])
    chat.send(ENGLISH.question)
    assert len(gateway.chats) == 4
    assert ENGLISH.page(0)[:50] in said(gateway.chats[2].messages[-1])
    # The host writes its documents anew, and adds the tool's as one with no text.
    assert ["></source>" in r.text for r in gateway.chats] == [False, False, True, True]
    (chosen,) = set(map(passages, gateway.chats))
    assert ENGLISH.fact in chosen
    for request in gateway.chats:
        assert (request.overflow, request.refusal) == (False, None)
        assert request.text.count(OWN_PROMPT) == 1
        assert talk(1)[-1] in request.messages


@pytest.mark.on(*EVERYWHERE)
def test_recall_searches_and_reads_the_rest_of_a_file(host, gateway):
    book = ENGLISH.book

    def read_on(request):
        ref = re.search(r"\[… ref=(r\d+)", request.text)[1]
        place = {"ref": ref, "offset": book.index(ENGLISH.page(250))}
        return reply("", call("recall_context", place, "read"))

    search = reply("", call("recall_context", {"query": "ferry Utsira"}, "search"))
    gateway.script.extend([search, read_on])
    chat_about(host, book, 32_000)[0].send(ENGLISH.question)
    asked, searched, read = gateway.chats
    assert UNASKED_FACT not in asked.text
    assert UNASKED_FACT in said(searched.messages[-1])
    assert ENGLISH.page(250) in said(read.messages[-1])
    assert not read.overflow


@pytest.mark.on("0.11.4", NEWEST)
def test_a_long_channel_thread_is_fitted(host, gateway):
    gateway.window = 8000
    host.set_valves(context_window=8000)
    posts = [f"{ENGLISH.page(n)} Post {n} ends." for n in range(45)]
    posts[5] += f"\n{ENGLISH.fact}"
    with host.configured("/api/v1/auths/admin/config", ENABLE_CHANNELS=True):
        channel = host.post("/api/v1/channels/create", {"name": "archive"})["id"]
        path = f"/api/v1/channels/{channel}/messages/post"
        thread = {"parent_id": host.post(path, {"content": "A thread."})["id"]}
        for text in [*posts, f"<@M:chat|chat> {ENGLISH.question}"]:
            host.post(path, thread | {"content": text})
        (request,) = until(lambda: gateway.chats)
        host.settle()
    assert (request.overflow, request.refusal) == (False, None)
    assert ENGLISH.fact in request.text
    assert "Post 44 ends." in request.text
    assert "Continue the conversation naturally" in request.text
