"""A stand-in for an agent runtime, which keeps a session for each `user`."""

from collections import defaultdict

from .gateway import Gateway
from .provider import written

PIPE = """
import httpx

class Pipe:
    async def pipe(self, body):
        asked = {"model": "runtime", "messages": body["messages"], "user": body["user"]}
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            answer = await client.post("URL/chat/completions", json=asked)
        for line in answer.json()["choices"][0]["message"]["content"].splitlines(True):
            yield line
"""


class Runtime(Gateway):
    """All that it is sent stays in the session, bar the system text. So a history that
    is sent twice is held twice."""

    def reset(self, window=128_000):
        super().reset(window)
        self.sessions = defaultdict(list)

    def answer(self, request):
        sent = [message for message in request.messages if message["role"] != "system"]
        self.sessions[request.body.get("user")] += sent
        return super().answer(request)

    @property
    def session_id(self):
        """Of the last request."""
        return self.chats[-1].body["user"]

    @property
    def held(self):
        """The text in the session of the last request."""
        return "\n".join(map(written, self.sessions[self.session_id]))

    @property
    def pipe(self):
        """The source of a function that puts this runtime behind a pipe."""
        return PIPE.replace("URL", self.url)
