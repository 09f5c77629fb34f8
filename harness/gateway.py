"""A scripted model server that speaks OpenAI's, Ollama's and Anthropic's protocols."""

import contextlib
import json
import re
import threading
import time
import zlib
from collections import Counter, deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .provider import (
    MarkedCache,
    PrefixCache,
    parts,
    refusal,
    request_tokens,
    tokens,
    written,
)

MARK = re.compile(r"MARK-\d+")
# What a request quotes of turns that it does not show.
QUOTED = re.compile(r"<(user_said|earlier_passages)\b.*?</\1>", re.DOTALL)
MODELS = [
    *({"id": name} for name in ("chat", "chat-2", "claude-chat", "summarizer")),
    # As OpenRouter lists its models.
    *(
        {"id": name, "top_provider": {}}
        for name in ("claude-routed", "claude-routed-2")
    ),
]


@dataclass
class Raw:
    """An answer to the letter. No status means a dropped connection."""

    status: int | None
    body: object = ""
    headers: dict = field(default_factory=dict)
    delay: float = 0


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    at: float = field(default_factory=time.monotonic)
    tokens: int = 0
    cached: int = 0
    billed: float = 0
    overflow: bool = False
    refusal: str | None = None

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def text(self):
        return "\n".join(map(written, self.messages))

    @property
    def pictures(self):
        shown = (part for message in self.messages for part in parts(message))
        return [part["image_url"]["url"] for part in shown if "image_url" in part]

    @property
    def remembered(self):
        """The marks of the turns that are shown or summarized, as numbers."""
        return mark_numbers(QUOTED.sub("", self.text))

    @property
    def is_for_summary(self):
        """By its model's name or, where a chat model summarizes, by its material."""
        named = re.search("summarizer|haiku", self.body["model"])
        last = self.messages[-1]
        is_material = last["role"] == "user" and "</transcript>" in written(last)
        return bool(named) or is_material


class Pause:
    """A step that gives no answer until its `with` block ends, and then plays `step`."""

    def __init__(self, step):
        self.step, self.reached, self.over = step, threading.Event(), threading.Event()

    def __call__(self, request):
        self.reached.set()
        self.over.wait()
        return self.step(request) if callable(self.step) else self.step

    def wait(self):
        assert self.reached.wait(120), "no request came"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.over.set()


def mark_numbers(text):
    return sorted({int(mark.removeprefix("MARK-")) for mark in MARK.findall(text)})


def vector(text):
    """Texts that share long words lie close together."""
    words = re.findall(r"\w{5,}", text.lower())
    counts = Counter(zlib.crc32(word.encode()) % 255 for word in words)
    return [0.1, *(counts[place] for place in range(255))]


def completion(message, finish="stop", **usage):
    message = {"content": message} if isinstance(message, str) else message
    choice = {
        "index": 0,
        "message": {"role": "assistant"} | message,
        "finish_reason": finish,
    }
    return {"choices": [choice], "usage": usage}


def stream(*events):
    return (
        "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        + "data: [DONE]\n\n"
    )


def encoded(request, message):
    """The message in the protocol that was asked for."""
    text, path = message.get("content") or "", request.path.partition("?")[0]
    usage = {
        "prompt_tokens": request.tokens,
        "prompt_tokens_details": {"cached_tokens": request.cached},
        "completion_tokens": tokens(written(message)),
    }
    if path.endswith("/responses"):
        content = [{"type": "output_text", "text": text}]
        return {
            "status": "completed",
            "output": [{"type": "message", "content": content}],
        }
    if path.endswith("/api/chat"):
        return {"message": message, "done": True, "done_reason": "stop"}
    if path.endswith("/messages"):
        head = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "claude",
        }
        usage = {"input_tokens": request.tokens, "output_tokens": tokens(text)}
        content = [{"type": "text", "text": text}]
        return head | {"content": content, "stop_reason": "end_turn", "usage": usage}
    calls = [
        {"index": n} | call for n, call in enumerate(message.get("tool_calls") or [])
    ]
    finish = "tool_calls" if calls else "stop"
    if not request.body.get("stream"):
        return completion(message, finish, **usage)
    deltas = [
        {key: value} for key, value in message.items() if key.startswith("reasoning")
    ]
    deltas += [{"content": text}, *({"tool_calls": [call]} for call in calls)]
    last = {
        "choices": [{"index": 0, "delta": {}, "finish_reason": finish}],
        "usage": usage,
    }
    return stream(
        *({"choices": [{"index": 0, "delta": delta}]} for delta in deltas), last
    )


