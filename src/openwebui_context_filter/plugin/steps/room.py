"""How much of the window is left once all that is never cut has been counted."""

from typing import NamedTuple

from ..chat.messages import Message, flat, text_of
from ..settings.settings import Settings
from .view import View


class Room(NamedTuple):
    """In tokens, for the history and the running turn's rounds."""

    usual: int
    most: int  # more than `usual` where the margin and the reply's room have to yield
    older: int  # what the rounds before the newest would take, counted up to `most`


def fixed_messages(view: View, settings: Settings) -> list[Message]:
    """The system text, the tools' specs and the running message."""
    later = settings.later_system
    added = "" if any(later in text_of(message) for message in view.head) else later
    return [*view.head, {"content": added}, {"content": view.tools}, view.question]


def never_cut(view: View, settings: Settings) -> list[Message]:
    """Also with the running message that came after a result."""
    return [*fixed_messages(view, settings), view.last_remark or {}]


def everything(view: View, settings: Settings) -> list[Message]:
    return [*fixed_messages(view, settings), *view.past, *view.found, *view.running[1:]]


def comfortable(settings: Settings) -> int:
    """The largest request that leaves the margin and the reply their room."""
    window = settings.window.tokens
    reply = min(settings.shared_reply_cap or min(window // 8, 4096), window * 3 // 4)
    return int((window - reply) / settings.model.margin)


def fits_easily(view: View, settings: Settings) -> bool:
    limit = comfortable(settings) - settings.headroom
    return settings.ruler.within(everything(view, settings), limit)


def rounded(tokens: int) -> int:
    """So that a small change in the system text moves no cut."""
    return tokens - tokens % (1 << (tokens // 128).bit_length())


def room_of(view: View, settings: Settings) -> Room:
    window, ruler = settings.window.tokens, settings.ruler
    fixed = never_cut(view, settings)
    usual = max(0, comfortable(settings) - ruler.size(fixed, window))
    usual -= min(settings.headroom, usual * 3 // 4)
    free = max(0, window - settings.lenient_ruler.size(fixed, window))
    crowded = min(max(window // 8, 2000), free - min(free // 8, 1024))
    # A running message that stands among the rounds is measured again with them.
    own = ruler.size(fixed[-1:], window) if view.last_remark else 0
    most = max(usual, crowded) + own
    older = ruler.size(flat([round_.messages for round_ in view.rounds[:-1]]), most)
    return Room(rounded(max(usual, crowded // 2)) + own, most, older)
