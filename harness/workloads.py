"""Conversations to play, and what a provider saw of them."""

import gzip
import json
import re
import sysconfig
import time
from functools import cache
from pathlib import Path

from .gateway import mark_numbers
from .openwebui import Chat
from .provider import said, written

# The result sizes, in characters, of one turn that overflowed a production chat.
HEAVY_TURN = [4200, 9800, 66_871, 3100, 12_400, 2700, 8900, 5600, 7300, 1901, 7200]


def call(name, arguments, key="call_1"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": key, "type": "function", "function": function}


class Workload:
    """Each question, and each fourth answer, has a mark that shows if it is remembered."""

    def __init__(self):
        self.turns, self.results, self.tools = [], [], set()

    def ask(self, text):
        self.turns.append((f"MARK-{len(self.turns):04} {text}", []))
        return self

    def add_call(self, name, arguments, result):
        """A call whose argument `n` says where in `results` its result is."""
        n = len(self.results)
        self.results.append(result or "(no output)")
        self.tools.add(name)
        return call(name, arguments | {"n": n}, f"call_{n}")

    def results_of(self, step):
        """The tool messages that answer a step's calls."""
        return [
            {
                "role": "tool",
                "tool_call_id": made["id"],
                "content": self.results[int(made["id"].removeprefix("call_"))],
            }
            for made in step.get("tool_calls", [])
        ]

    def use(self, *calls, text="", **extra):
        """One round. Each call is (tool, arguments, result)."""
        made = [self.add_call(*each) for each in calls]
        return self.step(
            {"role": "assistant", "content": text, "tool_calls": made} | extra
        )

    def say(self, text):
        mark = f" MARK-{5000 + len(self.turns)}" * (len(self.turns) % 4 == 1)
        return self.step({"role": "assistant", "content": text + mark})

    def step(self, step):
        self.turns[-1][1].append(step)
        return self

    def messages(self):
        """The whole conversation in OpenAI's format."""
        messages = []
        for question, steps in self.turns:
            messages.append({"role": "user", "content": question})
            for step in steps:
                messages += [step, *self.results_of(step)]
        return messages


@cache
def library_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)


def source_code(start, length):
    text = library_source()
    start %= len(text)
    piece = text[start : start + length]
    return piece + source_code(0, length - len(piece)) if len(piece) < length else piece


def reading(turns):
    """A model that reads source files of the given sizes, turn by turn."""
    work, position = Workload(), 0
    for number, sizes in enumerate(turns):
        work.ask(
            f"Read part {number} of the code. What does it do, and what could break?"
        )
        for size in sizes:
            work.use(
                (
                    "read_file",
                    {"path": f"src/part_{position}.py"},
                    source_code(position, size),
                )
            )
            position += size
        work.say(f"The heart of part {number}:\n{source_code(position - 1200, 1200)}")
    return work


def recorded_call(made, later):
    """(tool, arguments, result). The nearest result counts, since some logs reuse ids."""
    results = (said(m) for m in later if m.get("tool_call_id") == made["id"])
    name, arguments = made["function"]["name"], made["function"]["arguments"]
    return re.sub(r"\W", "_", name), json.loads(arguments or "{}"), next(results, None)


def recorded(chat):
    """A list of messages in OpenAI's format, bare or under the key `messages`."""
    messages = chat["messages"] if isinstance(chat, dict) else chat
    work, is_open = Workload(), False
    for index, message in enumerate(messages):
        if message["role"] == "user":
            if is_open:
                work.say("Stopped.")
            work.ask(said(message))
            is_open = True
        elif message["role"] == "assistant" and is_open:
            if calls := message.get("tool_calls"):
                later = messages[index + 1 :]
                work.use(*(recorded_call(c, later) for c in calls), text=said(message))
            else:
                work.say(said(message) or "Done.")
                is_open = False
    return work


def transcripts(path):
    """The chat in a JSON file, or those in a JSON Lines file. Either may be gzipped."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        is_lines = path.removesuffix(".gz").endswith(".jsonl")
        texts = filter(bytes.strip, file) if is_lines else [file.read()]
        return [recorded(json.loads(text)) for text in texts]


def transcript(path):
    (work,) = transcripts(path)
    return work


BUILT = {
    "incident": [HEAVY_TURN] * 30,
    "marathon": [[8000] * 200, [2000]],
    "whale": [[2000], [2_000_000], [2000]],
}


def workloads(name):
    """The chats to measure. A last question that has no recorded answer is left out."""
    works = [reading(BUILT[name])] if name in BUILT else transcripts(name)
    for work in works:
        work.turns = [(question, steps) for question, steps in work.turns if steps]
    return [work for work in works if work.turns]


def is_whole(figures):
    """Whether `play` saw every turn answered and remembered, and no invalid request."""
    turns = {figures[name] for name in ("turns", "answered", "remembered")}
    return len(turns) == 1 and not figures["invalid"]


def play(host, work, chat=None, read=None, model=None):
    """Plays every turn. Between turns the user reads: until `read` returns, or else until
    the host has settled. The steps are played as they are, unless a `model` scripts them.
    """
    gateway, chat = host.gateway, chat or Chat(host)
    host.set_tools(work)
    answered, held, sizes = 0, 0, []
    for question, steps in work.turns:
        gateway.script.clear()
        gateway.script.extend(model.script(question, steps) if model else steps)
        seen, asked = len(gateway.chats), time.monotonic()
        chat.send(question)
        requests = gateway.chats[seen:]
        answered += bool(requests) and not gateway.script and not requests[-1].overflow
        sizes.append(max((request.tokens for request in requests), default=0))
        for summary in gateway.summaries:
            later = [
                request.at for request in requests if request.at > summary.at > asked
            ]
            if later and later[0] >= summary.at + gateway.summarizer_seconds:
                held += 1
                break
        (read or host.settle)()
    visible = set(gateway.chats[-1].remembered)
    past = [
        q + "".join(written(s) for s in steps if isinstance(s, dict))
        for q, steps in work.turns[:-1]
    ]
    return {
        "turns": len(work.turns),
        "answered": answered,
        "remembered": sum(
            visible.issuperset(mark_numbers(t)) for t in [*past, work.turns[-1][0]]
        ),
        "invalid": sum(bool(request.refusal) for request in gateway.chats),
        "held": held,
        "summaries": len(gateway.summaries),
        "billed": round(
            sum(request.billed for request in gateway.chats + gateway.summaries)
        ),
        "largest_by_turn": sizes,
    }
