"""The README's steps, in Chromium. SCREENSHOTS names a folder to keep the pictures in."""

import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from harness.openwebui import ADMIN, FUNCTION, NEWEST, Chat, Host
from harness.plugin import FILE
from harness.record import sample
from harness.workloads import play
from openwebui_context_filter.cli.install import is_current
from tests.chats import reply

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Nothing but this machine can be looked up.
QUIET.append("--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1")
SUMMARY = (
    "Goal: find which services are unhealthy, from their logs, without restarting any of them "
    "during opening hours.\nDone: api-0 to api-5 were checked; each fails about one request in "
    "four with 502.\nOpen: the cause of the 502s. <img src=x> ![x](/x.png) **plain**"
)


def sign_in(page):
    page.goto("/auth")
    page.locator("#email").fill(ADMIN["email"])
    page.locator("#password").fill(ADMIN["password"])
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Okay, Let's Go!").click()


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
    picture("valves")
    with page.expect_response("**/valves/update"):
        dialog.get_by_role("button", name="Save").click()


def attach(page):
    page.goto("/workspace/models/edit?id=assistant")
    page.get_by_text("Filters", exact=True).click()
    page.get_by_text("Context Filter").click()
    page.keyboard.press("Escape")
    with page.expect_response("**/model/update"):
        page.get_by_role("button", name="Save & Update").click()


def test_an_admin_pastes_the_file_and_sees_it_work(gateway, tmp_path):
    folder = Path(os.environ.get("SCREENSHOTS", tmp_path))
    tasks = {
        f"ENABLE_{task}_GENERATION": "false" for task in ("TITLE", "TAGS", "FOLLOW_UP")
    }
    with Host(NEWEST, gateway, **tasks) as host, sync_playwright() as playwright:
        host.set_model("assistant", "chat")
        work = sample([f"api-{n}" for n in range(11)], 200)
        work.turns = [
            (question.partition(" ")[2], steps) for question, steps in work.turns
        ]
        play(host, work, chat := Chat(host, "assistant"))
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        )
        clipboard = ["clipboard-read", "clipboard-write"]
        page = browser.new_page(base_url=host.url, permissions=clipboard)

        def picture(name):
            page.screenshot(path=folder / f"{name}.png", animations="disabled")

        try:
            sign_in(page)
            paste_and_switch_on(page)
            assert is_current(host.get(FUNCTION))
            set_summary_model(page, picture)
            attach(page)

            gateway.faults.append(reply(SUMMARY))
            gateway.script.append(
                reply(
                    "All eleven fail in the same way, so look at the proxy in front of them."
                )
            )
            page.goto(f"/c/{chat.id}")
            page.locator("#chat-input").fill("What do they have in common?")
            page.keyboard.press("Enter")
            status = page.get_by_text("6 turns summarized")
            expect(status).to_be_visible(timeout=30_000)
            expect(page.get_by_text("1 Source")).to_be_visible()
            page.reload()
            expect(status).to_be_visible(timeout=30_000)
            page.get_by_text("1 Source").click()
            picture("status")
            page.get_by_text("Summary of the first 6 turns").click()
            expect(page.get_by_role("dialog")).to_contain_text(
                "<img src=x> ![x](/x.png) **plain**"
            )
        finally:
            picture("last")
        assert chat.send("And now?").text.count("Goal: find") == 1
