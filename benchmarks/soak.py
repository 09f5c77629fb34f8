"""Many chats at once on one real host: do they stay apart, and does memory level off?"""

import asyncio
import gc
import itertools
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.openwebui import Chat
from harness.plugin import load
from harness.provider import tokens
from harness.workloads import Workload, call, source_code


def searching_model(request):
    """Reads a file, searches for a result that was removed, then answers."""
    last = request.messages[-1]
    if last["role"] == "user":
        return {"content": "", "tool_calls": [call("read_file", {"n": 0}, "read")]}
    if last["tool_call_id"] == "read":
        return {
            "content": "",
            "tool_calls": [call("recall_context", {"query": "cabinet"}, "find")],
        }
    # An earlier search's answer may still be there, and is then not given again.
    return {"content": "Found." if "cabinet of MARK-" in request.text else "Nothing."}


def history_with_result(mark):
    block = (
        '<details type="tool_calls" done="true" name="find">\n'
        f"<summary>Tool Executed</summary>\nIt is in the cabinet of {mark}.\n</details>"
    )
    return [
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": f"{block}\nI have."},
    ]


def crowd(host, chats, turns):
    """Chat n says MARK-n in each turn, so any other mark in its requests is a leak."""
    gateway = host.gateway
    gateway.reset()
    gateway.script.extend(itertools.repeat(searching_model, 3 * chats * turns))
    host.set_tools(Workload().ask("").use(("read_file", {}, source_code(0, 20_000))))

    def talk(number):
        chat, found = Chat(host, history=history_with_result(f"MARK-{number}")), 0
        for turn in range(turns):
            chat.start(f"MARK-{number} question {turn}")
            chat.wait(pause=0.5)
            found += "Found." in chat.answer()
        return turns - found

    with ThreadPoolExecutor(chats) as pool:
        failed = sum(pool.map(talk, range(chats)))
    requests = gateway.chats + gateway.summaries
    status = Path(f"/proc/{host.process.pid}/status").read_text()
    return {
        "requests": len(gateway.chats),
        "summaries": len(gateway.summaries),
        "failed": failed + sum(bool(request.refusal) for request in requests),
        "leaks": sum(
            len(set(re.findall(r"MARK-\d+", request.text))) > 1 for request in requests
        ),
        "host MB": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024,
    }


async def retained(gateway, chats, waves):
    """The filter's own memory, with no host: each new chat is summarized and searched."""
    module = load()
    module.VOCABULARY.load().join()
    subject = module.Filter()
    limits = {"compress_trigger_turns": 2, "freeze_turns": 1}
    subject.valves = subject.Valves(
        summary_model="summarizer", summary_base_url=gateway.url, **limits
    )

    async def reply(number):
        work = Workload()
        for turn in range(3):
            text = source_code(9000 * (3 * number + turn), 9000)
            work.ask(f"chat {number}").use(("read_file", {}, text)).say(text[:600])
        metadata = {
            "chat_id": str(number),
            "message_id": "m",
            "tools": {"read_file": {}},
        }
        messages = work.ask("Go on.").messages()
        body = {"stream": True, "tools": [{"name": "read_file"}], "messages": messages}
        await subject.request(body, __metadata__=metadata)
        await metadata["tools"]["recall_context"]["callable"](query="return")
        await subject.outlet({}, __metadata__=metadata)

    await reply(0)
    tracemalloc.start()
    for wave in range(waves):
        for start in range(wave * chats, (wave + 1) * chats, 50):
            await asyncio.gather(*map(reply, range(start, start + 50)))
        await asyncio.sleep(0.2)
        gateway.reset()
        tokens.cache_clear()
        gc.collect()
        yield {
            "chats": (wave + 1) * chats,
            "filter MB": round(tracemalloc.get_traced_memory()[0] / 1e6, 1),
        }
