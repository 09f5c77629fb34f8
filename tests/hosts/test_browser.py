"""What people see, in Chromium. SCREENSHOTS names a folder to keep the pictures in."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.callers import add_model, as_new_user
from harness.gateway import Raw
from harness.openwebui import ADMIN, FUNCTION, NEWEST, Chat, until
from harness.plugin import FILE
from harness.record import sample
from harness.scenes import Scene
from harness.workloads import call, play
from openwebui_context_filter.cli.install import is_current
from tests.chats import answers, reply, talk, user
from tests.hosts.conftest import ALL
from tests.hosts.test_learned_windows import TRIAL_FILTER

pytestmark = pytest.mark.on(NEWEST)

LAPTOP = {"width": 1280, "height": 720}
TALL = {"width": 1280, "height": 3600}
PHONE = {"width": 375, "height": 740}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Nothing but this machine can be looked up.
QUIET.append("--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1")
SUMMARY = (
    "Goal: find which services are unhealthy, from their logs, without restarting any of them "
    "during opening hours.\nFindings: api-0 to api-5 were checked; each fails about one request in "
    "four with 502.\nOpen: the cause of the 502s. <img src=x> ![x](/x.png) **plain**\n"
    r"Rules in force: keep [draft] in C:\logs\[a] & my_file_name; $5 or $6; https://a.test {{user}}"
)


@pytest.fixture
def page(bare_host):
    """Signed in as the admin."""
    settings = {"ui": {"showChangelog": False}}
    bare_host.post("/api/v1/users/user/settings/update", settings)
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        )
        clipboard = ["clipboard-read", "clipboard-write"]
        page = browser.new_page(base_url=bare_host.url, permissions=clipboard)
        page.set_default_timeout(30_000)
        sign_in(page)
        yield page


@pytest.fixture
def picture(page, request, tmp_path):
    """Takes a screenshot. One more is taken when the test ends."""
    folder = Path(os.environ.get("SCREENSHOTS", tmp_path))

    def picture(name, **options):
        page.screenshot(path=folder / f"{name}.png", animations="disabled", **options)

    yield picture
    picture(request.node.originalname)


def sign_in(page, account=ADMIN):
    page.goto("/auth")
    page.locator("#email").fill(account["email"])
    page.locator("#password").fill(account["password"])
    page.keyboard.press("Enter")
    page.locator("#chat-input").wait_for()


def paste_and_switch_on(page):
    page.goto("/admin/functions/create")
    page.locator(".cm-content").click()
    page.evaluate(
        "text => navigator.clipboard.writeText(text)", FILE.read_text("utf-8")
    )
    page.keyboard.press("Control+a")
    page.keyboard.press("Control+v")
    page.get_by_role("button", name="Save & Create").click()
    page.get_by_role("button", name="Confirm").click()
    page.wait_for_url("**/admin/functions")
    with page.expect_response("**/toggle"):
        page.get_by_role("switch").click()


def set_summary_model(page, picture):
    page.get_by_label("Valves").first.click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="Default").first.click()
    dialog.locator("textarea").first.fill("summarizer")
    page.set_viewport_size(TALL)
    picture("valves")
    page.set_viewport_size(LAPTOP)
    with page.expect_response("**/valves/update"):
        dialog.get_by_role("button", name="Save").click()


def attach(page):
    page.goto("/workspace/models/edit?id=assistant")
    page.get_by_text("Filters", exact=True).click()
    page.get_by_text("Context Filter").click()
    page.keyboard.press("Escape")
    with page.expect_response("**/model/update"):
        page.get_by_role("button", name="Save & Update").click()


def test_an_admin_pastes_the_file_and_sees_it_work(bare_host, gateway, page, picture):
    host = bare_host
    host.set_model("assistant", "chat", builtin_tools=True)
    work = sample([f"api-{n}" for n in range(11)], 200)
    work.turns = [(question.partition(" ")[2], steps) for question, steps in work.turns]
    work.turns[0][1][-1]["content"] += " A long report." * 4000
    play(host, work, chat := Chat(host, "assistant"))
    paste_and_switch_on(page)
    assert is_current(host.get(FUNCTION))
    set_summary_model(page, picture)
    attach(page)

    answer = "All eleven fail in the same way, so look at the proxy in front of them."
    gateway.faults.append(reply(SUMMARY))
    gateway.script.append(reply(answer))
    page.goto(f"/c/{chat.id}")
    page.locator("#chat-input").fill("What do they have in common?")
    page.keyboard.press("Enter")
    expect(page.get_by_text(answer)).to_be_visible()
    host.settle()
    page.reload()
    expect(page.get_by_text("6 turns summarized").first).to_be_visible()
    picture("status", clip={"x": 190, "y": 135, "width": 950, "height": 415})
    assert gateway.chats[-1].text.count("Goal: find") == 1


@pytest.mark.usefixtures("picture")
def test_a_deleted_message_is_on_neither_the_chats_page_nor_the_shared_one(host, page):
    chat = Chat(host, history=talk(12))
    assert "SUMMARY-1 MARK-0000 MARK-0001 MARK-0002" in chat.send("Go on.").text
    host.settle()
    chat.delete(chat.id_of("MARK-0002"))
    shared = host.post(f"/api/v1/chats/{chat.id}/share")["share_id"]
    page.set_viewport_size(TALL)  # the page loads only the messages that are in sight
    for path, source in {
        f"/c/{chat.id}": f"/api/v1/chats/{chat.id}",
        f"/s/{shared}": f"/api/v1/chats/share/{shared}",
    }.items():
        page.goto(path)
        expect(page.get_by_text("7 turns summarized").first).to_be_visible()
        expect(page.get_by_text("MARK-0001 question")).to_be_visible()
        assert "MARK-0002" not in page.content()
        # The page shows some of what it is given only after a click.
        given = str(host.get(source))
        assert "MARK-0003" in given
        assert "MARK-0002" not in given


def test_a_shown_summary_is_plain_text_on_each_branch_and_on_a_phone(
    host, gateway, page, picture
):
    def read_summary(name):
        page.get_by_text("1 Source").click()
        page.get_by_text("Summary of the first 6 turns").click()
        dialog = page.get_by_role("dialog")
        for line in SUMMARY.splitlines():
            expect(dialog).to_contain_text(line)
        expect(dialog.locator("a, img")).to_have_count(0)
        box = dialog.get_by_text("Goal: find").bounding_box()
        assert box["x"] + box["width"] <= page.viewport_size["width"]
        picture(name)

    host.set_valves(summary_model="summarizer", show_summary=True)
    gateway.faults.append(reply(SUMMARY))
    gateway.script.extend([reply("First try."), reply("Second try.")])
    chat = Chat(host, history=talk(11))
    page.goto(f"/c/{chat.id}")
    page.locator("#chat-input").fill("Go on.")
    page.keyboard.press("Enter")
    expect(page.get_by_text("1 Source")).to_be_visible()
    page.get_by_label("Regenerate").last.click()
    page.get_by_text("Try Again").click()
    expect(page.get_by_text("Second try.")).to_be_visible()
    host.settle()
    page.reload()
    expect(page.get_by_text("Second try.")).to_be_visible()
    read_summary("summary")

    page.set_viewport_size(PHONE)
    page.reload()
    page.get_by_label("Previous message").last.click()
    expect(page.get_by_text("First try.")).to_be_visible()
    read_summary("summary-on-a-phone")


def shown_status(page, chat, known):
    """Of the first reply that is not among the `known` messages. The page must show it
    after a reload."""

    def ended():
        new = {key: m for key, m in chat.saved().items() if key not in known}
        replies = (key for key, m in new.items() if m.get("role") == "assistant")
        return next(
            (k for k in replies if new[k].get("done") or new[k].get("error")), None
        )

    chat.tip = until(ended)
    chat.host.settle()
    page.reload()
    (message := page.locator(f"#message-{chat.tip}")).wait_for()
    for line in chat.statuses()[-1:]:
        expect(message.get_by_text(line).first).to_be_visible()
    return "".join(chat.statuses()[-1:])


def ask(page, chat, text):
    """A command is typed key by key, so that the host's own slash menu sees it."""
    known, field = chat.saved(), page.locator("#chat-input")
    page.goto(f"/c/{chat.id}")
    page.locator(f"#message-{chat.tip}").wait_for()
    field.press_sequentially(text, delay=50) if text[0] == "/" else field.fill(text)
    page.keyboard.press("Enter")
    return shown_status(page, chat, known)


