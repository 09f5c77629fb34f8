"""A tool call with its result, whether it came as messages or as a block of text."""

import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from .messages import Message, dig, leaves, name_and_arguments, text_of
from .values import FILE_NAME, SECRET_KEY, values_in

RESOURCE_KEY = re.compile(r"(?i:path|file|url|uri|dir|(?:^|_)ids?$)|[a-z]I[dD]s?$")
SUBJECT_KEY = re.compile(r"query|command|cmd|pattern|name|title", re.IGNORECASE)
REJECTION = re.compile(
    r"[^\n]{0,60}?(?:(?:rejected|denied|declined|cancell?ed) by (?:the )?user"
    r"|user (?:rejected|denied|declined|cancell?ed|doesn't want to proceed))",
    re.IGNORECASE,
)
FAILURE = re.compile(
    r"\W{0,9}(?:tool_use_error|(?:[\w.]*(?:error|exception)|fatal|ошибка|错误|fehler|erreur)"
    r"(?: ?[:：!(]| \d| (?:[a-z]+ing|while)\b[^\n]{0,200}:|$)"
    r"|traceback \(|failed\b|http error|an error occurred|(?:unable to|could not|cannot) "
    r"|(?:command |process )?exit(?:ed with)? (?:code|status):? [1-9]"
    r"|(?:HTTP\S* )?[45]\d\d (?:bad|unauth|forbid|not |internal|service|too many|gateway))",
    re.IGNORECASE,
)
# Only a result that says little else is read this loosely.
TERSE_FAILURE = re.compile(
    r"(?:permission|access) denied|no such file|not found|does not exist|timed out"
    r"|connection refused|not permitted|(?<![0o]) failed\b(?!\W+0)",
    re.IGNORECASE,
)
JSON_FAILURE = re.compile(
    r'"(?:errors?": ?(?:true|"[^"]|\{\s*"|\[\s*[{"])|status": ?"(?i:error|fail)'
    r'|(?:success|ok)": ?false|is_?[eE]rror": ?true|(?:exit_?|return_?)[cC]ode": ?-?[1-9])'
)
SCANNED_CHARACTERS, FILE_CHARACTERS = 16_000, 2000
NESTED = re.compile(r"[{\[]")


# The same few keys come with every call.
is_resource = lru_cache(1024)(RESOURCE_KEY.search)
is_subject = lru_cache(1024)(SUBJECT_KEY.search)


@lru_cache(1024)
def shown_key(path: str) -> str:
    """Empty for a secret."""
    return "" if SECRET_KEY.search(path) else path.rpartition(".")[2] or "value"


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
        """The texts and numbers in its arguments, each with its key, without secrets."""
        return [
            (key, str(value))
            for path, value in leaves(self.parsed)
            if type(value) in (str, int) and value != "" and (key := shown_key(path))
        ]

    @cached_property
    def targets(self) -> list[str]:
        """The files, addresses and ids that it was given."""
        return [
            v
            for key, v in self.inputs
            if is_resource(key) and len(v) <= 400 and "\n" not in v
        ]

    @property
    def subject(self) -> str:
        """What it was run on."""
        for key, value in self.inputs:
            if is_subject(key):
                return value
        return (
            self.targets[0]
            if self.targets
            else self.inputs[0][1] if self.inputs else ""
        )

    @cached_property
    def values(self) -> list[str]:
        """The paths and ids in its result. A file's own text has few that matter."""
        is_file = any(FILE_NAME.search(target) for target in self.targets)
        most = FILE_CHARACTERS if is_file else SCANNED_CHARACTERS
        return [] if self.outcome else values_in(self.result[:most])

    @cached_property
    def outcome(self) -> str:
        """Empty if it went well."""
        head = self.result[:1000].lstrip()
        if self.sent and not self.answer:
            return "unfinished"
        if REJECTION.match(head):
            return "rejected"
        if head.startswith("{"):
            # A nested object may tell of a failure that is not the call's own.
            outer = NESTED.search(head, 1)
            found = JSON_FAILURE.search(head)
            return "failed" * bool(
                found and (not outer or found.start() < outer.start())
            )
        terse = len(head) <= 200 and TERSE_FAILURE.search(head)
        return "failed" * bool(terse or FAILURE.match(head))

    @property
    def users_answer(self) -> str:
        """What the user typed or chose, if this call asked them."""
        if self.name != "ask_user" or self.outcome:
            return ""
        if not isinstance(result := json_or_none(self.result), dict):
            return self.result
        answers = leaves(dig(result, "answers") or dig(result, "answer"))
        unsaid = (".type", ".option_index")
        return "\n".join(
            str(v) for path, v in answers if v and not path.endswith(unsaid)
        )
