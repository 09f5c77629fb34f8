"""The status line: what happened, in a user's words, with the news first."""

from typing import NamedTuple

from ..chat.messages import Message
from ..host.caller import Caller
from ..report import Fallback, counted, short
from ..settings.settings import Settings
from ..settings.windows import Window
from ..steps.view import Event, View

NOTABLE_TOKENS = 1000
MOST_EVENTS = 3  # each makes the host rewrite the whole chat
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
    source = (
        window.source if window.is_known else f"{window.source}; set context_window"
    )
    return f"{short(window.tokens)} window" + f" ({source})" * is_admin


def losses(outcome: Outcome) -> dict[str, str]:
    """By kind, the gravest first."""
    view, events = outcome.view, outcome.view.events
    images = events.get(Event.IMAGES_LEFT_OUT, 0) + events.get(
        Event.OLD_IMAGES_LEFT_OUT, 0
    )
    in_loop = events.get(Event.LOOP_RESULTS_LEFT_OUT, 0)
    notable = in_loop or outcome.before - outcome.after >= NOTABLE_TOKENS
    results = (in_loop + events.get(Event.OLD_RESULTS_LEFT_OUT, 0)) * bool(notable)
    percent, shortened = events.get(Event.DOCUMENT_PERCENT_SHOWN, 0), events.get(
        Event.TEXTS_SHORTENED, 0
    )
    found = [
        (
            "turns",
            view.left_out_turns,
            f"{counted(view.left_out_turns, 'earlier turn')} left out",
        ),
        (
            "document",
            percent,
            f"only part of the attached text shown, about {percent}%",
        ),
        ("texts", shortened, f"{counted(shortened, 'long text')} shortened"),
        ("images", images, f"{counted(images, 'image')} left out"),
        (
            "loop" if in_loop else "results",
            results,
            f"{counted(results, 'older tool result')} left out",
        ),
    ]
    return {kind: words for kind, number, words in found if number}


def news_of(outcome: Outcome, settings: Settings, is_admin: bool) -> dict[str, str]:
    """By kind. Empty if nothing is worth telling."""
    view, why, window = (
        outcome.view,
        outcome.fallback,
        window_words(settings.window, is_admin),
    )
    if Event.TOO_LARGE in view.events:
        return {"too large": TOO_LARGE.format(window)}
    lost, news = losses(outcome), {}
    was_cut = Event.CUT_TO_FIT in view.events or "document" in lost
    if lost or was_cut:
        words = ", ".join(lost.values()) or "older parts shortened"
        words += (
            f" to fit the {window}" * was_cut
            + "; the model can look them up" * settings.has_recall_tool
        )
        news[" ".join([*lost, "cut" * was_cut])] = words
    if why and not why.is_wanted:
        # Valve names mean nothing to a user.
        reason = (
            why if is_admin or "_" not in str(why) else "the summarizer is not set up"
        )
        news["fallback"] = f"no new summary: {reason}"
    if settings.is_oversize:
        news["oversize"] = "past the size limit, so nothing is summarized or searched"
    if view.summary.text:
        news["summary"] = f"{counted(view.summary.turns, 'turn')} summarized"
    return news


class Status:
    """Speaks when a reply begins, when something new happens, and with the figures of the
    last request when it ends. `problems` are for an admin."""

    def __init__(self, caller: Caller, settings: Settings, problems: list[str]) -> None:
        self.caller, self.settings = caller, settings
        self.warning = [
            f"Context Filter setting: {problem}"
            for problem in problems[:1]
            if caller.is_admin
        ]
        self.events = 0
        self.kinds: set[str] = set()
        self.shown = self.latest = ""
        self.is_waiting = False

    async def say(self, line: str, done: bool = True) -> None:
        self.events, self.shown, self.is_waiting = self.events + 1, line, not done
        await self.caller.emit(status_event(line[:1].upper() + line[1:], done))

    async def wait(self) -> None:
        if (
            self.settings.valves.show_status
            and self.events < MOST_EVENTS - 1
            and not self.is_waiting
        ):
            await self.say("Summarizing earlier turns…", done=False)

    async def update(self, outcome: Outcome | None) -> None:
        """None is for a request that went out as it came."""
        news = news_of(outcome, self.settings, self.caller.is_admin) if outcome else {}
        figures = (
            [f"{short(outcome.before)} → {short(outcome.after)} tokens"]
            if outcome and news
            else []
        )
        if "too large" in news:
            figures = []
        elif not self.settings.valves.show_status:
            news, figures = {}, []
        self.latest = " · ".join([*self.warning, *news.values(), *figures])
        is_new = not self.events or not self.kinds.issuperset(news)
        self.kinds.update(news)
        if self.is_waiting or (
            self.latest and is_new and self.events < MOST_EVENTS - 1
        ):
            await self.say(self.latest or "Earlier turns are all shown")

    async def close(self, learned: Window | None = None) -> None:
        if learned:
            self.latest = f"This model takes only {'' if learned.source == 'learned' else 'about '}{short(learned.tokens)} tokens. Try again: the chat will now be fitted."
            if self.caller.is_admin:
                line = f"{self.settings.model.ids[0]}: context_window={learned.tokens}"
                self.latest += f' To keep this, add "{line}" to Model Settings.'
        if self.is_waiting or self.latest not in ("", self.shown):
            self.latest = self.latest or "Stopped while summarizing earlier turns"
            await self.say(self.latest)
