"""The status line: what happened, in a user's words, with the news first."""

import math

from ..chat.messages import Message, text_of
from ..host.caller import Caller
from ..host.usage import Usage
from ..render.confirmation import outcome_of
from ..render.documents import percent_shown
from ..report import Fallback, counted, short
from ..select.selection import Selection
from ..settings.rules import rules_for
from ..settings.settings import Settings
from ..settings.windows import GUESSED, Window
from .lessons import Lesson
from .tally import Tally

NOTABLE_TOKENS = 1000
MOST_EVENTS = 3  # each makes the host rewrite the whole chat


def status_event(text: str, done: bool = True) -> Message:
    return {"type": "status", "data": {"description": text, "done": done}}


def window_words(window: Window, is_admin: bool) -> str:
    words = f"{'' if window.is_known else 'assumed '}{short(window.tokens)} window"
    is_unset = is_admin and not window.is_known and window.source != GUESSED
    return f"{words} (set context_window)" if is_unset else words


def too_large_line(chosen: Selection, is_admin: bool) -> str:
    """Its advice is about the largest of the parts that are never cut."""
    chat, settings = chosen.chat, chosen.settings
    sizes = {
        "shorten your message": len(chat.asked),
        "remove a file": sum(len(source.body) for source in chat.documents),
        "shorten the system prompt": len(
            "".join(map(text_of, chat.head)) + settings.later_system
        ),
    }
    if settings.window.cuts_documents:
        del sizes["remove a file"]
    advice = max(sizes, key=sizes.__getitem__)
    return f"Too large for the {window_words(settings.window, is_admin)}: {advice}."


def losses(tally: Tally) -> dict[str, str]:
    """By kind, the gravest first."""
    chosen, percent = tally.chosen, percent_shown(tally.chosen)
    turns, texts = chosen.left_out_turns, chosen.shortened_texts
    in_loop, shown = len(chosen.cut_calls), set(chosen.shown)
    pins = sum(index not in shown for index in chosen.chat.pinned)
    is_notable = in_loop or tally.before - tally.after >= NOTABLE_TOKENS
    results, tools = in_loop + tally.results if is_notable else 0, len(tally.tools)
    part = f"only part of the attached text shown, about {percent}%"
    older = f"{counted(results, 'older tool result')} left out"
    found = [
        ("pins", pins, f"no room for {counted(pins, 'pinned exchange')}"),
        ("turns", turns, f"{counted(turns, 'earlier turn')} left out"),
        ("document", percent, part),
        ("tools", tools, f"{tools} of {len(chosen.chat.tools)} tools left out"),
        ("pastes", tally.pastes, f"{tally.pastes} of your earlier messages shortened"),
        ("texts", texts, f"{counted(texts, 'long text')} shortened"),
        ("images", tally.images, f"{counted(tally.images, 'image')} left out"),
        ("loop" if in_loop else "results", results, older),
    ]
    return {kind: words for kind, number, words in found if number}


def fallback_words(why: Fallback, is_admin: bool) -> str:
    """A user can do nothing about the cause, so only an admin is told it."""
    if why.reason == "cooling_down":
        words = f"no new summary for {counted(math.ceil(why.wait / 60), 'minute')}"
        return f"{words}, since at the last try {why}" if is_admin else words
    is_plain = is_admin or why.reason == "timeout"
    return f"no new summary: {why if is_plain else 'the summarizer is not available'}"


def news_of(tally: Tally, is_admin: bool) -> dict[str, str]:
    """By kind. Empty if nothing is worth telling."""
    chosen, settings, why = tally.chosen, tally.chosen.settings, tally.fallback
    lost, news = losses(tally), {}
    if lost or chosen.is_cut:
        words = ", ".join(lost.values()) or "older parts shortened"
        if chosen.is_cut:
            words += f" to fit the {window_words(settings.window, is_admin)}"
        if settings.has_recall_tool and lost.keys() != {"tools"}:
            words += "; the model can look up the rest"
        news[" ".join([*lost, "cut" if chosen.is_cut else ""])] = words
    is_in_warning = is_admin and why and why.reason in ("bad_valves", "model_unknown")
    if why and not why.is_wanted and not is_in_warning:
        news["fallback"] = fallback_words(why, is_admin)
    if settings.is_oversize:
        news["oversize"] = "past the size limit, so nothing is summarized or searched"
    if chosen.summary.text:
        news["summary"] = f"{counted(chosen.summary.turns, 'turn')} summarized"
    return news


def lesson_line(lesson: Lesson, is_admin: bool) -> str:
    settings = lesson.retry.settings
    window, size = settings.window, f"{short(settings.window.tokens)} tokens"
    if not lesson.helps:
        return too_large_line(lesson.retry, is_admin)
    if window.source == GUESSED:
        return f"Try again: as a guess, this chat will now be fitted to {size}."
    rule = rules_for(settings.valves, settings.model.names).get("context_window")
    where = f"above line {rule.line} of" if rule else "to"
    lasting = f'"{settings.model.ids[0]}: context_window={window.tokens}"'
    advice = f" To keep this, add {lasting} {where} Model Settings." if is_admin else ""
    return f"Try again: this model takes only {size}.{advice}"


def gauge_line(sent: list[Message], usage: Usage | None, settings: Settings) -> str:
    window = f" of {short(settings.window.tokens)}" if settings.window.is_known else ""
    if not usage:
        return f"about {short(settings.lenient_ruler.size(sent))}{window} tokens"
    line = f"{short(usage.last)}{window} tokens"
    if usage.cached is None:
        return line
    return f"{line} · {min(1, usage.cached / usage.total):.0%} from the cache"


class Status:
    """Speaks when a reply begins, when something new happens, and with the figures of the
    last request when it ends. `problems` are for an admin."""

    def __init__(self, caller: Caller, settings: Settings, problems: list[str]) -> None:
        self.caller, self.settings = caller, settings
        told = " · ".join(problems) if caller.is_admin else ""
        self.warning = [f"Correct Context Filter's valves: {told}"] if told else []
        self.has_gauge = caller.own_valves.status == "always"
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

    async def update(self, tally: Tally | None) -> None:
        """None is for a request that went out as it came."""
        is_admin, figures = self.caller.is_admin, []
        news: dict[str, str] = {}
        if tally and tally.chosen.is_too_large:
            news = {"too large": too_large_line(tally.chosen, is_admin)}
        elif tally and self.settings.valves.show_status:
            news = news_of(tally, is_admin)
            before, after = short(tally.before), short(tally.after)
            is_smaller = tally.after < 0.95 * tally.before and before != after
            if news and is_smaller and not self.has_gauge:
                figures = [f"{before} → {after} tokens"]
        if tally and (outcome := outcome_of(tally.chosen)):
            news = {"command": outcome} | news
        self.latest = " · ".join([*self.warning, *news.values(), *figures])
        is_new = not self.events or not self.kinds.issuperset(news)
        self.kinds.update(news)
        if self.is_waiting:
            await self.say(self.latest or "Earlier turns are all shown")
        elif self.latest and is_new and self.events < MOST_EVENTS - 1:
            await self.say(self.latest)

    async def close(self, lesson: Lesson | None, gauge: str) -> None:
        if lesson:
            self.latest = lesson_line(lesson, self.caller.is_admin)
        elif self.is_waiting:
            self.latest = "Stopped while summarizing earlier turns"
        line = " · ".join(filter(None, (gauge, self.latest)))
        # After `inlet`, the host puts its own line about documents in this one's place.
        is_displaced = self.settings.has_documents and not self.settings.is_final
        if line and (line != self.shown or is_displaced):
            await self.say(line)
