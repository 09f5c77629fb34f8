"""Time in the filter as a ratio to json.loads of the same request, in the same run."""

import asyncio
import html
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from functools import partial
from itertools import pairwise
from pathlib import Path

from harness.plugin import load
from harness.provider import request_tokens
from harness.workloads import HEAVY_TURN, reading, source_code, transcript

HISTORY_TOKENS, LOOP_TOKENS = 1_670_000, 380_000
SEARCHED_CHARACTERS = 440_000  # 100,000 tokens
TURNS = 54  # of HEAVY_TURN
NEXT = {"role": "user", "content": "Go on."}
TOOLS = [{"type": "function", "function": {"name": "read_file"}}]
QUERIES = [
    "thread lock timeout",
    "decimal rounding context",
    "self return None",
    "_tzinfo_class",
]


def as_blocks(messages):
    """The same history as Open WebUI 0.9 writes it into a reply's text."""
    out = []
    for index, message in enumerate(messages):
        if message["role"] == "user":
            out += [message, {"role": "assistant", "content": ""}]
        elif message["role"] == "assistant":
            out[-1]["content"] += message["content"]
        for at, call in enumerate(message.get("tool_calls", []), index + 1):
            function = call["function"]
            arguments, result = (
                html.escape(json.dumps(text))
                for text in (function["arguments"], messages[at]["content"])
            )
            out[-1]["content"] += (
                f'\n<details type="tool_calls" done="true" name="{function["name"]}" arguments='
                f'"{arguments}">\n<summary>Tool Executed</summary>\n{result}\n</details>\n'
            )
    return out


def grown(messages, tokens):
    return messages * round(tokens / request_tokens({"messages": messages}))


def wire(messages):
    return json.dumps(
        {"model": "chat", "stream": True, "tools": TOOLS, "messages": messages}
    )


def parsed(text):
    """A body, and the best of three times to parse it: the strictest yardstick."""
    return json.loads(text), min(
        timeit.repeat(lambda: json.loads(text), number=1, repeat=3)
    )


async def timed(awaitable):
    """Seconds taken, and the longest that the event loop was held meanwhile."""
    stall, last = 0.0, time.perf_counter()

    def tick():
        nonlocal stall, last, timer
        now = time.perf_counter()
        stall, last = max(stall, now - last), now
        timer = asyncio.get_running_loop().call_later(0.001, tick)

    timer, started = asyncio.get_running_loop().call_later(0.001, tick), last
    await awaitable
    timer.cancel()
    now = time.perf_counter()
    return now - started, max(stall, now - last)


class Bench:
    def __init__(self, gateway):
        self.gateway, self.module = gateway, load()
        self.module.VOCABULARY.load().join()
        self.module.LOGGER.setLevel(logging.INFO)
        self.module.LOGGER.addHandler(logging.FileHandler(os.devnull))

    def forget_counts(self):
        self.module.VOCABULARY.counts.clear()

    def fresh(self, **valves):
        """A filter that has counted nothing yet, and the metadata of a reply."""
        self.forget_counts()
        subject = self.module.Filter()
        subject.valves = subject.Valves(**valves)
        return subject, {"chat_id": "c", "message_id": "m", "tools": {"read_file": {}}}

    async def inlet(self, text):
        subject, _ = self.fresh()
        body, base = parsed(text)
        return base, *await timed(subject.inlet(body))

    async def again(self, text):
        """A chat that this worker has met before, as it has in all but its first turn."""
        subject, metadata = self.fresh()
        await subject.request(json.loads(text), __metadata__=dict(metadata))
        body, base = parsed(text)
        return base, *await timed(subject.request(body, __metadata__=metadata))

    async def small_window(self, text):
        subject, _ = self.fresh(context_window=16_000, keep_user_tokens=0)
        body, base = parsed(text)
        return base, *await timed(subject.inlet(body))

    async def summarized(self, text):
        """Its summary exists, and is found by a hash of the history."""
        subject, _ = self.fresh(
            summary_model="summarizer", summary_base_url=self.gateway.url
        )
        await subject.inlet(json.loads(text))
        self.gateway.reset()
        self.forget_counts()
        body, base = parsed(text)
        return base, *await timed(subject.inlet(body))

    async def last_rounds(self, loop):
        """The request before and the request itself: of the last round that adds to what
        is sent (False), and of the last that moves Fit's cut (True)."""
        subject, _ = self.fresh()
        ends = [n for n, message in enumerate(loop) if message["role"] == "assistant"]

        async def sent(end):
            body = {"model": "chat", "tools": TOOLS, "messages": loop[:end]}
            return len((await subject.request(body))["messages"])

        found = {}
        for end, before in pairwise(reversed([*ends, len(loop)])):
            cuts = await sent(end) < await sent(before)
            if cuts not in found:
                found[cuts] = wire(loop[:before]), wire(loop[:end])
            if len(found) == 2:
                break
        return found

    async def late_round(self, before, text):
        subject, metadata = self.fresh()
        await subject.request(json.loads(before), __metadata__=metadata)
        body, base = parsed(text)
        return base, *await timed(subject.request(body, __metadata__=metadata))

    async def recall(self, text, later):
        subject, metadata = self.fresh()
        body, base = parsed(text)
        await subject.request(body, __metadata__=metadata)
        search = metadata["tools"]["recall_context"]["callable"]
        first = await timed(search(query="socket address family"))
        rest = [await timed(search(query=query)) for query in QUERIES * later]
        return base, *(max(rest) if later else first)


