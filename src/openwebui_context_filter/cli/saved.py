"""A saved chat as the turns that Open WebUI would send for its current branch."""

import re
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ..plugin.chat.messages import TOOL_IMAGES, Message, text_of
from ..plugin.chat.turns import Reading, Turn, parse
from ..plugin.host.usage import Usage, usage_of
from .branches import Branch, current_branch
from .sources import Sources, is_tool_round

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
UNSENT = ("model", "sources", "usage")  # what a reply saves about its requests
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL_IN_DETAILS = re.compile(r'<details type="tool_calls"[^<>]*? name="([^"<>]+)"')


@dataclass(frozen=True)
class SavedTurn:
    """A round is an assistant message and the results of its calls."""

    model: str
    question: Message
    rounds: list[list[Message]]
    sources: Sources = Sources([], [])
    usage: Usage | None = None

    @property
    def messages(self) -> list[Message]:
        return [self.question, *chain.from_iterable(self.rounds)]

    @property
    def tool_rounds(self) -> list[list[Message]]:
        return list(filter(is_tool_round, self.rounds))

    def asked(self, rounds: int) -> str:
        """The question behind the host's context after so many rounds, if it has any."""
        context = self.sources.context(rounds)
        return context and context + text_of(self.question)


@dataclass(frozen=True)
class SavedChat:
    """`model` is the last that answered. `replies` are those of every branch."""

    title: str
    user_id: str
    user_name: str
    model: str
    head: list[Message]
    turns: list[SavedTurn]
    tool_names: list[str]
    flaws: tuple[str, ...]
    replies: list[Message]


def saved_chat(record: Any) -> SavedChat:
    """Raises AttributeError, LookupError, TypeError or ValueError for another shape."""
    chat = record.get("chat", record)
    branch = branch_of(chat, is_wrapped="chat" in record)
    system = (chat.get("params") or {}).get("system") or chat.get("system")
    messages = [{"role": "system", "content": system}] if system else []
    messages += chain.from_iterable(map(as_sent, branch.messages))
    model = last_model(messages, str(chat.get("model") or ""))
    parsed = parse(messages, Reading())
    return SavedChat(
        title=str(record.get("title") or chat.get("title") or "Untitled"),
        user_id=str(record.get("user_id") or ""),
        user_name=str(record.get("user_name") or ""),
        model=model,
        head=parsed.head,
        turns=[saved_turn(turn, model) for turn in parsed.turns],
        tool_names=tool_names(messages),
        flaws=branch.flaws,
        replies=[
            m for m in branch.tree or branch.messages if role_of(m) == "assistant"
        ],
    )


def saved_turn(turn: Turn, default_model: str) -> SavedTurn:
    def sent(message: Message) -> Message:
        return {key: value for key, value in message.items() if key not in UNSENT}

    return SavedTurn(
        last_model(turn.replies, default_model),
        turn.question,
        [list(map(sent, round_.messages)) for round_ in turn.rounds],
        Sources.of(turn),
        next(filter(None, map(usage_of, turn.replies)), None),
    )


def role_of(stored: Message) -> str:
    return str(stored.get("role")).strip().lower()


def branch_of(chat: Message, is_wrapped: bool) -> Branch:
    history = chat.get("history") or {}
    if history.get("messages"):
        branch = current_branch(history)
        # The host saves a bare stub for a reply that it never began.
        return replace(branch, messages=[m for m in branch.messages if "role" in m])
    may_be_empty = history or is_wrapped
    listed = chat.get("messages", []) if may_be_empty else chat["messages"]
    return Branch([message for message in listed if message is not None])


def last_model(messages: list[Message], default: str) -> str:
    named = (str(m["model"]) for m in reversed(messages) if m.get("model"))
    return next(named, default)


def tool_names(messages: list[Message]) -> list[str]:
    names = set()
    for message in messages:
        if message["role"] == "assistant":
            names.update(TOOL_IN_DETAILS.findall(text_of(message)))
            for call in message.get("tool_calls") or []:
                names.add(str((call.get("function") or {}).get("name") or "tool"))
    return sorted(names)


def illustrated(text: str, images: list[Message]) -> list[Message]:
    return [{"type": "text", "text": text}, *images]


def as_sent(stored: Message) -> list[Message]:
    stored = stored | {"role": ROLES[role_of(stored)]}
    is_reply = stored["role"] == "assistant"
    # Where there is an output, the content repeats it.
    replies = expanded(stored.get("output") or []) if is_reply else []
    if replies:
        return [replies[0] | {key: stored.get(key) for key in UNSENT}, *replies[1:]]
    keys = ("role", "content", "tool_calls", "tool_call_id", *UNSENT)
    message = {key: stored[key] for key in keys if key in stored}
    kinds = (
        f"{f.get('type')} {f.get('content_type')}" for f in stored.get("files") or []
    )
    images = [IMAGE for kind in kinds if "image" in kind]
    if images and stored["role"] == "user":
        message["content"] = illustrated(text_of(stored), images)
    return [message]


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
                    {"role": "user", "content": illustrated(TOOL_IMAGES, images)}
                )
    return messages