def chat_with(host, model, history):
    chat = Chat(host, model, history)
    host.post(f"/api/v1/chats/{chat.id}", {"chat": {"models": [model]}})
    return chat


def test_only_a_real_overflow_lowers_a_window_and_a_newer_fact_undoes_it(
    host, gateway, page, picture
):
    host.set_valves()
    model = add_model(host, gateway.url)
    host.set_model(model, max_tokens=8000)
    chat = chat_with(host, model, talk(6, 4000))
    gateway.script.append(
        Raw(400, {"error": {"message": "max_tokens cannot exceed 4096"}})
    )
    assert ask(page, chat, "hi") == ""
    expect(page.get_by_text("max_tokens cannot exceed 4096")).to_be_visible()

    host.set_model(model)
    host.add_function(TRIAL_FILTER, "trial")
    assert ask(page, chat_with(host, model, talk(6, 4000)), "hi") == ""
    expect(page.get_by_text("for trial accounts")).to_be_visible()
    host.http.delete("/api/v1/functions/id/trial/delete")
    assert "window_learned" not in host.new_log()

    gateway.window = 8192
    chat = chat_with(host, model, talk(6, 4000))
    assert ask(page, chat, "hi").startswith("Try again: this model takes only 8.2k")
    picture("lesson")
    for _ in range(2):
        chat = chat_with(host, model, talk(1))
        line = ask(page, chat, "文" * 9000)
        assert line.startswith("Too large for the 8.2k window")
    assert host.new_log().count("window_learned") == 1

    gateway.window = 128_000
    host.set_valves(context_window=128_000)
    assert ask(page, chat_with(host, model, talk(6, 4000)), "hi") == ""
    assert gateway.chats[-1].tokens > 24_000


