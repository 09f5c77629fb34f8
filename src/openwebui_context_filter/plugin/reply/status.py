"""The status line: what happened, in a user's words, with the news first."""

import math
from collections import Counter
from typing import NamedTuple

from ..chat.messages import Message
from ..host.caller import Caller
from ..report import Fallback, counted, short
from ..settings.rules import rules_for
from ..settings.settings import Settings
from ..settings.windows import GUESSED, Window
from ..steps.view import Event, View
from .lessons import Lesson

NOTABLE_TOKENS = 1000
MOST_EVENTS = 3  # each makes the host rewrite the whole chat
PART_SHOWN = "only part of the attached text shown"
TOO_LARGE = "Too large for the {}: shorten your message, files, system prompt or tools."


class Report(NamedTuple):
    """Of one request. The sizes are tokens, tools included."""

    view: View
    before: int
    after: int
    fallback: Fallback | None


def status_event(text: str, done: bool = True) -> Message:
    return {"type": "status", "data": {"description": text, "done": done}}


def window_words(window: Window, is_admin: bool) -> str:
    words = f"{'' if window.is_known else 'assumed '}{short(window.tokens)} window"
    is_unset = is_admin and not window.is_known and window.source != GUESSED
    return f"{words} (set context_window)" if is_unset else words


def losses(report: Report) -> dict[str, str]:
    """By kind, the gravest first."""
    turns, events = report.view.left_out_turns, Counter(report.view.events)
    percent, texts = events[Event.DOCUMENT_PERCENT_SHOWN], events[Event.TEXTS_SHORTENED]
    images = events[Event.IMAGES_LEFT_OUT] + events[Event.OLD_IMAGES_LEFT_OUT]
    in_loop, pastes = (
        events[Event.LOOP_RESULTS_LEFT_OUT],
        events[Event.MESSAGES_SHORTENED],
    )
    is_notable = in_loop or report.before - report.after >= NOTABLE_TOKENS
    results = in_loop + events[Event.OLD_RESULTS_LEFT_OUT] if is_notable else 0
    results_kind = "loop" if in_loop else "results"
    found = [
        ("turns", turns, f"{counted(turns, 'earlier turn')} left out"),
        ("document", percent, f"{PART_SHOWN}, about {percent}%"),
        ("pastes", pastes, f"{pastes} of your earlier messages shortened"),
        ("texts", texts, f"{counted(texts, 'long text')} shortened"),
        ("images", images, f"{counted(images, 'image')} left out"),
        (results_kind, results, f"{counted(results, 'older tool result')} left out"),
    ]
    return {kind: words for kind, number, words in found if number}


def fallback_words(why: Fallback, is_admin: bool) -> str:
    """A user can do nothing about the cause, so only an admin is told it."""
    if why.reason == "cooling_down":
        words = f"no new summary for {counted(math.ceil(why.wait / 60), 'minute')}"
        return f"{words}, since at the last try {why}" if is_admin else words
    is_plain = is_admin or why.reason == "timeout"
    return f"no new summary: {why if is_plain else 'the summarizer is not available'}"


def news_of(report: Report, settings: Settings, is_admin: bool) -> dict[str, str]:
    """By kind. Empty if nothing is worth telling."""
    view, why = report.view, report.fallback
    lost, news = losses(report), {}
    was_cut = Event.CUT_TO_FIT in view.events or "document" in lost
    if lost or was_cut:
        words = ", ".join(lost.values()) or "older parts shortened"
        if was_cut:
            words += f" to fit the {window_words(settings.window, is_admin)}"
        if settings.has_recall_tool:
            words += "; the model can look up the rest"
        news[" ".join([*lost, "cut" if was_cut else ""])] = words
    is_in_warning = is_admin and why and why.reason in ("bad_valves", "model_unknown")
    if why and not why.is_wanted and not is_in_warning:
        news["fallback"] = fallback_words(why, is_admin)
    if settings.is_oversize:
        news["oversize"] = "past the size limit, so nothing is summarized or searched"
    if view.summary.text:
        news["summary"] = f"{counted(view.summary.turns, 'turn')} summarized"
    return news


def lesson_line(lesson: Lesson, settings: Settings, is_admin: bool) -> str:
    window = lesson.window
    if not lesson.helps:
        return TOO_LARGE.format(window_words(window, is_admin))
    size = f"{short(window.tokens)} tokens"
    if window.source == GUESSED:
        return f"Try again: as a guess, this chat will now be fitted to {size}."
    line = f"Try again: this model takes only {size}."
    rule = rules_for(settings.valves, settings.model.names).get("context_window")
    where = f"above line {rule.line} of" if rule else "to"
    lasting = f'"{settings.model.ids[0]}: context_window={window.tokens}"'
    return (
        f"{line} To keep this, add {lasting} {where} Model Settings."
        if is_admin
        else line
    )


class Status:
    """Speaks when a reply begins, when something new happens, and with the figures of the
    last request when it ends. `problems` are for an admin."""

    def __init__(self, caller: Caller, settings: Settings, problems: list[str]) -> None:
        self.caller, self.settings = caller, settings
        told = " · ".join(problems) if caller.is_admin else ""
        self.warning = [f"Correct Context Filter's valves: {told}"] if told else []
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

    async def update(self, report: Report | None) -> None:
        """None is for a request that went out as it came."""
        is_admin, figures = self.caller.is_admin, []
        news: dict[str, str] = {}
        if report and Event.TOO_LARGE in report.view.events:
            window = window_words(self.settings.window, is_admin)
            news = {"too large": TOO_LARGE.format(window)}
        elif report and self.settings.valves.show_status:
            news = news_of(report, self.settings, is_admin)
            before, after = short(report.before), short(report.after)
            if news and report.after < report.before and before != after:
                figures = [f"{before} → {after} tokens"]
        self.latest = " · ".join([*self.warning, *news.values(), *figures])
        is_new = not self.events or not self.kinds.issuperset(news)
        self.kinds.update(news)
        if self.is_waiting:
            await self.say(self.latest or "Earlier turns are all shown")
        elif self.latest and is_new and self.events < MOST_EVENTS - 1:
            await self.say(self.latest)

    async def close(self, lesson: Lesson | None = None) -> None:
        if lesson:
            self.latest = lesson_line(lesson, self.settings, self.caller.is_admin)
        elif self.is_waiting:
            self.latest = "Stopped while summarizing earlier turns"
        if self.latest not in ("", self.shown):
            await self.say(self.latest)
