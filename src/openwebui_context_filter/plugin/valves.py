"""The settings, and how their text is read."""

import fnmatch
import re
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel, Field, field_validator

AMOUNT = re.compile(
    r"(?:(?P<whole>\d{1,3}(?:[,._'\s]\d{3}){1,3}|\d{1,10})"
    r"|(?P<number>\d{1,6}(?:[.,]\d{1,2}|\.\d{3})?)\s*(?P<unit>[km]))(?:\s*tokens)?",
    re.IGNORECASE,
)
# The least value that works. Not a pydantic constraint: a stored value that fails
# validation would stop every chat.
LEAST = {
    "context_window": 256,
    "max_recent_turns": 0,
    "compress_trigger_turns": 0,
    "token_budget": 1,
    "freeze_turns": 0,
    "keep_tool_turns": 0,
    "summary_timeout_seconds": 0,
    "summary_max_tokens": 1,
}


def amount(text: str) -> int | None:
    """Reads 128000, 128,000, 128k or 1.5M."""
    match = AMOUNT.fullmatch(text.strip())
    if not match:
        return None
    if match["whole"]:
        return int(re.sub(r"\D", "", match["whole"]))
    scale = 1000 if match["unit"] in "kK" else 1_000_000
    return round(float(match["number"].replace(",", ".")) * scale)


def trimmed(text: str) -> str:
    return text.replace("\ufeff", "").strip()


@lru_cache(maxsize=256)
def globs(text: str, separators: str = "\r\n,") -> re.Pattern[str]:
    """Matches a whole string, in any letter case, against a list of glob patterns."""
    patterns = filter(None, map(trimmed, re.split(f"[{separators}]", text)))
    # Brackets are literal: they are common in status lines and model names.
    either = "|".join(fnmatch.translate(p.replace("[", "[[]")) for p in patterns)
    return re.compile(either or "(?!)", re.IGNORECASE)


@lru_cache(maxsize=8)
def window_rules(text: str) -> tuple[list[tuple[re.Pattern[str], int]], list[str]]:
    """The rules of `model_windows`, and a complaint for each line that is not one."""
    rules, complaints = [], []
    for number, raw in enumerate(text.splitlines(), 1):
        line = trimmed(raw.partition("#")[0])
        pattern, _, value = line.rpartition("=" if "=" in line else ": ")
        tokens = amount(value) or 0
        if pattern.strip() and tokens >= LEAST["context_window"]:
            rules.append((globs(pattern.strip(" \t\"'")), tokens))
        elif line:
            complaints.append(
                f"model_windows line {number} ({line[:60]!r}) is not like 'gpt-4o* = 128k'"
            )
    return rules, complaints


