"""What a replay knows of the site that the chats come from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..plugin.chat.messages import Message, dig
from ..plugin.settings.models import Model
from ..plugin.settings.valves import Valves
from .common import Problem, valve_problems, with_settings

# A replay sends no chat to an address, and no key, that its command line does not name.
NEVER_STORED = ("summary_base_url", "summary_api_key")


@dataclass(frozen=True)
class Site:
    """An export tells nothing of it."""

    source: Literal["default", "stored", "unreadable"] = "default"
    stored: dict[str, Any] = field(default_factory=dict)
    models: dict[str, Message] = field(default_factory=dict)

    def valves(self, settings: list[str]) -> Valves:
        """A site with none stored is taken to set a summarizer, as the README says."""
        stored = {k: v for k, v in self.stored.items() if k not in NEVER_STORED}
        values = with_settings(stored, settings)
        if self.source != "stored" and not values.get("summary_base_url"):
            values = {"summary_model": "same"} | values
        try:
            return Valves(**values)
        except ValueError:
            problem = valve_problems(values)[0]
            raise Problem(f"A stored valve is bad; use --set: {problem}.") from None

    def entry(self, model_id: str) -> Message:
        return self.models.get(model_id, {"id": model_id})

    def model(self, model_id: str) -> Model:
        entry = self.entry(model_id)
        base = dig(entry, "info.base_model_id")
        return Model([model_id, *[base] * bool(base)], label=entry.get("name") or "")

    def has_builtin_tools(self, model_id: str) -> bool:
        return bool(dig(self.entry(model_id), "info.builtin_tools"))
