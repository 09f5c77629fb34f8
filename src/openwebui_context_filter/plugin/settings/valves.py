"""The settings, as the Valves page shows them."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from .typed import amount, globs, trimmed

LEAST_WINDOW = 256
# Not pydantic constraints: a stored value that fails validation would stop every chat.
LEAST = {"context_window": LEAST_WINDOW, "token_budget": 1, "summary_max_tokens": 1}

WINDOW_LINE = re.compile(r"^([^=#\n]*[^=#\s])(?:[ \t]*=|: )[ \t]*(?=\d)", re.MULTILINE)


def valve(default: object, description: str, **options: Any) -> Any:
    words = {"": "empty", "True": "on", "False": "off"}.get(str(default), str(default))
    shown = f"{default:,}" if type(default) is int else words.replace("\n", ", ")
    return Field(default, description=f"{description} Default: {shown}.", **options)


def choice(value: object) -> object:
    return trimmed(value).lower() if isinstance(value, str) else value


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Valves that release 1 or 2 stored, with `model_windows` as lines of `model_settings`.
    They come last, since they yielded to those."""
    values = {name: value for name, value in stored.items() if name != "model_windows"}
    if windows := trimmed(stored.get("model_windows") or ""):
        lines = WINDOW_LINE.sub(r"\1: context_window=", windows)
        values["model_settings"] = (
            f"{stored.get('model_settings') or ''}\n{lines}".strip()
        )
    return values


class Valves(BaseModel):
    summary_model: str = valve(
        "",
        "**Start here: most sites need only this setting and the next two.** The model "
        "that summarizes older turns (a turn is one user message and its reply). Give "
        "its id, or `same` for the model that is answering. A weak model costs less and "
        "forgets more. If this is empty, old replies are left out instead.",
    )
    context_window: int = valve(
        128_000,
        "How many tokens a model accepts, for models whose provider does not say. While "
        "this is left at Default, well-known models get their own size, and the others' "
        "is learned from the first request that is too large.",
    )
    model_settings: str = valve(
        "",
        "Other values for some models, one rule a line, such as `llama*: "
        "context_window=8k, summary_model=same`. Write a setting's label in lower case, "
        "with `_` for spaces. For each setting the first matching line wins. The "
        "pattern `@api` matches API calls that belong to no chat.",
    )
    mode: Literal["full", "fit", "off", "agent"] = valve(
        "full",
        "**The settings from here on rarely need a change.** `full` keeps every long "
        "chat small. `fit` changes only a request that is too large for the model. "
        "`off` changes nothing. `agent` sends only the newest message, to an agent that "
        "keeps its own history; set that by model, in Model Settings.",
    )
    show_status: bool = valve(
        True, "Tell the user, in a line above the reply, what was left out."
    )
    show_summary: bool = valve(
        False,
        "Save each summary under a reply, for the user to read. It stays there when a "
        "message that it covers is deleted, and is shared with the chat.",
    )
    max_recent_turns: int = valve(
        20,
        "The most earlier turns that are sent with their replies. Older ones are "
        "summarized or left out; at Default, only once that saves much.",
    )
    compress_trigger_turns: int = valve(
        10,
        "Summarize when more than this many turns are not yet in the summary; at "
        "Default, only once that saves much.",
    )
    token_budget: int = valve(
        30_000,
        "Also summarize when the summary and the turns after it pass this many tokens, "
        "or a third of the model's window. Lower is cheaper and less exact.",
    )
    freeze_turns: int = valve(
        5,
        "How many of the newest turns stay word for word when a summary is made. Must "
        "be below Max Recent Turns.",
    )
    keep_user_tokens: int = valve(
        40_000,
        "The user's own messages and images stay, up to this many tokens and a third of "
        "the window, after their turns are summarized or left out. 0 keeps none.",
    )
    keep_tool_tokens: int = valve(
        12_000,
        "Tool calls, results and reasoning of earlier turns stay, up to this many tokens "
        "in all; at Default, fewer in a chat with many calls a turn. 0 removes them all.",
    )
    keep_tool_turns: int = valve(
        0,
        "At least this many of the newest earlier turns keep all their tool calls and "
        "results, however large. Each request then pays for them.",
    )
    keep_tools: str = valve(
        "",
        "Tools whose results should stay, such as a to-do list: names or patterns like "
        "`todo*`, one a line. The newest result of each distinct call is kept, up to a "
        "sixth of the model's window.",
    )
    loop_budget: int = valve(
        0,
        "Holds the tool calls and results of the reply that is being written to this "
        "many tokens. That lowers the bill of long replies, but hiding such results has "
        "cost some agents a third of their solved tasks. 0 leaves them whole while they "
        "fit.",
    )
    max_images: int = valve(
        0, "The most images in a request; the newest stay. 0 is no limit."
    )
    recall: Literal["auto", "always", "never"] = valve(
        "auto",
        "Lets the model find what was left out. `auto` gives a search tool to models "
        "that are known to take tools; for the others the filter searches by itself. "
        "`always` gives the tool to any model. `never` turns off both.",
    )
    tool_notes: bool = valve(
        True,
        "Leave a short note in place of removed tool calls. Without it the model may "
        "repeat them, and lose paths and ids.",
    )
    status_lines: str = valve(
        "Tool Executed\nExecuting...\nView Result from *",
        "Progress lines that tools and pipes write into a reply, to be removed when it "
        "is sent again: one pattern a line, where `*` is any text. A wide pattern "
        "removes prose too.",
    )
    arrange_for_cache: bool = valve(
        True,
        "Send whole files before the history, and citation tags and memories where they "
        "keep the provider's cache. Nothing is lost. At Default, not for pipes.",
    )
    pack_results: bool = valve(
        True, "Send tool results without JSON's indentation or long runs of base64."
    )
    cache_control: Literal["auto", "always", "never"] = valve(
        "auto",
        "Mark the part of a request that the next one will repeat, so that the provider "
        "can cache it. `auto` does so only where the mark is needed and known to be taken.",
    )
    no_summary_models: str = valve(
        "",
        "Chat models whose text must never reach the Summary Model: ids or patterns, "
        "one a line.",
    )
    summary_base_url: str = valve(
        "",
        "An OpenAI-compatible address for the Summary Model, such as "
        "`http://localhost:4000/v1`, in place of its connection in Open WebUI.",
    )
    summary_api_key: str = valve(
        "",
        "The key for the Summary Base Url. It is sent nowhere else.",
        json_schema_extra={"input": {"type": "password"}},
    )
    summary_timeout_seconds: float = valve(
        30,
        "The longest that a reply waits for a missing summary. After that it goes on "
        "without, and the summary is finished for the next turn.",
    )
    summary_max_tokens: int = valve(
        4000,
        "The Summary Model's output cap, thinking included. A cut-off answer is thrown "
        "away.",
    )
    summary_prompt: str = valve(
        "",
        "Your own instructions for the Summary Model, in place of the built-in request "
        "for rules in force, decisions, findings and open items.",
    )
    priority: int = valve(
        100,
        "Filters run from low to high. Keep this one after those that add text, so that "
        "it counts what they add.",
    )

    @property
    def manages_history(self) -> bool:
        return self.mode in ("full", "fit")

    @property
    def status_pattern(self) -> re.Pattern[str]:
        return globs(self.status_lines, "\r\n")

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return migrated(stored) if isinstance(stored, dict) else stored

    _choice = field_validator("mode", "recall", "cache_control", mode="before")(choice)

    @field_validator(
        *("context_window", "token_budget", "summary_max_tokens"),
        *("keep_user_tokens", "keep_tool_tokens", "loop_budget"),
        mode="before",
    )
    @classmethod
    def _tokens(cls, value: object) -> object:
        return amount(trimmed(value)) or value if isinstance(value, str) else value

    @field_validator("summary_model", "summary_base_url", "summary_api_key")
    @classmethod
    def _pasted(cls, value: str) -> str:
        return trimmed(value)