class Gateway:
    """Chat models play `script`. The summarizer plays `faults`, then keeps every mark that
    it is shown. A step is a message, a `Raw`, or a function from the request to either.
    """

    def __init__(self):
        self.reset()
        self.server = Server(("127.0.0.1", 0), Handler)
        self.server.gateway = self
        self.root = f"http://127.0.0.1:{self.server.server_port}"
        self.url = f"{self.root}/v1"
        threading.Thread(
            target=self.server.serve_forever, args=[0.01], daemon=True
        ).start()

    def reset(self, window=128_000):
        self.window, self.summarizer_window, self.summarizer_seconds = (
            window,
            128_000,
            0,
        )
        self.script, self.faults = deque(), deque()
        self.chats, self.summaries, self.busy = [], [], []
        self.pages, self.hits = {}, []  # of the web, and of any search in it
        self.caches = {False: PrefixCache(), True: MarkedCache()}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.server.shutdown()
        self.server.server_close()

    def summary(self, request):
        """A quarter as long as its material, 600 tokens at most, with its most used words."""
        marks = sorted(set(MARK.findall(request.text)))
        material = written(request.messages[-1]).partition("</transcript>")[0]
        used = Counter(re.findall(r"(?<![\w<])[^\W\d_]{4,}\b", material)).most_common(
            12
        )
        words = [*marks, *(word for word, _ in used if word != "MARK")]
        filler = max(0, min(600, request.tokens // 4) - 4 * len(marks) - len(words))
        text = f"SUMMARY-{len(self.summaries)} {' '.join(words)}{' note' * filler}"
        request.billed += tokens(text)
        self.busy.append(request)
        time.sleep(self.summarizer_seconds)
        with contextlib.suppress(ValueError):
            self.busy.remove(request)
        return {"role": "assistant", "content": text}

    def answer(self, request):
        body = request.body | {"messages": request.messages}
        summarizing = request.is_for_summary
        window = self.summarizer_window if summarizing else self.window
        request.tokens, request.refusal = request_tokens(body), refusal(
            request.messages
        )
        request.overflow = request.tokens > window
        (self.summaries if summarizing else self.chats).append(request)
        if request.overflow:
            text = f"This model's maximum context length is {window} tokens."
            if request.path.endswith("/messages"):
                text = f"prompt is too long: {request.tokens} tokens > {window} maximum"
            error = {"type": "invalid_request_error", "message": text}
            return Raw(400, {"type": "error", "error": error})
        cache = self.caches["claude" in body["model"]]
        request.billed, request.cached = cache.price(body), cache.read
        steps = self.faults if summarizing else self.script
        otherwise = (
            self.summary if summarizing else {"role": "assistant", "content": "Done."}
        )
        step = steps.popleft() if steps else otherwise
        step = step(request) if callable(step) else step
        return step if isinstance(step, Raw) else Raw(200, encoded(request, step))


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def write(self, raw):
        time.sleep(raw.delay)
        if raw.status is None:
            return
        is_text = isinstance(raw.body, str)
        data = (raw.body if is_text else json.dumps(raw.body)).encode()
        kind = "text/event-stream" if is_text else "application/json"
        with contextlib.suppress(ConnectionError):
            self.send_response(raw.status)
            for header in (
                {"Content-Type": kind, "Content-Length": len(data)} | raw.headers
            ).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

    def do_GET(self):
        if page := self.server.gateway.pages.get(self.path):
            html = f"<html><body><p>{page}</p></body></html>"
            self.write(Raw(200, html, {"Content-Type": "text/html"}))
            return
        ollama = [{"name": "summarizer:latest", "model": "summarizer:latest"}]
        listed = {"data": [model | {"object": "model"} for model in MODELS]}
        self.write(Raw(200, listed | {"models": ollama * self.path.endswith("/tags")}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        if self.path.endswith("/api/show"):  # Ollama's facts about a model
            self.write(Raw(200, {}))
        elif self.path == "/search":
            self.write(Raw(200, self.server.gateway.hits))
        elif self.path.endswith("/embeddings"):
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            self.write(Raw(200, {"data": [{"embedding": vector(t)} for t in texts]}))
        else:
            self.write(self.server.gateway.answer(Request(self.path, headers, body)))
