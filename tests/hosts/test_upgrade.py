"""What release 1 left in a host's database goes on working."""

import pytest

from harness.openwebui import FUNCTION, NEWEST, Chat
from tests.chats import FIXTURES, reply, user
from tests.test_table import stored_chat

# Every valve of release 1.0.1.
OLD_VALVES = {
    "summary_model": "summarizer",
    "context_window": 100_000,
    "model_windows": "claude* = 32k",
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
    "no_summary_models": "claude*",
    "summary_base_url": "",
    "summary_api_key": "old-key",
    "summary_timeout_seconds": 20,
    "summary_max_tokens": 3000,
    "summary_prompt": "Be brief.",
    "priority": 50,
}


def old_history():
    """The fixture's chat, as the host that wrote the fixture saved it."""
    work, history = stored_chat(), []
    for (question, (called, said)), result in zip(work.turns, work.results):
        (call,) = called["tool_calls"]
        done = {"call_id": call["id"], "status": "completed"}
        returned = [{"type": "input_text", "text": result}]
        answered = [{"type": "output_text", "text": said["content"]}]
        output = [
            {"type": "function_call"} | done | call["function"],
            {"type": "function_call_output", "output": returned} | done,
            {"type": "message", "role": "assistant", "content": answered},
        ]
        history += [user(question), reply("", output=output)]
    return history


def store_old_summary(host, chat):
    owner = host.get("/api/v1/auths/")["id"]
    script = (FIXTURES / "summaries-format-1.sql").read_text(encoding="utf-8")
    with host.database() as db:
        db.execute("DROP TABLE IF EXISTS context_filter_summaries")
        db.executescript(script.replace("user-1", owner).replace("chat-1", chat.id))


@pytest.mark.on("0.11.0", NEWEST)
@pytest.mark.parametrize("has_upload", [False, True])
def test_an_old_summary_is_used_with_no_new_call(bare_host, gateway, has_upload):
    host, history = bare_host, old_history()
    if has_upload:
        host.set_model("chat", builtin_tools=True)
        history[0]["files"] = [host.upload("notes.txt", "A short note.")]
    chat = Chat(host, history=history)
    store_old_summary(host, chat)
    host.add_function()
    host.set_valves(**OLD_VALVES)

    request = chat.send("Go on.")
    host.settle()
    assert "SUMMARY-1 MARK-0000" in request.text
    assert ("notes.txt" in request.text) == has_upload
    assert request.remembered == [*range(12), 5001, 5005, 5009]
    assert host.covered(chat) == [6]
    assert not gateway.summaries
    assert "bad_valves" not in host.new_log()
    migrated = host.get(f"{FUNCTION}/valves")
    assert migrated.pop("model_settings") == "claude*: context_window=32k"
    assert migrated | {"model_windows": "claude* = 32k"} == OLD_VALVES