@pytest.mark.usefixtures("picture")
def test_what_recall_found_is_gone_with_its_message(host, gateway, page):
    host.set_valves(max_recent_turns=2, recall="always")
    chat = chat_with(
        host,
        "chat",
        [*talk(1), user("Note it."), reply("Code: zebra-4711"), *talk(3, start=1)],
    )
    gateway.script.append(reply("", call("recall_context", {"query": "code"})))
    ask(page, chat, "What was the code?")
    assert "zebra-4711" in gateway.chats[-1].text
    chat.delete(chat.id_of("Note it."))
    shared = host.post(f"/api/v1/chats/{chat.id}/share")["share_id"]
    for path in (f"/s/{shared}", f"/c/{chat.id}"):
        page.goto(path)
        page.get_by_text("View Result from").first.click()
        expect(page.get_by_text("shown to the model").first).to_be_visible()
        assert "zebra-4711" not in page.content()
    assert "zebra-4711" not in str(host.get(f"/api/v1/chats/share/{shared}"))
    ask(page, chat, "Thanks.")
    assert "zebra-4711" not in gateway.chats[-1].text


@pytest.mark.usefixtures("picture")
def test_citations_lead_to_the_file_and_the_page_that_the_model_was_told(host, page):
    host.set_model("chat", builtin_tools=True)
    scene = Scene(host, scale=0.05)
    scene.chat.attach("handbook.txt", "Leave is twenty days.")
    scene.ask("How much leave is there?", reply("Twenty days."))
    told = scene.research("holidays", 2)[-1].text
    assert '<source id="1" name="handbook.txt"' in told
    assert f'<source id="2" name="{host.gateway.root}/web/holidays/0"' in told

    page.goto(f"/c/{scene.chat.id}")
    page.get_by_role("button", name="handbook.txt").last.wait_for()
    page.get_by_role("button", name="more source").last.click()
    expect(page.get_by_text("127.0.0.1").last).to_be_visible()


@pytest.fixture
def users_chat(host, gateway, page):
    """Of someone who is no admin, and is signed in on the page."""
    model, plain = add_model(host, gateway.url), as_new_user(host)
    page.context.clear_cookies()
    page.evaluate("localStorage.clear()")
    sign_in(page, plain.account)
    return chat_with(plain, model, talk(3, 600))


@pytest.mark.on(*ALL)
@pytest.mark.usefixtures("picture")
def test_a_user_pins_compacts_and_clears(users_chat, page, gateway):
    page.set_viewport_size(TALL)
    # Before 0.12, the slash menu takes Enter until a space has closed it.
    end = "" if users_chat.host.version == NEWEST else " "
    assert ask(page, users_chat, f"/pin{end}") == "The last exchange is pinned"
    # From 0.11 the page keeps a bare "/compact" for the host's own compaction.
    for command in (f"/Compact{end}", "/compact the dates"):
        line = ask(page, users_chat, command)
        assert line.startswith("Earlier messages are now summarized")
        assert answers(gateway.chats[-1].messages) == [2]
    assert ask(page, users_chat, f"/clear{end}").startswith(
        "Earlier messages are cleared"
    )
    assert ask(page, users_chat, "Hello?") == ""
    assert "MARK" not in gateway.chats[-1].text


def test_the_gauge_and_a_command_follow_the_branch(
    host, users_chat, page, gateway, picture
):
    host.set_valves(context_window=128_000)
    page.set_viewport_size(TALL)
    page.goto(f"/c/{users_chat.id}")
    page.get_by_label("Controls").first.click()
    page.get_by_text("Valves", exact=True).click()
    page.locator("select").first.select_option("functions")
    page.locator("select").nth(1).select_option("context_filter")
    page.get_by_role("button", name="Default").first.click()
    with page.expect_response("**/valves/user/update") as saved:
        page.locator("select").nth(2).select_option("always")
    until(
        lambda: saved.value.ok
        and "always" in str(users_chat.host.get(f"{FUNCTION}/valves/user"))
    )
    picture("user-valves")

    ask(page, users_chat, "One more.")
    line, last = ask(page, users_chat, "And another."), gateway.chats[-1]
    cached = f"{last.cached / last.tokens:.0%} from the cache"
    assert line == f"{last.tokens / 1000:.1f}k of 128k tokens · {cached}"
    fork = users_chat.tip
    assert "cleared" in ask(page, users_chat, "/clear")

    known = users_chat.saved()
    page.locator(f"#message-{users_chat.reply()['parentId']}").hover()
    page.locator(".edit-user-message-button").last.click()
    page.locator("[id^=message-edit]").fill("Never mind.")
    page.get_by_role("button", name="Send").first.click()
    assert re.match(
        r"[\d.]+k of 128k tokens · \d+%", shown_status(page, users_chat, known)
    )
    assert users_chat.saved()[users_chat.reply()["parentId"]]["parentId"] == fork
    assert answers(gateway.chats[-1].messages) == [0, 1, 2]
    page.get_by_label("Previous message").first.click()
    expect(page.get_by_text("are cleared").first).to_be_visible()
