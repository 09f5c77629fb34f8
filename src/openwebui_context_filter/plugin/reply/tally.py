"""What a request has lost, for the log and the status line. No logic reads it."""

import logging
from typing import NamedTuple

from ..chat.messages import Message, flat, media_of, tool_name
from ..chat.tokens import CL100K
from ..render.view import View, as_message
from ..report import REASONS, Fallback, log
from ..select.selection import Selection


class Tally(NamedTuple):
    chosen: Selection
    before: int  # tokens, tools included
    after: int
    results: int  # of finished turns
    images: int
    pastes: int  # the user's earlier messages that are shortened
    tools: set[str]
    fallback: Fallback | None


def tally_of(view: View, trigger: str, fallback: Fallback | None) -> Tally:
    chosen, chat = view.chosen, view.chosen.chat
    added = [{"content": chat.context.text}, {"content": chat.thread}]
    before, after = CL100K.rough([*chat.messages, *added]), CL100K.rough(view.messages)
    log_request(view, trigger, before, after)
    shown = flat(turn.calls for turn in chat.finished[chosen.start :])
    asked = [*(turn.question for turn in chat.finished), *chat.running.messages]
    images = len(flat(map(media_of, asked))) - len(flat(map(media_of, view.messages)))
    return Tally(
        chosen,
        before + CL100K.rough([as_message(chat.tools)]),
        after + CL100K.rough([as_message(chosen.tools)]),
        sum(not chosen.keeps(call) for call in shown),
        max(0, images),
        view.history.shortened,
        set(map(tool_name, chat.tools)) - set(map(tool_name, chosen.tools)),
        fallback,
    )


def log_request(view: View, trigger: str, before: int, after: int) -> None:
    def results(messages: list[Message]) -> int:
        return [message.get("role") for message in messages].count("tool")

    chosen, valves = view.chosen, view.chosen.settings.valves
    turns, window = len(chosen.chat.finished), chosen.settings.window._asdict()
    log(
        "trigger",
        turns=turns,
        summarized=chosen.summary.turns,
        reason=trigger or "none",
    )
    name = "compress_trigger_turns" if valves.summary_model else "max_recent_turns"
    if turns - chosen.start > getattr(valves, name) and not trigger:
        log("cache_skip", reason="too_small", detail=REASONS["too_small"])
    log(
        "tool_strip",
        before_tokens=f"~{before}",
        after_tokens=f"~{after}",
        deleted_tool_msgs=max(
            0, results(chosen.chat.messages) - results(view.messages)
        ),
        left_out_turns=chosen.left_out_turns,
    )
    if chosen.is_too_large:
        log("too_large", logging.WARNING, **window)
    elif chosen.is_cut:
        log("fit", **window)
