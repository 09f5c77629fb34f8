"""The status line of a reply: one when it begins, and one more if a cut comes later."""

from dataclasses import dataclass, field

from .messages import Message
from .models import Window
from .report import Fallback, counted, short, status_event
from .shape import Shaped

NOTABLE_TOKENS = 1000


@dataclass
class Status:
    window: Window
    told: set[str] = field(default_factory=set)
    waiting: bool = False  # a line that says so is showing, and must be replaced

    def wait_event(self) -> Message:
        self.waiting = True
        return status_event("Summarizing earlier turns…", done=False)

    def line(
        self,
        before: int,
        after: int,
        shaped: Shaped,
        covered: int,
        why: Fallback | None,
    ) -> str:
        """What is new and matters; empty if nothing does."""
        window = f"{short(self.window.tokens)} window"
        assumed = self.window.source == "context_window"
        origin = f"{'assumed: ' * assumed}{self.window.source}"
        news = {}
        if why and why.reason == "no_summary_models":
            why = None  # the admin's wish, not a failure
        if covered:
            news["summary"] = f"{counted(covered, 'turn')} summarized"
        if shaped.cut:
            news["cut"] = f"cut to fit the {window} ({origin})"
        elif shaped.start > covered and not why:
            trimmed = counted(shaped.start - covered, "turn")
            news["trim"] = f"{trimmed} left out (max_recent_turns)"
        if why:
            news["fallback"] = f"no new summary: {why}"
        if shaped.too_large:
            news["too_large"] = ""
        kinds = set(news) | ({"saved"} if before - after >= NOTABLE_TOKENS else set())
        if self.told and not self.waiting:
            kinds &= {"cut", "fallback", "too_large"}
        fresh, self.waiting = kinds - self.told or self.waiting, False
        self.told |= kinds | {"begun"}
        if not fresh:
            return ""
        if shaped.too_large:
            return (
                f"Too large for the {window} ({origin}): "
                "shorten your message, files, system prompt or tools."
            )
        return " · ".join(
            [f"Context {short(before)} → {short(after)} tokens", *news.values()]
        )
