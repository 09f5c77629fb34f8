"""The documents and citation tags that the host put into a turn's requests, from the
`sources` that it saved with the reply."""

from dataclasses import dataclass

from ..plugin.chat.messages import Message, dig, flat
from ..plugin.chat.turns import Turn

# Of a source that the host makes from a tool's result. An attachment has more.
RESULT_KEYS = {"id", "name", "type"}


@dataclass(frozen=True)
class Sources:
    """`cited` has the names that each tool round added."""

    documents: list[Message]
    cited: list[list[str]]

    @classmethod
    def of(cls, turn: Turn) -> "Sources":
        rounds = (round_ for round_ in turn.rounds if is_tool_round(round_.messages))
        cited = [flat(call.sources for call in round_.calls) for round_ in rounds]
        saved = flat(message.get("sources") or () for message in turn.replies)
        names = set(flat(cited))
        return cls([source for source in saved if was_sent(source, names)], cited)

    @property
    def texts(self) -> list[tuple[str, str]]:
        """Each after its source's name."""
        return [
            (str(dig(source, "source.name")), str(text))
            for source in self.documents
            for text in source["document"]
        ]

    def context(self, rounds: int) -> str:
        """What stands before the question after so many tool rounds."""
        tags = [(name, "") for name in flat(self.cited[:rounds])]
        ids: dict[str, int] = {}
        return "".join(
            f'<source id="{ids.setdefault(name, len(ids) + 1)}" name="{name}">'
            f"{text}</source>\n"
            for name, text in self.texts + tags
        )


def is_tool_round(messages: list[Message]) -> bool:
    """Whether it led to one more request."""
    return len(messages) > 1


def was_sent(saved: Message, cited: set[str]) -> bool:
    """Not a tool round's, nor one that a pipe or a filter only showed to the user."""
    source = dig(saved, "source")
    if not isinstance(source, dict) or not isinstance(saved.get("document"), list):
        return False
    is_rounds = str(source.get("name")) in cited and source.keys() <= RESULT_KEYS
    return ("type" in source or "tool_result" in saved) and not is_rounds
