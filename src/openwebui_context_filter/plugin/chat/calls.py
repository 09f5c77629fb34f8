"""A tool call with its result, whether it came as messages or as a block of text."""

import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from .messages import Message, dig, leaves, name_and_arguments, text_of
from .outcomes import Outcome, exit_code, outcome_of_json, outcome_of_prose
from .values import FILE_NAME, SECRET_KEY, values_in_fields, values_in_prose

RECALL_TOOL = "recall_context"
# Of a key in snake case, the last words tell what it holds.
RESOURCE_KEY = re.compile(
    r"(?:^|_)(?:file_?name|(?:file)?path|file|ur[li]|(?:work)?dir(?:ectory)?|folder|id)s?$"
)
SUBJECT_KEY = re.compile(r"(?:^|_)(?:query|command|cmd|pattern|name|title)s?$")
OUTPUT_KEYS = ("output", "stdout", "result")
CITED_FIELDS = {
    **dict.fromkeys(("view_file", "view_knowledge_file"), "filename"),
    **dict.fromkeys(("query_knowledge_files", "query_chat_files"), "source"),
}
SCANNED_CHARACTERS, FILE_CHARACTERS, SCANNED_FIELDS = 16_000, 2000, 400


# The same few keys come with every call.
@lru_cache(1024)
def is_named(key: str, kind: re.Pattern[str]) -> bool:
    return bool(kind.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()))


@lru_cache(1024)
def shown_key(path: str) -> str:
    """Empty for a secret."""
    return "" if SECRET_KEY.search(path) else path.rpartition(".")[2] or "value"


def fields_of(data: object) -> list[tuple[str, str]]:
    """The first texts and numbers in JSON, each with its key, without secrets."""
    return [
        (key, str(value))
        for path, value in islice(leaves(data), SCANNED_FIELDS)
        if type(value) in (str, int) and value != "" and (key := shown_key(path))
    ]


def json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


@dataclass(frozen=True, eq=False)
class Call:
    """`sent` and `answer` are the call and the result as the provider's messages hold
    them. A block of text has neither, and an unanswered call has no `answer`."""

    name: str
    arguments: str
    result: str
    sent: Message | None = None
    answer: Message | None = None

    @classmethod
    def native(cls, sent: Message, answer: Message | None) -> "Call":
        name, arguments = name_and_arguments(sent)
        # With the host's tool search on, the real call is inside one to `call_tool`.
        if name == "call_tool":
            match json_or_none(arguments):
                case {"tool_name": str(inner), "params": str(params)}:
                    name, arguments = inner, params
        return cls(name, arguments, text_of(answer or {}), sent, answer)

    @property
    def messages(self) -> list[Message]:
        asked = {"role": "assistant", "tool_calls": [self.sent]}
        return [asked, self.answer] if self.answer else [{"content": self.result}]

    @cached_property
    def parsed(self) -> Any:
        return json_or_none(self.arguments)

    @property
    def is_replayable(self) -> bool:
        """Providers refuse a past call whose arguments are not JSON."""
        answered = self.answer is not None and self.answer["role"] == "tool"
        return answered and self.parsed is not None

    @cached_property
    def inputs(self) -> list[tuple[str, str]]:
        return fields_of(self.parsed)

    @cached_property
    def returned(self) -> Any:
        """Its result, if that is a JSON object or list."""
        is_nested = self.result[:20].lstrip().startswith(("{", "["))
        return json_or_none(self.result) if is_nested else None

    @cached_property
    def targets(self) -> list[str]:
        """The files, addresses and ids that it was given."""
        return [
            v
            for key, v in self.inputs
            if is_named(key, RESOURCE_KEY) and len(v) <= 400 and "\n" not in v
        ]

    @cached_property
    def subject(self) -> str:
        """What it was run on."""
        for key, value in self.inputs:
            if is_named(key, SUBJECT_KEY):
                return value
        return next(iter(self.targets or [value for _, value in self.inputs]), "")

    @cached_property
    def values(self) -> list[str]:
        """The paths and ids in its result. A file's own text has few that matter."""
        result = self.returned
        if self.outcome:
            return []
        if isinstance(result, dict) and exit_code(result) is not None:
            # The process id and log of a command that has ended are of no more use.
            result = {k: v for k, v in result.items() if k.lower() in OUTPUT_KEYS}
        if result is not None:
            return values_in_fields(fields_of(result))
        is_file = any(FILE_NAME.search(target) for target in self.targets)
        text = self.result[: FILE_CHARACTERS if is_file else SCANNED_CHARACTERS]
        is_cut = len(text) < len(self.result)
        return values_in_prose(text.rpartition("\n")[0] if is_cut else text)

    @cached_property
    def outcome(self) -> Outcome:
        if self.sent and not self.answer:
            return Outcome.UNFINISHED
        if isinstance(self.returned, dict):
            return outcome_of_json(self.returned)
        return outcome_of_prose(self.result) if self.returned is None else Outcome.FINE

    @property
    def sources(self) -> list[str]:
        """The names of the pages or files that the host lets a reply cite from it."""
        if self.name == "fetch_url":
            has_error = isinstance(self.returned, dict) and "error" in self.returned
            is_fetched = self.result and not has_error
            return [str(dig(self.parsed, "url"))] if is_fetched else []
        key = CITED_FIELDS.get(self.name)
        items = self.returned if isinstance(self.returned, list) else [self.returned]
        return [str(name) for item in items if key and (name := dig(item, key))]

    @property
    def users_answer(self) -> str:
        """What the user typed or chose, if this call asked them."""
        if self.name != "ask_user" or self.outcome:
            return ""
        if not isinstance(result := self.returned, dict):
            return self.result
        answers = leaves(dig(result, "answers") or dig(result, "answer"))
        unsaid = (".type", ".option_index")
        return "\n".join(
            str(v) for path, v in answers if v and not path.endswith(unsaid)
        )
