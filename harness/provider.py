"""What the strictest providers accept, and what they charge. Independent of the filter."""

import hashlib
import json
from functools import lru_cache

import tiktoken

CACHE_READ, CACHE_WRITE = 0.1, 1.25
LOOK_BACK, LEAST_CACHED = 20, 1024


@lru_cache(maxsize=20_000)
def tokens(text):
    encode = tiktoken.get_encoding("cl100k_base").encode_ordinary
    return sum(len(encode(text[i : i + 20_000])) for i in range(0, len(text), 20_000))


def parts(message):
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"text": content}]


def said(message):
    return "".join(part.get("text", "") for part in parts(message))


def written(message):
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return said(message) + "".join(f["name"] + f["arguments"] for f in functions)


def request_texts(body):
    messages = (f"{message['role']} {written(message)}" for message in body["messages"])
    return [json.dumps(body.get("tools") or ""), *messages]


def request_tokens(body):
    return sum(tokens(text) + 3 for text in request_texts(body))


def is_text_reply(message):
    return message["role"] == "assistant" and not message.get("tool_calls")


def refusal(messages):
    """Why some provider would refuse this list, or None. In the running turn a user
    message may follow a result, as it does when agents and the host send it."""
    unanswered, last = [], None
    answered = max((n for n, m in enumerate(messages) if is_text_reply(m)), default=0)
    for number, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls")
        is_images = said(message).startswith(
            "Here are the images from the tool results"
        )
        has_content = said(message).strip() or any(
            "text" not in p for p in parts(message)
        )
        broken = {
            "system is not first": role == "system" and last not in (None, "system"),
            "result without a call": role == "tool"
            and message["tool_call_id"] not in unanswered,
            "call without a result": role != "tool" and unanswered,
            "empty tool_calls": "tool_calls" in message and not calls,
            "no content": role in ("user", "assistant")
            and not calls
            and not has_content,
            "assistant out of turn": role == "assistant"
            and last not in ("user", "tool"),
            "user out of turn": role == "user"
            and (last == "user" or (last == "tool" and number < answered))
            and not is_images,
        }
        if rule := next(
            (rule for rule, is_broken in broken.items() if is_broken), None
        ):
            return f"message {number}: {rule}"
        if role == "tool":
            unanswered.remove(message["tool_call_id"])
        unanswered += [call["id"] for call in calls or []]
        last = role
    return "call without a result" if unanswered else None


def prefixes(model, texts):
    """A hash and a token count for each run of leading texts."""
    state, total = hashlib.sha1(model.encode()), 0
    for text in texts:
        state.update(text.encode(errors="replace"))
        total += tokens(text) + 3
        yield state.digest(), total


class PrefixCache:
    """Automatic caching: leading messages that were sent before cost a tenth."""

    def __init__(self):
        self.seen, self.read = set(), 0  # `read` is the last request's

    def price(self, body):
        runs = list(prefixes(body["model"], request_texts(body)))
        self.read = max((total for key, total in runs if key in self.seen), default=0)
        self.seen.update(key for key, _ in runs)
        return runs[-1][1] - self.read * (1 - CACHE_READ)


class MarkedCache(PrefixCache):
    """Anthropic's rules: written only up to a mark, found only 20 blocks back from one."""

    def price(self, body):
        blocks = [(json.dumps(body.get("tools") or ""), False)]
        for message in body["messages"]:
            role = message["role"]
            blocks += [
                (role + p.get("text", ""), "cache_control" in p) for p in parts(message)
            ]
            blocks += [
                (json.dumps(call), False) for call in message.get("tool_calls") or []
            ]
            # A mark on a message, or on the whole request, falls on its last block.
            at_end = message is body["messages"][-1] and "cache_control" in body
            if at_end or "cache_control" in message:
                blocks[-1] = blocks[-1][0], True
        runs = list(prefixes(body["model"], [text for text, _ in blocks]))
        marks = [
            n
            for n, block in enumerate(blocks)
            if block[1] and runs[n][1] >= LEAST_CACHED
        ]
        near = [run for n in marks for run in runs[max(0, n - LOOK_BACK) : n + 1]]
        read = max((total for key, total in near if key in self.seen), default=0)
        self.read = read
        marked = runs[marks[-1]][1] if marks else 0
        self.seen.update(runs[n][0] for n in marks)
        return read * CACHE_READ + (marked - read) * CACHE_WRITE + runs[-1][1] - marked
