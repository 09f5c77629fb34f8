"""What every way to reach a summarizer has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..chat.messages import Message
from .answers import Answer


class Question(NamedTuple):
    system: str
    user: str
    cap: int

    @property
    def text(self) -> str:
        return self.system + self.user

    @property
    def messages(self) -> list[Message]:
        return [
            {"role": "system", "content": self.system},
            {"role": "user", "content": self.user},
        ]


@dataclass
class GatewayQuirks:
    """What a gateway has said of itself. All chats share it."""

    window: int
    cap_name: str = "max_tokens"
    stream: bool = False


@dataclass(frozen=True)
class Route(ABC):
    """`params` are the model's own. They hold no `user`, since agent gateways keep a
    session for it, and no tools."""

    name: ClassVar[str]
    model: str
    window: int
    params: Message

    @property
    def identity(self) -> tuple[object, ...]:
        return self.name, self.model, self.window

    @abstractmethod
    async def ask(self, question: Question, quirks: GatewayQuirks) -> Answer: ...
