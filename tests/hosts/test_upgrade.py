"""What release 1 left in a host's database goes on working."""

import pytest

from harness.openwebui import FUNCTION, NEWEST, Chat
from harness.workloads import play
from tests.chats import FIXTURES
from tests.test_table import stored_chat

# Every valve of release 1.0.1.
OLD_VALVES = {
    "summary_model": "summarizer",
    "context_window": 100_000,
    "model_windows": "other* = 32k",
    "max_recent_turns": 19,
    "compress_trigger_turns": 10,
    "token_budget": 25_000,
    "freeze_turns": 5,
    "keep_tool_turns": 1,
    "keep_tools": "todo*",
    "recall": "always",
    "tool_notes": True,
    "status_lines": "Tool Executed",
    "cache_control": "never",
    "show_status": True,
    "no_summary_models": "private*",
    "summary_base_url": "",
    "summary_api_key": "old-key",
    "summary_timeout_seconds": 20,
    "summary_max_tokens": 3000,
    "summary_prompt": "Be brief.",
    "priority": 50,
}


def store_old_summary(host, chat):
    owner = host.get("/api/v1/auths/")["id"]
    script = (FIXTURES / "summaries-format-1.sql").read_text(encoding="utf-8")
    with host.database() as db:
        db.execute("DROP TABLE IF EXISTS context_filter_summaries")
        db.executescript(script.replace("user-1", owner).replace("chat-1", chat.id))


@pytest.mark.on("0.11.0", NEWEST)
@pytest.mark.parametrize("has_upload", [False, True])
def test_an_old_summary_is_used_with_no_new_call(bare_host, gateway, has_upload):
    host, chat = bare_host, Chat(bare_host)
    if has_upload:
        host.set_model("chat", builtin_tools=True)
        chat.attach("notes.txt", "A short note.")
    play(host, stored_chat(), chat)
    assert ("<attached_files>" in gateway.chats[-1].text) == has_upload
    store_old_summary(host, chat)
    host.add_function()
    host.set_valves(**OLD_VALVES)
    assert host.get(f"{FUNCTION}/valves") == OLD_VALVES

    request = chat.send("Go on.")
    host.settle()
    assert "SUMMARY-1 MARK-0000" in request.text
    assert request.remembered == [*range(12), 5001, 5005, 5009]
    assert host.covered(chat) == [6]
    assert not gateway.summaries
    assert "bad_valves" not in host.new_log()
