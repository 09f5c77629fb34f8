"""What is known of a model: how it counts, what it accepts, and who serves it."""

import math
import re
import urllib.parse
from dataclasses import dataclass, field
from functools import cached_property

from ..chat.messages import Message, dig
from ..chat.tokens import Ruler
from .typed import amount

LITELLM_CREATED = 1677610602  # the date that it lists for every model
REPLY_CAPS = ("max_completion_tokens", "max_tokens", "num_predict")
OLLAMA_ADDRESS = re.compile(r"https?://(?:ollama\.com|[^/]*:11434)(?:/|$)")
CLAUDE_VERSION = re.compile(r"(?:^|[ _-])v?(\d)(?:[.-](\d))?(?![\d:])")
# These take up to three digits in a token. Any other may spend one on each.
GROUPS_DIGITS = re.compile(r"gpt|\bo[134]\b|llama-?[34]|claude|anthropic")
MISTRAL = re.compile(r"mi[sx]tral|(?:mini|code|dev|magi)stral|pixtral")
SMALL_VOCABULARY = re.compile(
    r"mistral[:-]?(?:7b|latest|large-24)|mixtral|llama-?2|codellama|phi-?3"
)


@dataclass(frozen=True)
class Model:
    """`ids` are the model's own and its base's; `entry` is the base's in the model list.
    `params` are its stored parameters under the request's. `label` is its shown name,
    and `address` that of its connection.
    """

    ids: list[str]
    entry: Message = field(default_factory=dict)
    params: Message = field(default_factory=dict)
    label: str = ""
    address: str = ""

    @property
    def names(self) -> list[str]:
        return list(filter(None, [*self.ids, self.label]))

    @cached_property
    def family(self) -> str:
        """The ids that tell its make: its base's, if it has one."""
        return " ".join(self.ids[1:] or self.ids).lower()

    @property
    def is_ollama(self) -> bool:
        return self.entry.get("owned_by") == "ollama"

    @property
    def is_on_ollama(self) -> bool:
        """Also through its OpenAI-style address, where a model's owner is its namespace."""
        *_, namespace, name = ["library", *str(dig(self.entry, "openai.id")).split("/")]
        is_listed = ":" in name and dig(self.entry, "openai.owned_by") == namespace
        return self.is_ollama or is_listed or bool(OLLAMA_ADDRESS.match(self.address))

    @property
    def is_claude(self) -> bool:
        return "claude" in self.family or "anthropic" in self.family

    @property
    def is_mistral(self) -> bool:
        return bool(MISTRAL.search(self.family))

    def is_claude_since(self, version: float) -> bool:
        """A version that is not told counts as the newest."""
        told = CLAUDE_VERSION.search(self.family)
        own = float(f"{told[1]}.{told[2] or 0}") if told else math.inf
        return self.is_claude and own >= version

    @property
    def binds_thinking(self) -> bool:
        """Whether it refuses its own thinking once an earlier message has changed."""
        return self.is_claude_since(5.1)

    @cached_property
    def margin(self) -> float:
        """Its tokens for each one that its ruler counts, at worst."""
        if self.is_claude:
            return 1.55 if self.is_claude_since(4.7) else 1.25
        if "smol" in self.family:
            return 1.8  # its vocabulary is small and English
        return 1.4 if SMALL_VOCABULARY.search(self.family) else 1.1

    @cached_property
    def ruler(self) -> Ruler:
        splits_digits = not GROUPS_DIGITS.search(self.family)
        if re.search("qwen|qvq", self.family):
            return Ruler(splits_digits, 28 * 28, 16_384)
        if self.is_mistral:
            return Ruler(splits_digits, 16 * 16, 4160)
        if self.is_claude_since(4.7):
            # The margin is for text, so it is taken out of an image's cost.
            return Ruler(False, int(750 * self.margin), int(4784 / self.margin) + 1)
        return Ruler(splits_digits)

    @property
    def most_request_bytes(self) -> int:
        return 20_000_000 if "gemini" in self.family else 32_000_000

    @property
    def reply_cap(self) -> int:
        """0 if none is set."""
        caps = (amount(str(self.params.get(name))) for name in REPLY_CAPS)
        return next(filter(None, caps), 0)

    @property
    def limits_input_alone(self) -> bool:
        """Whether its maker's figure for the window leaves the reply out."""
        return bool(re.search(r"gpt-(?:[5-9]|1\d)(?!\S*-chat)|gemini", self.family))

    @property
    def is_behind_openrouter(self) -> bool:
        return "top_provider" in self.entry or self.domain == "openrouter.ai"

    @property
    def domain(self) -> str:
        host = urllib.parse.urlsplit(self.address).hostname or ""
        return ".".join(host.split(".")[-2:])

    @property
    def needs_breakpoints(self) -> bool:
        told = re.search(r"gpt-(\d\d?)(?:\.(\d+))?\b(?<!-35)", self.family)
        return bool(told and (int(told[1]), int(told[2] or 0)) >= (5, 6))

    @property
    def takes_breakpoints(self) -> bool:
        """Some gateways refuse them. Only OpenAI lists its models as the system's."""
        is_listed = dig(self.entry, "openai.owned_by") == "system"
        return (
            self.domain in ("openai.com", "azure.com")
            or is_listed
            or self.is_behind_litellm
        )

    @property
    def is_behind_litellm(self) -> bool:
        declared = self.entry.get("provider") == "litellm"
        return declared or self.entry.get("created") == LITELLM_CREATED

    @property
    def takes_tools(self) -> bool:
        listed = ("supported_parameters", "ollama.capabilities")
        flagged = dig(self.entry, "capabilities.function_calling")
        return bool(flagged) or any(
            "tools" in (dig(self.entry, p) or ()) for p in listed
        )