class UserValves(BaseModel):
    status: Literal["changes", "always", "never"] = valve(
        "changes",
        "The line above a reply. `changes` tells you when something is left out or "
        "summarized. `always` also shows how full the model's context is.",
    )
    show_summary: bool = valve(
        False,
        "Show what the model remembers of earlier turns, under a reply. It is then saved "
        "and shared with the chat, and stays there if you delete a message that it covers.",
    )

    _choice = field_validator("status", mode="before")(choice)

    def applied_to(self, valves: Valves) -> Valves:
        """What a user has left alone is as the admin has set it."""
        own = self.model_dump(include={"show_summary"}, exclude_unset=True)
        if self.status != "changes":
            own["show_status"] = self.status == "always"
        return valves.model_copy(update=own)


def too_low(valves: Valves) -> dict[str, str]:
    """A complaint for each number that cannot work."""
    return {
        name: f"{name} must be at least {LEAST.get(name, 0)}"
        for name, value in valves
        if type(value) in (int, float) and name != "priority"
        if not value >= LEAST.get(name, 0)
    }


def checked(valves: Valves) -> tuple[Valves, list[str]]:
    """Valves that are safe to run with, and what is wrong with the given ones."""
    low = too_low(valves)
    problems = list(low.values())
    if low:
        valves = Valves(**valves.model_dump(exclude_unset=True, exclude=set(low)))
    if valves.summary_model and valves.freeze_turns >= valves.max_recent_turns:
        problems.append("freeze_turns must be below max_recent_turns")
    if not re.fullmatch(r"(?i:https?://\S+)?", valves.summary_base_url):
        problems.append("summary_base_url must start with http:// or https://")
    return valves, problems
