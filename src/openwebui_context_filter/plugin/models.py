"""What is known of a model: its window, its tokenizer's appetite, its provider's rules."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .messages import Message
from .valves import LEAST, Valves, amount, window_rules

# Where providers report the served window, the most specific first.
WINDOW_FIELDS = (
    "max_model_len",
    "meta.n_ctx",
    "loaded_instances.config.context_length",
    "top_provider.context_length",
    "context_length",
    "max_input_tokens",
    "model_info.max_input_tokens",
    "context_window",
    "max_context_length",
    "inputTokenLimit",
)
LITELLM_CREATED = 1677610602  # the date that it lists for every model
REPLY_CAPS = ("max_completion_tokens", "max_tokens", "num_predict")
CLAUDE_VERSION = re.compile(r"(?:opus|sonnet|haiku|fable)-(\d)(?:[.-](\d))?(?!\d)")


class Window(NamedTuple):
    tokens: int
    source: str


def dig(data: Any, path: str) -> Any:
    """The value at a dotted path, through the first item of any list; else None."""
    for key in path.split("."):
        if isinstance(data, list) and data:
            data = data[0]
        data = data.get(key) if isinstance(data, dict) else None
    return data


def meant(typed: str, ids: Collection[str]) -> str:
    """The id that `typed` differs from in letter case alone, if only one does."""
    alike = [name for name in ids if name.lower() == typed.lower()]
    return alike[0] if len(alike) == 1 else typed


@dataclass
class Model:
    """`ids` are the model's own and its base's; `entry` is the base's in the model list.
    `name` is what the model picker shows."""

    ids: list[str]
    entry: Message = field(default_factory=dict)
    params: Message = field(default_factory=dict)
    name: str = ""

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, [*self.ids, self.name]))

    def window(self, valves: Valves) -> Window:
        for pattern, tokens in window_rules(valves.model_windows)[0]:
            if self.matches(pattern):
                return Window(tokens, "model_windows")
        # A user's own num_ctx is sent to every model, and only Ollama obeys it.
        ollama = self.entry.get("owned_by", "ollama") == "ollama"
        reported = [("num_ctx", ollama and self.params.get("num_ctx"))]
        for path in WINDOW_FIELDS:
            value = dig(self.entry, path) or dig(self.entry.get("openai"), path)
            reported.append((path, value))
        for source, value in reported:
            if value and (tokens := amount(str(value)) or 0) >= LEAST["context_window"]:
                return Window(tokens, source)
        return Window(valves.context_window, "context_window")

    def reply_room(self, window: int) -> int:
        caps = (amount(str(self.params.get(name))) for name in REPLY_CAPS)
        return min(next(filter(None, caps), min(window // 8, 4096)), window * 3 // 4)

    @cached_property
    def claude(self) -> float:
        """Its version if it is Claude (1 if that is not told), else 0."""
        names = " ".join(self.ids[1:] or self.ids).lower()  # the base's, if it has one
        if "claude" not in names and "anthropic" not in names:
            return 0
        version = CLAUDE_VERSION.search(names)
        return float(f"{version[1]}.{version[2] or 0}") if version else 1

    @property
    def relay(self) -> str:
        """The gateway in between, if it is one whose cache marks are known."""
        if "top_provider" in self.entry:
            return "openrouter"
        declared = self.entry.get("provider") == "litellm"
        return "litellm" * (declared or self.entry.get("created") == LITELLM_CREATED)

    @property
    def margin(self) -> float:
        """Its tokens for each one of cl100k, at worst."""
        return 1.55 if self.claude >= 4.7 else 1.25 if self.claude else 1.1

    @property
    def binds_thinking(self) -> bool:
        """Whether it refuses its own thinking once an earlier message has changed."""
        return self.claude > 5

    @property
    def takes_tools(self) -> bool:
        listed = ("supported_parameters", "ollama.capabilities")
        flagged = dig(self.entry, "capabilities.function_calling")
        return bool(flagged) or any(
            "tools" in (dig(self.entry, p) or ()) for p in listed
        )
