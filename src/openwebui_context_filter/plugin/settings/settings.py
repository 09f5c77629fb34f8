"""All that the steps may know besides the chat. It is fixed for a whole reply."""

from dataclasses import dataclass, replace

from ..chat.tokens import Ruler
from .models import Model
from .valves import Valves
from .windows import LessonKeys, Window

MATCH_TOKENS, NOTE_CHARACTERS = 1700, 3000


@dataclass(frozen=True)
class Settings:
    valves: Valves
    model: Model
    window: Window
    lessons: LessonKeys = LessonKeys()
    is_final: bool = True  # at `inlet`, the body is not yet as it will be sent
    has_tools: bool = False
    keeps_chosen_calls: bool = True  # those that keep_tools and keep_tool_turns name
    has_recall_tool: bool = False
    has_documents: bool = False
    is_oversize: bool = False
    restores_cap: bool = False  # whether the host puts a model's own max_tokens back
    later_system: str = ""  # the model's own prompt, which the host adds afterwards
    headroom: int = 0  # tokens for the tools and results that it adds afterwards
    whole_documents: frozenset[str] = frozenset()
    template: str = ""  # the admin's RAG template, where there are such documents
    cache_id: str = ""
    forced_tool: str = ""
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
    def arranges(self) -> bool:
        """A pipe may read nothing but the last message, so it needs the valve set."""
        is_set = "arrange_for_cache" in self.valves.model_fields_set
        is_pipe = not self.model.entry.keys().isdisjoint(("pipe", "pipeline"))
        return self.valves.arrange_for_cache and (is_set or not is_pipe)

    @property
    def match_tokens(self) -> int:
        """For what the filter looks up by itself, where the model has no tool for that."""
        is_barred = self.valves.recall == "never" or self.is_oversize
        allowed = min(MATCH_TOKENS, self.window.tokens // 10)
        return 0 if is_barred or self.has_recall_tool else allowed

    @property
    def note_characters(self) -> int:
        return min(NOTE_CHARACTERS, self.window.tokens // 16)
