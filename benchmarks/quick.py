"""A stand-in for Open WebUI that calls a filter's `request` and `outlet` hooks, and no more."""

import asyncio
import copy
import uuid

from harness import plugin
from harness.gateway import Request
from openwebui_context_filter.cli.hooks import HostedReply

# A task that runs for this long after its reply is taken for one that never ends.
PATIENCE_SECONDS = 10


class QuickHost:
    """Has what `play` needs of a host. With no `path`, requests go out unfiltered."""

    def __init__(self, gateway, path, valves):
        self.gateway, self.filter = gateway, None
        # One loop for all replies, because a filter's tasks outlive them.
        self.runner, self.endless = asyncio.Runner(), set()
        if path:
            self.filter = plugin.load(path).Filter()
            if not hasattr(self.filter, "request"):
                raise ValueError(f"{path} has no request hook, so it needs a real host")
            self.filter.valves = self.filter.Valves(**valves)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.runner.close()

    def set_tools(self, work):
        self.work = work

    def serve_last_result(self, work):
        """Nothing to do: results are read straight from the workload."""

    def settle(self):
        """Lets the filter finish what it began, such as a summary."""
        while tasks := asyncio.all_tasks(self.runner.get_loop()) - self.endless:
            waiting = asyncio.wait(tasks, timeout=PATIENCE_SECONDS)
            _, unfinished = self.runner.run(waiting)
            self.endless |= unfinished


class QuickChat:
    def __init__(self, host, model):
        self.host, self.model, self.history = host, model, []
        # A temporary chat's summaries need no database.
        self.id = f"temporary:{uuid.uuid4()}"

    def send(self, text):
        self.history.append({"role": "user", "content": text})
        self.host.runner.run(self.reply())

    async def reply(self):
        host, names = self.host, sorted(self.host.work.tools or ["idle"])
        metadata = {"chat_id": self.id, "message_id": str(uuid.uuid4())}
        metadata["tools"] = {name: {} for name in names}

        tools = [{"type": "function", "function": {"name": n}} for n in names]
        body = {"model": self.model, "stream": True, "tools": tools}
        reply = HostedReply(host.filter, __user__={"id": "user"}, __metadata__=metadata)
        body = await reply.first_round(body | {"messages": copy.deepcopy(self.history)})
        reply_start = len(self.history)
        while step := await self.ask_model(body):
            self.history += [step, *host.work.results_of(step)]
            if not step.get("tool_calls"):
                return await reply.end(copy.deepcopy(self.history))
            body = await reply.later_round(self.history[reply_start:])
        return None

    async def ask_model(self, body):
        """The model's message, or None if the request overflowed its window."""
        await asyncio.sleep(0)  # the filter's own tasks run while a model answers
        request = Request("/v1/chat/completions", {}, body | {"stream": False})
        answer = self.host.gateway.answer(request)
        return None if request.overflow else answer.body["choices"][0]["message"]
