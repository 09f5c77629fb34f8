"""What a replay knows of the site that the chats come from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..plugin.chat.messages import Message, dig
from ..plugin.host.caller import Caller
from ..plugin.host.catalog import model_of
from ..plugin.settings.valves import Valves
from ..plugin.settings.windows import window_of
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

    async def window(self, model_id: str, valves: Valves) -> int:
        model = await model_of(Caller.of(None, None), self.entry(model_id), {})
        return window_of(model, valves).tokens

    def has_builtin_tools(self, model_id: str) -> bool:
        return bool(dig(self.entry(model_id), "info.builtin_tools"))
