"""A View as the body that is sent, by the rules of its provider."""

from itertools import pairwise

from ..chat.messages import Message, is_question, without_signatures
from ..fit.room import everything
from ..settings.models import REPLY_CAPS
from .marks import with_marks
from .text import NO_REPLY
from .view import View


def bridged(messages: list[Message]) -> list[Message]:
    """Mistral refuses a user message straight after a result."""
    sound = messages[:1]
    for before, message in pairwise(messages):
        if before["role"] == "tool" and is_question(message):
            sound.append(NO_REPLY)
        sound.append(message)
    return sound


def with_reply_room(body: Message, view: View) -> Message:
    """Many providers refuse a request whose size and output cap pass the window."""
    settings = view.chosen.settings
    if not (cap := settings.shared_reply_cap):
        return body
    window, margin = settings.window.tokens, settings.model.margin
    messages = everything(view)
    if settings.ruler.within(messages, int((window - cap) / margin)):
        return body
    past_margin = window - int(settings.ruler.size(messages, window) * margin)
    half_of_rest = (window - settings.lenient_ruler.size(messages, window)) // 2
    if (lowered := min(cap, max(past_margin, half_of_rest))) <= 0:
        return body
    options = body.get("options") or {}
    if names := [name for name in REPLY_CAPS if name in options]:
        return body | {"options": options | dict.fromkeys(names, lowered)}
    names = [name for name in REPLY_CAPS if name in body] or ["max_tokens"]
    if settings.restores_cap:
        names.append("max_completion_tokens")  # which the host then lets win
    return body | dict.fromkeys(names, lowered)


def outgoing(body: Message, view: View, rewritten: bool) -> Message:
    """`rewritten` says that the running turn's rounds may have followed another history."""
    model, messages = view.chosen.settings.model, view.messages
    if rewritten and model.binds_thinking:
        messages = list(map(without_signatures, messages))
    if model.is_mistral:
        messages = bridged(messages)
    # Copies, because the host and later filters edit messages in place.
    body = body | {"messages": list(map(dict, messages))}
    body |= {"tools": view.chosen.tools} if view.chosen.tools else {}
    return with_marks(with_reply_room(body, view), view)
