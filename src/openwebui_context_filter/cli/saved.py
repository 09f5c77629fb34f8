"""A saved chat as the messages that Open WebUI would send for its current branch."""

from dataclasses import dataclass
from typing import Any

from ..plugin.messages import TOOL_IMAGES, Message, text_of, text_part
from ..plugin.turns import flat

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@dataclass
class SavedChat:
    title: str
    model: str
    messages: list[Message]


def current_branch(history: Message) -> list[Message]:
    unseen = dict(history["messages"])  # each is taken once, so a cycle ends
    key = history.get("currentId")
    if key not in unseen:
        key = max(
            reversed(unseen),
            key=lambda k: unseen[k].get("timestamp") or 0,
            default=None,
        )
    branch = []
    while message := unseen.pop(key, None):
        branch.append(message)
        key = message.get("parentId")
    return branch[::-1]


def expanded(output: list[Message]) -> list[Message]:
    """A reply's output items as assistant and tool messages."""
    answered = {
        i.get("call_id") for i in output if i.get("type") == "function_call_output"
    }
    messages: list[Message] = []

    def assistant() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in output:
        kind, key = item.get("type"), item.get("call_id")
        if kind == "message":
            assistant()["content"] += text_of(item)
        elif kind == "open_webui:code_interpreter":
            for tag, text in (("", item.get("code")), ("_output", item.get("output"))):
                tag = f"code_interpreter{tag}"
                assistant()["content"] += f"\n<{tag}>\n{text or ''}\n</{tag}>\n"
        elif kind == "function_call" and key in answered:
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": key, "type": "function", "function": function}
            assistant().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            parts = item.get("output") or []
            text = text_of({"content": parts})
            messages.append({"role": "tool", "tool_call_id": key, "content": text})
            if images := [IMAGE for part in parts if "image_url" in part]:
                messages.append(
                    {"role": "user", "content": [text_part(TOOL_IMAGES), *images]}
                )
    return messages


def as_sent(stored: Message) -> list[Message]:
    stored = stored | {"role": ROLES[stored["role"].strip().lower()]}
    # Where there is an output, the content repeats it.
    if stored["role"] == "assistant" and (
        replies := expanded(stored.get("output") or [])
    ):
        return replies
    keys = ("role", "content", "tool_calls", "tool_call_id")
    message = {key: stored[key] for key in keys if key in stored}
    kinds = (
        f"{f.get('type')} {f.get('content_type')}" for f in stored.get("files") or []
    )
    images = [IMAGE for kind in kinds if "image" in kind]
    if images and stored["role"] == "user":
        message["content"] = [text_part(text_of(stored)), *images]
    return [message]


def saved_chat(record: Any) -> SavedChat:
    """Raises AttributeError, KeyError or TypeError for a record of another shape."""
    chat = record.get("chat", record)
    history = chat.get("history") or {}
    if history.get("messages"):
        stored = current_branch(history)
    elif history or "chat" in record:
        stored = chat.get("messages", [])
    else:
        stored = chat["messages"]
    system = (chat.get("params") or {}).get("system") or chat.get("system")
    messages = [{"role": "system", "content": system}] if system else []
    # The host saves a bare stub for a reply that it never began.
    begun = (entry for entry in stored if "role" in entry or not history)
    messages += flat(map(as_sent, begun))
    models = [entry["model"] for entry in stored if entry.get("model")]
    title = record.get("title") or chat.get("title") or "Untitled"
    return SavedChat(str(title), str(models[-1]) if models else "", messages)
