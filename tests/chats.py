"""Short ways to write a chat and to send it through the filter."""

import asyncio
import copy
import html
import json
import re
from pathlib import Path

from harness.provider import parts, refusal, said, written
from harness.workloads import call
from openwebui_context_filter.cli.hooks import HostedReply

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Set, these are exact. Left alone they would wait for longer chats than most tests write.
COUNTS = {"compress_trigger_turns": 10, "max_recent_turns": 20}
VERSIONS = ["0.9.1", "0.11.0", "0.12.4"]
TOOLS = [{"type": "function", "function": {"name": "read_file"}}]
IMAGE = {
    "type": "image_url",
    "image_url": {"url": "data:image/png;base64," + "QUJD" * 500_000},
}
IMAGES_TEXT = "Here are the images from the tool results above. Please analyze them."
TOOL_IMAGES = {
    "role": "user",
    "content": [{"type": "text", "text": IMAGES_TEXT}, IMAGE],
}


def system(text="Be brief."):
    return {"role": "system", "content": text}


def user(content="Go on."):
    return {"role": "user", "content": content}


def reply(content="Done.", *calls, **extra):
    called = {"tool_calls": list(calls)} if calls else {}
    return {"role": "assistant", "content": content} | called | extra


def result(key, content):
    return {"role": "tool", "tool_call_id": key, "content": content}


def used(content, name="read_file", /, key="c1", **arguments):
    return [reply("", call(name, arguments, key)), result(key, content)]


def block(content, name="read_file", **arguments):
    sent, got = (
        html.escape(json.dumps(text)) for text in (json.dumps(arguments), content)
    )
    head = f'<details type="tool_calls" done="true" id="c" name="{name}" arguments="{sent}">'
    return f"{head}\n<summary>Tool Executed</summary>\n{got}\n</details>"


def talk(turns, words=3, start=0):
    pairs = (
        (user(f"MARK-{n:04} question"), reply(f"answer {n}" + " word" * words))
        for n in range(start, start + turns)
    )
    return [message for pair in pairs for message in pair]


def text(messages):
    return "\n".join(map(written, messages))


def marks(messages):
    return sorted({int(number) for number in re.findall(r"MARK-(\d+)", text(messages))})


def answers(messages):
    """The numbers of the `talk` turns whose replies are shown."""
    replies = (m for m in messages if m["role"] == "assistant")
    return [int(number) for number in re.findall(r"answer (\d+)", text(replies))]


def calls_in(messages):
    return [made for message in messages for made in message.get("tool_calls", [])]


def results_in(messages):
    return [said(message) for message in messages if message["role"] == "tool"]


def refs(messages):
    return re.findall(r"ref=(\w+)", text(messages))


async def inlet(subject, messages, model="chat", **body):
    """What goes out is checked to be valid, and what came in to be unchanged."""
    body |= {"model": model, "messages": messages}
    before = copy.deepcopy(body)
    out = await subject.inlet(body)
    assert body == before
    assert {**out, "messages": None} == {**before, "messages": None}
    assert refusal(out["messages"]) is None
    return out["messages"]


class Session(HostedReply):
    """One reply on a host with the `request` hook. What goes out is checked to be valid."""

    def __init__(
        self, subject, chat_id="chat-1", user_id="user-1", model=None, **metadata
    ):
        self.events = events = []

        async def emit(event):
            events.append(event)

        self.metadata = {"chat_id": chat_id, "message_id": "m"}
        self.metadata |= {"tools": {"read_file": {}}} | metadata
        given = {"__user__": {"id": user_id}, "__event_emitter__": emit}
        super().__init__(subject, __metadata__=self.metadata, __model__=model, **given)

    async def request(self, messages, **body):
        self.came = {"model": "chat", "stream": True, "tools": TOOLS} | body
        self.came["messages"] = messages
        return self.checked(await self.first_round(self.came))

    async def round(self, loop):
        """The next request, once the reply has made all of these calls."""
        return self.checked(await self.later_round(loop))

    def checked(self, body):
        self.body = body
        assert refusal(body["messages"]) is None
        return body["messages"]

    async def end(self, answer="Done."):
        await super().end([reply(answer)])
        await settled(self.subject)

    async def receipt(self, **arguments):
        """What the host saves of a look-up."""
        return await self.metadata["tools"]["recall_context"]["callable"](**arguments)

    async def recall(self, **arguments):
        """What the model is sent of it in the next round: a text, or an image's address.
        The reply then goes on as if that round had not been."""
        receipt, came, body = await self.receipt(**arguments), self.came, self.body
        loop = used(receipt, "recall_context", key="look", **arguments)
        last = (await self.request(**came | {"messages": came["messages"] + loop}))[-1]
        await self.request(**came)
        self.body = body
        images = [
            part["image_url"]["url"] for part in parts(last) if "image_url" in part
        ]
        return images[-1] if images else said(last)

    async def read(self, ref):
        """Every page of a ref, joined."""
        pages, offset = [], 0
        while offset is not None:
            header, _, page = (await self.recall(ref=ref, offset=offset)).partition(
                "\n"
            )
            assert "characters" in header, header
            more = re.search(r"offset=(\d+)\]$", header)
            pages.append(page)
            offset = int(more[1]) if more else None
        return "".join(pages)

    @property
    def statuses(self):
        return [
            event["data"]["description"]
            for event in self.events
            if event["type"] == "status"
        ]


async def settled(subject):
    """Waits for the filter's background work."""
    await asyncio.sleep(0)
    while tasks := [
        *subject._replies.worker.background,
        *(job.task for job in subject._replies.worker.jobs.running.values()),
    ]:
        await asyncio.wait(tasks)
