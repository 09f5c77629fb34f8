"""The algorithm."""

from .chat.turns import Chat
from .fit.claims import fit, if_it_helps
from .fit.loop import hold_loop
from .fit.matches import with_matches
from .fit.room import fits
from .render.view import View, render
from .select.select import select
from .select.selection import Memory
from .settings.settings import Settings


def build(chat: Chat, summary: Memory, settings: Settings) -> View:
    chosen = hold_loop(select(chat, summary, settings))
    view = render(chosen)
    if not fits(view):
        view = if_it_helps(render(fit(chosen)), view)
    return with_matches(view)