class Valves(BaseModel):
    summary_model: str = Field(
        default="",
        description="The model that summarizes older turns: its id from the model "
        "picker. A small, fast one is enough. Empty: nothing is summarized, and turns "
        "past max_recent_turns are left out.",
    )
    context_window: int = Field(
        default=128_000,
        description="Tokens that a model takes, where neither model_windows nor its "
        "provider says. Too high and long chats overflow; too low and they are cut early.",
    )
    model_windows: str = Field(
        default="",
        description="Windows by model id, one a line, such as `gpt-4o* = 128k`. The "
        "first match wins, over what the provider reports too.",
    )
    show_status: bool = Field(
        default=True,
        description="Show a status line when the filter did something that matters, and "
        "each new summary under its reply. Off: only the log tells of a fallback.",
    )
    max_recent_turns: int = Field(
        default=20,
        description="The most finished turns sent word for word. More is costlier; "
        "fewer leans on the summary and on recall.",
    )
    compress_trigger_turns: int = Field(
        default=10,
        description="Summarize when more turns than this are not in the summary. Lower "
        "means shorter requests but more summary calls and cache misses.",
    )
    token_budget: int = Field(
        default=30_000,
        description="Also summarize when the stripped history has more tokens than "
        "this, or than a third of the window. Lower is cheaper and less exact.",
    )
    freeze_turns: int = Field(
        default=5,
        description="The newest turns that a summary leaves word for word. More keeps "
        "detail and makes summaries more frequent. Must be below max_recent_turns.",
    )
    recall: Literal["auto", "always", "never"] = Field(
        default="auto",
        description="Give the model a tool that searches and reads what was removed. "
        "auto: where it is known to take tools. always: a model that does not may refuse.",
    )
    tool_notes: bool = Field(
        default=True,
        description="Leave a short note of the calls that were removed. Off saves a few "
        "tokens, but the model may repeat calls and lose ids.",
    )
    keep_tool_turns: int = Field(
        default=0,
        description="The newest finished turns that keep their calls and results. "
        "Saves re-reading, at the price of their full size in each request.",
    )
    keep_tools: str = Field(
        default="",
        description="Tools whose calls and results are not stripped: names or patterns, "
        "one a line. Best for small results that stay useful, such as a to-do list.",
    )
    status_lines: str = Field(
        default="Tool Executed\nExecuting...\nView Result from *",
        description="Whole lines to remove from old replies: glob patterns, one a line. "
        "A wide pattern removes prose too.",
    )
    cache_control: Literal["auto", "always", "never"] = Field(
        default="auto",
        description="Mark what the next request will repeat, for prompt caching. "
        "auto: for Claude only, since some other providers refuse the mark.",
    )
    no_summary_models: str = Field(
        default="",
        description="Chat models whose text must never reach the summarizer: ids or "
        "patterns, one a line. Their old turns are left out instead.",
    )
    summary_base_url: str = Field(
        default="",
        description="An OpenAI-compatible address for summary_model, such as "
        "`http://localhost:4000/v1`. Empty: the model's own connection in Open WebUI.",
    )
    summary_api_key: str = Field(
        default="",
        description="The key for summary_base_url. It is sent nowhere else.",
        json_schema_extra={"input": {"type": "password"}},
    )
    summary_timeout_seconds: float = Field(
        default=30,
        description="The longest that a reply waits for a missing summary. After that it "
        "goes on without, and the summary is finished for the next turn.",
    )
    summary_max_tokens: int = Field(
        default=4000,
        description="The summarizer's output cap, thinking included. Keep it well above "
        "the 600 or so that a summary takes: a cut-off answer is thrown away.",
    )
    summary_prompt: str = Field(
        default="",
        description="Your own instructions for the summarizer. Empty: goals, decisions, "
        "constraints, identifiers, done and open, in the chat's language.",
    )
    priority: int = Field(
        default=100,
        description="Filters run from low to high. Keep this one after those that add "
        "text, so that it counts what they add.",
    )

    @property
    def keeps_results(self) -> bool:
        return bool(self.keep_tools or self.keep_tool_turns)

    @field_validator("recall", "cache_control", mode="before")
    @classmethod
    def _choice(cls, value: object) -> object:
        return trimmed(value).lower() if isinstance(value, str) else value

    @field_validator(
        "context_window", "token_budget", "summary_max_tokens", mode="before"
    )
    @classmethod
    def _tokens(cls, value: object) -> object:
        return amount(trimmed(value)) or value if isinstance(value, str) else value

    @field_validator("summary_model", "summary_base_url", "summary_api_key")
    @classmethod
    def _pasted(cls, value: str) -> str:
        return trimmed(value)


def checked(valves: Valves) -> tuple[Valves, list[str]]:
    """Valves that are safe to run with, and what is wrong with the given ones."""
    low = [name for name, least in LEAST.items() if not getattr(valves, name) >= least]
    problems = [f"{name} must be at least {LEAST[name]}" for name in low]
    if low:
        defaults = {name: Valves.model_fields[name].default for name in low}
        valves = valves.model_copy(update=defaults)
    if valves.summary_model and valves.freeze_turns >= valves.max_recent_turns:
        problems.append("freeze_turns must be below max_recent_turns")
    if not re.fullmatch(r"(?i:https?://\S+)?", valves.summary_base_url):
        problems.append("summary_base_url must start with http:// or https://")
    return valves, problems
