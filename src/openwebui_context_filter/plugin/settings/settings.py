"""All that the steps may know besides the chat. It is fixed for a whole reply."""

from dataclasses import dataclass, replace

from ..chat.tokens import Ruler
from .models import Model
from .typed import globs
from .valves import Valves
from .windows import Window


@dataclass(frozen=True)
class Settings:
    valves: Valves
    model: Model
    window: Window
    reported: Window | None = None  # the window before any lesson lowered it
    is_final: bool = (
        True  # whether the body is as it will be sent, as it is not at `inlet`
    )
    has_tools: bool = False
    keeps_chosen_calls: bool = True  # those that keep_tools and keep_tool_turns name
    has_recall_tool: bool = False
    has_documents: bool = False
    is_oversize: bool = False
    restores_cap: bool = False  # whether the host puts a model's own max_tokens back
    later_system: str = ""  # the model's own prompt, which the host adds afterwards
    headroom: int = 0  # tokens for the tools and results that it adds afterwards
    typed: str = ""  # the running message without what the host added, if it tells
    own_system: str = ""  # the same for the system text
    parameters: str = ""  # the request's other fields, which an error may quote

    @property
    def ruler(self) -> Ruler:
        return self.model.ruler

    @property
    def lenient_ruler(self) -> Ruler:
        """For what has to be sent in any case, where a guess must not rule it out."""
        return replace(self.ruler, splits_digits=False)

    @property
    def shared_reply_cap(self) -> int:
        """The output cap, if it has to fit in the window too. A provider's field for the
        context always counts both."""
        counts_both = self.window.source.endswith("context_length")
        is_apart = self.model.limits_input_alone and not counts_both
        return 0 if is_apart else self.model.reply_cap

    @property
    def searches_for_model(self) -> bool:
        barred = self.valves.recall == "never" or self.is_oversize
        return not barred and not self.has_recall_tool

    def pins(self, tool: str) -> bool:
        chosen = self.keeps_chosen_calls and globs(self.valves.keep_tools).match(tool)
        return bool(chosen) or (self.has_tools and tool == "view_skill")
