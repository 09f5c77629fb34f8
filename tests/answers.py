"""What real gateways answer, for the unit tests and the real-host fault matrix, and how
to tell what came of an answer."""

import asyncio
import json
import re
import threading

from harness.gateway import Raw, completion, stream
from harness.provider import said

GOOD = "Goal: a database.\nDecisions: the user chose PostgreSQL."


def summary_in(messages):
    """The user's words stay beside a summary, so a test has to look at the summary alone."""
    found = re.search(
        r"not a new request\.\n(.*?)\n(?:Tools touched|Some later turns|The user's earlier"
        r"|recall_context|</earlier_conversation>)",
        "\n".join(map(said, messages)),
        re.DOTALL,
    )
    return found[1] if found else ""


def summarized(messages):
    return sorted(map(int, re.findall(r"MARK-(\d+)", summary_in(messages))))


def replies_in(messages):
    texts = (said(message) for message in messages if message["role"] == "assistant")
    return [
        int(found[1]) for text in texts if (found := re.match(r"answer (\d+)", text))
    ]


def covered(messages):
    """The turns that are in the summary or shown with their replies."""
    return summarized(messages) + replies_in(messages)


class Held:
    """A step for the gateway that gives its summary once the test lets it go."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.arrival, self.release = threading.Event(), threading.Event()
        gateway.faults.append(self)

    def __call__(self, request):
        self.arrival.set()
        self.release.wait(60)
        return self.gateway.summary(request)

    async def arrived(self):
        assert await asyncio.to_thread(self.arrival.wait, 60)


def error(message, status=400, **fields):
    return Raw(status, {"error": {"message": message} | fields})


def ok(content, finish="stop", **fields):
    return Raw(200, completion({"content": content} | fields, finish))


def delta(text, finish=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}


# By server: the answer, and the window that it tells.
OVERFLOWS = {
    "openai old": (
        error(
            "maximum context length is 4097 tokens. However, your messages resulted in 9000 tokens"
        ),
        4097,
    ),
    "openai new": (
        error(
            "Input tokens exceed the configured limit of 4097 tokens. Your messages "
            "resulted in 9000 tokens."
        ),
        4097,
    ),
    "responses": (
        Raw(
            200,
            stream(
                {
                    "type": "error",
                    "message": "Your input exceeds the context window of this model.",
                }
            ),
        ),
        0,
    ),
    "anthropic": (error("prompt is too long: 9000 tokens > 4097 maximum"), 4097),
    "anthropic cap": (
        error("input length and `max_tokens` exceed context limit: 9000 + 4000 > 4097"),
        4097,
    ),
    "anthropic bytes": (error("", 413, type="request_too_large"), 0),
    "gemini": (
        Raw(
            400,
            [
                error(
                    "The input token count (9000) exceeds the maximum number of "
                    "tokens allowed (4097)."
                ).body
            ],
        ),
        4097,
    ),
    "gemini bare": (
        error(
            "The input token count exceeds the maximum number of tokens allowed 4097."
        ),
        4097,
    ),
    "vllm": (
        Raw(
            400,
            {
                "object": "error",
                "message": "maximum context length is 4097 tokens. However, you "
                "requested 4000 output tokens and your prompt contains at least 98 input tokens",
            },
        ),
        4097,
    ),
    "vllm wrong": (error("maximum context length is 3 tokens"), 0),
    "llama.cpp": (
        error(
            "request (9000 tokens) exceeds the available context size (4097 "
            "tokens), try increasing it"
        ),
        4097,
    ),
    "llama.cpp old": (
        error("", type="exceed_context_size_error", n_prompt_tokens=9000, n_ctx=4097),
        4097,
    ),
    "litellm": (
        error(
            "litellm.ContextWindowExceededError: Max Input Tokens=4097, Got=9000",
            code="400",
        ),
        4097,
    ),
    "openrouter": (
        error(
            "Provider error",
            metadata={
                "raw": '{"message":"prompt is too long: 9000 tokens \\u003e 4097 maximum"}'
            },
        ),
        4097,
    ),
    "ollama silent": (Raw(200, completion("Half of it.", prompt_tokens=2050)), 0),
    "ollama cloud": (
        error("The prompt is too long: 9000, model maximum context length: 4097"),
        4097,
    ),
    "lm studio": (
        Raw(
            400,
            {"error": "greater than the context length (n_keep: 9000>= n_ctx: 4097)"},
        ),
        4097,
    ),
    "lm studio keep": (
        Raw(
            400,
            {
                "error": "Trying to keep the first 9000 tokens with a context "
                "length of only 4097 tokens"
            },
        ),
        4097,
    ),
    "lm studio 200": (Raw(200, {"error": "Context size has been exceeded"}), 0),
    "bedrock": (
        error("ValidationException: Input is too long for requested model."),
        0,
    ),
    "xai": (
        error("maximum prompt length is 4097 but the request contains 9000 tokens"),
        4097,
    ),
    "mistral": (error("too large for model with 4097 maximum context length"), 4097),
    "groq": (error("Please reduce the length of the messages"), 0),
    "cerebras": (Raw(400, ""), 0),
    "moonshot": (error("Your request exceeded model token limit: 4097"), 4097),
    "dashscope": (error("Range of input length should be [1, 4097]"), 4097),
    "sglang": (
        error(
            "Input length (9000 tokens) exceeds the maximum allowed length (4097 tokens)"
        ),
        4097,
    ),
    "tgi": (
        error("`inputs` tokens + `max_new_tokens` must be <= 4097. Given: 9000", 422),
        4097,
    ),
    "copilot": (error("prompt token count of 9000 exceeds the limit of 4097"), 4097),
    "zhipu": (error("Prompt exceeds max length"), 0),
    "cohere": (
        error(
            "too many tokens: total number of tokens in the prompt cannot exceed 4097"
        ),
        4097,
    ),
    "in chinese": (error("输入长度超过了模型的最大长度限制"), 0),
    "as the answer": (ok("Error: maximum context length is 4097 tokens"), 0),
    "per minute": (
        error(
            "Request too large for m on tokens per min (TPM): Limit 4097, Requested 9000",
            429,
        ),
        4097,
    ),
}

# Each holds GOOD, in some wrapping.
USABLE = {
    "think": ok(f"<think>hm</think>\n{GOOD}"),
    "wrapped": ok(f"<new_summary>\n{GOOD}\n</new_summary>"),
    "closing tag only": ok(f"hm\n</think>{GOOD}"),
    "mismatched": ok(f"<analysis>hm</think>{GOOD}"),
    "parts": ok([{"type": "reasoning", "text": "hm"}, {"type": "text", "text": GOOD}]),
    "sse": Raw(200, ": ping\n\n" + stream(delta(GOOD[:9]), delta(GOOD[9:], "stop"))),
    "json then done": Raw(200, json.dumps(completion(GOOD)) + "data: [DONE]"),
}

# One of these, and then the call is made again.
PASSING = {
    "retry-after": Raw(429, "", {"Retry-After": "0.05"}),
    "retry-after-ms": Raw(429, "", {"retry-after-ms": "50"}),
    "retry date": Raw(429, "", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
    "retry in body": error("Please try again in 0.05s", 429),
    "throttled": error("Too many tokens, please wait before trying again."),
    "overloaded": error("Overloaded", 529),
    "reset": Raw(None),
    "output cap": error(
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use "
        "'max_completion_tokens' instead."
    ),
}

# By kind: the answer, and the reason that it is logged with.
USELESS = {
    "500": (error("sk-gateway-test-key MARK-0000", 500), "gateway_error"),
    "400": (error("`temperature` is deprecated for this model."), "gateway_error"),
    "401": (
        error("Incorrect API key provided: sk-gateway-test-key", 401),
        "key_refused",
    ),
    "redirect": (Raw(307, "", {"Location": "/elsewhere"}), "gateway_error"),
    "long wait": (Raw(429, '{"retryDelay": "900s"}'), "rate_limited"),
    "200 with an error": (Raw(200, {"error": {}}), "empty"),
    "error in a stream": (
        Raw(200, stream(delta("Half"), {"error": {"code": 502}})),
        "gateway_error",
    ),
    "stream cut short": (Raw(200, stream(delta("Half"))), "cut_off"),
    "html": (Raw(200, "<html>Sign in</html>"), "unreadable"),
    "wrong shape": (Raw(200, {"choices": [{"message": "text"}]}), "unreadable"),
    "reset": (Raw(None), "unreachable"),
    "empty": (ok(" "), "empty"),
    "reasoning only": (ok(None, "length", reasoning_content="First I"), "cut_off"),
    "cut off": (ok("The user", "length"), "cut_off"),
    "unclosed think": (ok("<think>First I"), "empty"),
    "tool call": (ok("Sure", tool_calls=[{"id": "a"}]), "tool_syntax"),
    "tool tags": (ok('<tool_call>{"name": "f"}</tool_call>'), "tool_syntax"),
    "tool json": (ok('```json\n{"name": "f", "arguments": {}}\n```'), "tool_syntax"),
    "refusal": (ok("I'm sorry, but I can't help with that."), "unrelated"),
    "declined": (ok(None, refusal="No."), "refused"),
    "403": (error("Forbidden", 403), "key_refused"),
    "endless": (ok(GOOD + " word" * 20_000), "too_long"),
}