async def cases(bench, history, loop):
    tools, blocks = wire([*history, NEXT]), wire([*as_blocks(history), NEXT])
    rounds = await bench.last_rounds(loop)
    return {
        "inlet, tool messages": lambda: bench.inlet(tools),
        "inlet, details blocks": lambda: bench.inlet(blocks),
        "inlet, with a summary": lambda: bench.summarized(tools),
    } | {
        "request, late round" + " that cuts" * cuts: partial(bench.late_round, *pair)
        for cuts, pair in sorted(rounds.items())
    }


async def built_cases(bench, turns, rounds):
    history = reading([HEAVY_TURN] * turns).messages()
    tools = wire([*history, NEXT])
    chatty = wire([*reading([[1200] * 5] * turns * 2).messages(), NEXT])
    prose = source_code(0, SEARCHED_CHARACTERS * turns // TURNS)
    # One wide letter would double the memory of a whole text, at one size only.
    prose = prose.encode("ascii", "replace").decode()
    asked = {"role": "user", "content": f"Where is the {QUERIES[0]}?"}
    document = wire(
        [asked | {"content": f'<source id="1">{prose}</source>\n{asked["content"]}'}]
    )
    replies = (prose[at : at + 2000] for at in range(0, len(prose), 2000))
    said = [
        m for text in replies for m in (NEXT, {"role": "assistant", "content": text})
    ]
    searched = wire([*said, asked])
    return await cases(bench, history, reading([[8000] * rounds]).messages()[:-1]) | {
        "inlet, many small results": lambda: bench.inlet(chatty),
        "inlet, a document to fit": lambda: bench.small_window(document),
        "inlet, a history to search": lambda: bench.small_window(searched),
        "recall, first search": lambda: bench.recall(tools, later=False),
        "recall, slowest later search": lambda: bench.recall(tools, later=True),
    }


async def median(case, repeats):
    return map(statistics.median, zip(*[await case() for _ in range(repeats)]))


def ratios(base, seconds, stall):
    return {
        "ms": round(1000 * seconds, 1),
        "x json.loads": round(seconds / base, 2),
        "stall x json.loads": round(stall / base, 2),
    }


async def peak_bytes(case):
    tracemalloc.start()
    await case()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def replay(chats, turns):
    """Seconds and peak memory of the command, on a JSON Lines export."""
    # The command reports its own peak: that of a child starts at its parent's.
    program = (
        "import atexit, re; from openwebui_context_filter.cli.main import app; atexit.register("
        "lambda: print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])); app()"
    )
    messages = reading([[6000, 2000]] * turns * chats).messages()
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder, "export.jsonl")
        per_chat = len(messages) // chats
        lines = (
            json.dumps({"messages": messages[n : n + per_chat]})
            for n in range(0, len(messages), per_chat)
        )
        export.write_text("\n".join(lines))
        started = time.perf_counter()
        command = [sys.executable, "-c", program, "replay", export]
        out = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        return time.perf_counter() - started, int(out.split()[-1])


async def measure_transcripts(bench, paths, repeats):
    """Each repeated to the size of the built history and loop, then whole, then its start."""
    for path in paths:
        work = transcript(path)
        whole = work.messages()
        rounds = [m for m in whole if "tool_calls" in m or m["role"] == "tool"]
        del work.turns[3:]
        loop = [NEXT, *grown(rounds, LOOP_TOKENS)]
        timings = await cases(bench, grown(whole, HISTORY_TOKENS), loop) | {
            "inlet, as it is": partial(bench.inlet, wire([*whole, NEXT])),
            "request, met before": partial(bench.again, wire([*whole, NEXT])),
            "inlet, three turns": partial(bench.inlet, wire([*work.messages(), NEXT])),
        }
        for name, case in timings.items():
            row = ratios(*await median(case, repeats))
            yield {"transcript": Path(path).name, "work": name} | row


async def measure(bench, repeats):
    size = request_tokens({"messages": reading([HEAVY_TURN] * TURNS).messages()})
    print(f"History: {size:,} tokens. Loop: 200 rounds. Medians of {repeats} runs.")
    large, tenfold, small = (
        await built_cases(bench, TURNS, 200),
        await built_cases(bench, 10 * TURNS, 2000),
        await built_cases(bench, 3, 3),
    )
    for name, case in large.items():
        base, seconds, stall = await median(case, repeats)
        _, more, _ = await median(tenfold[name], 3)
        row = {
            "work": name,
            **ratios(base, seconds, stall),
            "10x input: time": round(more / seconds, 1),
            "10x input: memory": round(
                await peak_bytes(tenfold[name]) / await peak_bytes(case), 1
            ),
        }
        if name in small:  # three rounds need no cut
            _, few, _ = await median(small[name], repeats)
            row["3 turns: ms"] = round(1000 * few, 2)
        yield row
    short = wire([*reading([[1500]] * 3).messages(), NEXT])
    _, seconds, _ = await median(lambda: bench.inlet(short), 10 * repeats)
    yield {"work": "inlet, three short turns", "ms": round(1000 * seconds, 2)}
    seconds, memory = replay(10, 40)
    for name, shape in (("more chats", (100, 40)), ("longer chats", (10, 400))):
        more, more_memory = replay(*shape)
        yield {
            "work": f"replay, {name}",
            "ms": round(1000 * seconds),
            "10x input: time": round(more / seconds, 1),
            "10x input: memory": round(more_memory / memory, 1),
        }
