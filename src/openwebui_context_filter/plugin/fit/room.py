"""How much of the window a request may take."""

from ..chat.messages import Message, text_of
from ..render.view import View, as_message
from ..settings.settings import Settings

# Where fixed text crowds the window, the margin and the reply yield this much room.
CROWDED_SHARE, CROWDED_TOKENS = 1 / 8, 2000


def comfortable(settings: Settings) -> int:
    """The largest request that leaves room for the margin, the reply, and whatever the
    host adds after the filter."""
    window = settings.window.tokens
    reply = min(settings.shared_reply_cap or min(window // 8, 4096), window * 3 // 4)
    usual = int((window - reply) / settings.model.margin)
    return usual - min(settings.headroom, usual * 3 // 4)


def as_counted(
    messages: list[Message], tools: list[Message], settings: Settings
) -> list[Message]:
    """With the tools' specs and the model's own prompt, which the host adds later."""
    later = settings.later_system
    is_there = any(later in text_of(message) for message in messages[:1])
    return [as_message(tools), {"content": "" if is_there else later}, *messages]


def everything(view: View) -> list[Message]:
    return as_counted(view.messages, view.chosen.tools, view.chosen.settings)


def fits(view: View) -> bool:
    settings = view.chosen.settings
    return settings.ruler.within(everything(view), comfortable(settings))


def room_beside(fixed: list[Message], settings: Settings) -> int:
    """Rounded down, so that a small change in the system text moves no cut."""
    window = settings.window.tokens
    usual = comfortable(settings) - settings.ruler.size(fixed, window)
    free = max(0, window - settings.lenient_ruler.size(fixed, window))
    crowded = max(int(window * CROWDED_SHARE), CROWDED_TOKENS)
    room = max(usual, min(crowded, free - min(free // 8, 1024)))
    return room - room % (1 << (room // 128).bit_length())
