"""One reply's calls to a filter's hooks, in the order and form that Open WebUI makes them."""

import inspect
from typing import Any

from ..plugin.chat.messages import Message, with_text


class HostedReply:
    """`given` are the reserved arguments, such as `__metadata__`. With no `subject`,
    requests go out as they came."""

    def __init__(self, subject: object, **given: Any) -> None:
        self.subject, self.given = subject, given
        self.base: Message = {}

    async def hook(self, name: str, body: Message) -> Message:
        """A hook gets only the arguments that it names."""
        if not (method := getattr(self.subject, name, None)):
            return body
        named = self.given.keys() & inspect.signature(method).parameters
        result = method(body, **{key: self.given[key] for key in named})
        return dict(await result if inspect.isawaitable(result) else result)

    async def first_round(self, body: Message) -> Message:
        self.base = await self.hook("request", continued(body, []))
        return self.base

    async def later_round(self, loop: list[Message], asked: str = "") -> Message:
        """Each is built on what the filter made of the first, and all the reply so far.
        Once a result can be cited, the host writes the question anew, as `asked`."""
        self.base = asking(self.base, asked)
        return await self.hook("request", continued(self.base, loop))

    async def end(self, messages: list[Message]) -> None:
        await self.hook(
            "outlet", {"model": self.base.get("model"), "messages": messages}
        )


def continued(body: Message, messages: list[Message]) -> Message:
    return body | {"messages": body["messages"] + messages}


def asking(body: Message, text: str) -> Message:
    """With this text, if there is one, in place of the last message's."""
    *earlier, last = body["messages"]
    if not text:
        return body
    return body | {"messages": [*earlier, with_text(last, text)]}
