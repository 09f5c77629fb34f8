"""A model's window, from the best source that has one."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..chat.messages import dig
from .models import Model
from .rules import rules_for
from .typed import amount
from .valves import LEAST_WINDOW, Valves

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
# Each family at its least window, which a newer version is taken to have too. Open
# weights are absent: their server decides.
FAMILIES = {
    r"gpt-3\.?5-turbo": 16_385,
    r"gpt-4(?:-0314|-0613)?(?: |$)": 8192,
    r"gpt-4\.1": 1_000_000,
    r"gpt-4(?:o|\.|-\d{4}-|-turbo)|gpt-\d\S*-chat|\bo1-(?:mini|preview)|grok-[23]": 128_000,
    r"gpt-(?:[5-9]|1\d)": 272_000,
    r"grok-\d": 256_000,
    r"(?:^|[ /.])o\d(?:-|$| )|claude": 200_000,
    r"gemini-\S*(?:image|tts)": 32_768,
    r"gemini-(?:1\.5|[2-9]|1\d|pro-latest|flash)": 1_000_000,
}
LOCAL_DEFAULT = 4096  # of Ollama and LM Studio, on a small machine
ASSUMED, NOT_LOADED, FAMILY = "assumed", "not loaded yet", "family"
LEARNED, GUESSED = "learned", "guessed"


class Window(NamedTuple):
    tokens: int
    source: str

    @property
    def is_known(self) -> bool:
        return self.source not in (ASSUMED, NOT_LOADED, GUESSED)

    @property
    def is_guess(self) -> bool:
        """Whether neither the admin nor the provider has told it."""
        return not self.is_known or self.source == FAMILY

    @property
    def cuts_documents(self) -> bool:
        """A local server's least window does too, since it truncates without a word."""
        return self.source != ASSUMED


class LessonKeys(NamedTuple):
    """Where a window is stored that an error has taught."""

    of_model: str = ""  # for a limit that the provider stated
    of_user: str = ""  # for one that this user could have made up
    of_chat: str = ""  # for a guess


class Served(NamedTuple):
    """What a local server says of a model. 0 is for what it does not say."""

    in_force: int = 0
    trained: int = 0
    source: str = ""


def candidates(
    model: Model, valves: Valves, served: Served, also: Sequence[str]
) -> Iterator[tuple[object, str]]:
    if rule := rules_for(valves, [*model.names, *also]).get("context_window"):
        yield rule.value, "model_settings"
    most = served.trained or math.inf
    # A user's own num_ctx is sent to every model, and only Ollama obeys it.
    if model.entry.get("owned_by", "ollama") == "ollama":
        yield min(amount(str(model.params.get("num_ctx"))) or 0, most), "num_ctx"
    yield served.in_force, served.source
    is_idle = served.trained or model.entry.get("loaded_instances") == []
    for path in () if is_idle else WINDOW_FIELDS:
        yield dig(model.entry, path) or dig(model.entry.get("openai"), path), path
    if "context_window" in valves.model_fields_set:
        yield min(valves.context_window, most), "context_window"
    if is_idle or model.is_ollama:
        yield min(LOCAL_DEFAULT, most), NOT_LOADED
    for family, tokens in FAMILIES.items():
        if re.search(family, model.family):
            yield tokens, FAMILY


def window_of(
    model: Model, valves: Valves, served: Served | None = None, also: Sequence[str] = ()
) -> Window:
    """`also` holds other names that a rule may match."""
    for value, source in candidates(model, valves, served or Served(), also):
        if value and (tokens := amount(str(value)) or 0) >= LEAST_WINDOW:
            return Window(tokens, source)
    return Window(Valves().context_window, ASSUMED)
