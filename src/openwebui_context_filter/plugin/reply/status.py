"""The status line: what happened, in a user's words, with the news first."""

from collections import Counter
from typing import NamedTuple

from ..chat.messages import Message
from ..host.caller import Caller
from ..report import Fallback, counted, short
from ..settings.settings import Settings
from ..settings.windows import Window
from ..steps.view import Event, View

NOTABLE_TOKENS = 1000
MOST_EVENTS = 3  # each makes the host rewrite the whole chat
PART_SHOWN = "only part of the attached text shown"
TOO_LARGE = "Too large for the {}: shorten your message, files, system prompt or tools."


class Outcome(NamedTuple):
    """Of one request. The sizes are tokens, tools included."""

    view: View
    before: int
    after: int
    fallback: Fallback | None


def status_event(text: str, done: bool = True) -> Message:
    return {"type": "status", "data": {"description": text, "done": done}}


def window_words(window: Window, is_admin: bool) -> str:
    words = f"{short(window.tokens)} window"
    advice = "" if window.is_known else "; set context_window"
    return f"{words} ({window.source}{advice})" if is_admin else words


def losses(outcome: Outcome) -> dict[str, str]:
    """By kind, the gravest first."""
    turns, events = outcome.view.left_out_turns, Counter(outcome.view.events)
    percent, texts = events[Event.DOCUMENT_PERCENT_SHOWN], events[Event.TEXTS_SHORTENED]
    images = events[Event.IMAGES_LEFT_OUT] + events[Event.OLD_IMAGES_LEFT_OUT]
    in_loop = events[Event.LOOP_RESULTS_LEFT_OUT]
    is_notable = in_loop or outcome.before - outcome.after >= NOTABLE_TOKENS
    results = in_loop + events[Event.OLD_RESULTS_LEFT_OUT] if is_notable else 0
    results_kind = "loop" if in_loop else "results"
    found = [
        ("turns", turns, f"{counted(turns, 'earlier turn')} left out"),
        ("document", percent, f"{PART_SHOWN}, about {percent}%"),
        ("texts", texts, f"{counted(texts, 'long text')} shortened"),
        ("images", images, f"{counted(images, 'image')} left out"),
        (results_kind, results, f"{counted(results, 'older tool result')} left out"),
    ]
    return {kind: words for kind, number, words in found if number}


def news_of(outcome: Outcome, settings: Settings, is_admin: bool) -> dict[str, str]:
    """By kind. Empty if nothing is worth telling."""
    view, why = outcome.view, outcome.fallback
    lost, news = losses(outcome), {}
    was_cut = Event.CUT_TO_FIT in view.events or "document" in lost
    if lost or was_cut:
        words = ", ".join(lost.values()) or "older parts shortened"
        if was_cut:
            words += f" to fit the {window_words(settings.window, is_admin)}"
        if settings.has_recall_tool:
            words += "; the model can look them up"
        news[" ".join([*lost, "cut" * was_cut])] = words
    is_in_warning = is_admin and why and why.reason in ("bad_valves", "model_unknown")
    if why and not why.is_wanted and not is_in_warning:
        # Valve names mean nothing to a user.
        is_plain = is_admin or "_" not in str(why)
        reason = why if is_plain else "the summarizer is not set up"
        news["fallback"] = f"no new summary: {reason}"
    if settings.is_oversize:
        news["oversize"] = "past the size limit, so nothing is summarized or searched"
    if view.summary.text:
        news["summary"] = f"{counted(view.summary.turns, 'turn')} summarized"
    return news


def lesson_line(learned: Window, model_id: str, is_admin: bool) -> str:
    size = ("" if learned.source == "learned" else "about ") + short(learned.tokens)
    line = (
        f"This model takes only {size} tokens. Try again: the chat will now be fitted."
    )
    rule = f"{model_id}: context_window={learned.tokens}"
    return f'{line} To keep this, add "{rule}" to Model Settings.' if is_admin else line


class Status:
    """Speaks when a reply begins, when something new happens, and with the figures of the
    last request when it ends. `problems` are for an admin."""

    def __init__(self, caller: Caller, settings: Settings, problems: list[str]) -> None:
        self.caller, self.settings = caller, settings
        told = problems[:1] if caller.is_admin else []
        self.warning = [f"Context Filter setting: {problem}" for problem in told]
        self.events = 0
        self.kinds: set[str] = set()
        self.shown = self.latest = ""
        self.is_waiting = False

    async def say(self, line: str, done: bool = True) -> None:
        self.events, self.shown, self.is_waiting = self.events + 1, line, not done
        await self.caller.emit(status_event(line[:1].upper() + line[1:], done))

    async def wait(self) -> None:
        """Only as the first event: its end and the last figures take the other two."""
        if self.settings.valves.show_status and not self.events:
            await self.say("Summarizing earlier turns…", done=False)

    async def update(self, outcome: Outcome | None) -> None:
        """None is for a request that went out as it came."""
        is_admin, figures = self.caller.is_admin, []
        news: dict[str, str] = {}
        if outcome and Event.TOO_LARGE in outcome.view.events:
            window = window_words(self.settings.window, is_admin)
            news = {"too large": TOO_LARGE.format(window)}
        elif outcome and self.settings.valves.show_status:
            if news := news_of(outcome, self.settings, is_admin):
                figures = [f"{short(outcome.before)} → {short(outcome.after)} tokens"]
        self.latest = " · ".join([*self.warning, *news.values(), *figures])
        is_new = not self.events or not self.kinds.issuperset(news)
        self.kinds.update(news)
        if self.is_waiting:
            await self.say(self.latest or "Earlier turns are all shown")
        elif self.latest and is_new and self.events < MOST_EVENTS - 1:
            await self.say(self.latest)

    async def close(self, learned: Window | None = None) -> None:
        if learned:
            model_id = self.settings.model.ids[0]
            self.latest = lesson_line(learned, model_id, self.caller.is_admin)
        elif self.is_waiting:
            self.latest = "Stopped while summarizing earlier turns"
        if self.latest not in ("", self.shown):
            await self.say(self.latest)
