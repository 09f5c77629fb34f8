"""What a command has done, in the same words for the user and for the model."""

from ..select.selection import Selection

CONFIRM = (
    "(That was a command to the app, whose result is: {}. Tell the user so in one short "
    "line, in their language, and do nothing else.)"
)


def outcome_of(chosen: Selection) -> str:
    """Of the running message's command. Empty if it has none."""
    chat, name = chosen.chat, chosen.chat.turns[-1].command.name
    if not name:
        return ""
    if name == "clear":
        return "earlier messages are cleared, and no longer sent"
    if not chat.finished:
        return f"there is nothing to {name} yet"
    if name == "pin":
        return pin_outcome(chosen)
    if chosen.summary.turns >= chat.compacted:
        return "earlier messages are now summarized"
    if chosen.settings.valves.summary_model:
        return "no summary could be made yet, so nothing is dropped for it"
    return "no summary model is set, so nothing is summarized or dropped"


def pin_outcome(chosen: Selection) -> str:
    if not chosen.chat.pinned:
        return "nothing is pinned"
    if (newest := chosen.chat.pinned[0]) not in chosen.pinned:
        return "the last exchange is too large to pin"
    if all(map(chosen.keeps, chosen.chat.finished[newest].calls)):
        return "the last exchange is pinned"
    return "the last exchange is pinned, but not all its tool results"
