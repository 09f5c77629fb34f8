"""How a call went. The host passes no status, so it is read from the result."""

import re
from enum import StrEnum

from .messages import Message

REJECTION = re.compile(
    r"[^\n]{0,60}?(?:(?:rejected|denied|declined|cancell?ed) by (?:the )?user"
    r"|user (?:rejected|denied|declined|cancell?ed|doesn't want to proceed)|was not approved)",
    re.IGNORECASE,
)
FAILED_START = re.compile(
    r"\W{0,9}(?:tool_use_error|(?:[\w.]*(?:error|exception)|fatal|ошибка|错误|fehler|erreur)"
    r"(?: ?[:：!(]| \d| (?:[a-z]+ing|while)\b[^\n]{0,200}:|$)|errno \d"
    r"|traceback \(|failed\b|http error|an error occurred|(?:unable to|could not|cannot) "
    r"|(?:command |process )?exit(?:ed with)? (?:code|status):? [1-9]"
    r"|(?:HTTP\S* )?[45]\d\d (?:bad|unauth|forbid|not |internal|service|too many|gateway))",
    re.IGNORECASE,
)
# Only a result that says little else is read this loosely.
TERSE_FAILURE = re.compile(
    r"(?:permission|access) denied|no such file|not found|does not exist|timed out"
    r"|connection refused|not permitted|(?<!\b0)(?<!\bno)(?<!\bnone) failed\b(?!\W+0\b)",
    re.IGNORECASE,
)
FAILED_TALLY = re.compile(r"\b[1-9]\d* failed\b[^\n]*\s*\Z")
EXIT_KEYS = ("exitcode", "returncode", "exitstatus")
TERSE_CHARACTERS = 200


class Outcome(StrEnum):
    FINE = ""
    FAILED = "failed"
    REJECTED = "rejected"
    UNFINISHED = "unfinished"


def outer_fields(result: Message) -> Message:
    """A nested object may tell of a failure that is not the call's own."""
    return {key.lower().replace("_", ""): value for key, value in result.items()}


def exit_code(result: Message) -> object:
    """None unless it is the result of a command that has ended."""
    fields = outer_fields(result)
    return next((fields[key] for key in EXIT_KEYS if key in fields), None)


def outcome_of_json(result: Message) -> Outcome:
    fields, code = outer_fields(result), exit_code(result)
    has_failed = (
        any(fields.get(key) for key in ("error", "errors", "iserror"))
        or any(fields.get(key) is False for key in ("success", "ok"))
        or str(fields.get("status")).lower().startswith(("error", "fail"))
        or code not in (None, 0, "0")
        or (code is None and FAILED_START.match(str(fields.get("stderr") or "")))
    )
    return Outcome.FAILED if has_failed else Outcome.FINE


def outcome_of_prose(result: str) -> Outcome:
    start = result[:1000].lstrip()
    if REJECTION.match(start):
        return Outcome.REJECTED
    is_terse = len(start) <= TERSE_CHARACTERS and TERSE_FAILURE.search(start)
    ends_badly = FAILED_TALLY.search(result[-TERSE_CHARACTERS:])
    has_failed = is_terse or ends_badly or FAILED_START.match(start)
    return Outcome.FAILED if has_failed else Outcome.FINE
