"""Loaded into a test host as a pipe. It streams the gateway's answers, and tells the
chat of its work as popular pipes do."""

import httpx


class Pipe:
    async def pipe(self, body, __event_emitter__, __task__=None):
        news = {"description": f"Pipe task: {__task__}", "done": True}
        await __event_emitter__({"type": "status", "data": news})
        async with (
            httpx.AsyncClient(base_url="GATEWAY_URL", trust_env=False) as client,
            client.stream(
                "POST", "/chat/completions", json=body | {"stream": True}, timeout=None
            ) as response,
        ):
            async for line in response.aiter_lines():
                if line:
                    yield line
