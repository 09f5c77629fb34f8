"""Leaves out the turns past `max_recent_turns`."""

from dataclasses import replace

from ..settings.settings import Settings
from .view import View


def trim(view: View, settings: Settings) -> View:
    """In steps of half as many, so that the cached prefix holds between them."""
    most = settings.valves.max_recent_turns
    step = max(1, (most + 1) // 2, min(2, most))
    excess = max(0, len(view.finished) - view.start - most)
    return replace(view, start=view.start + -(-excess // step) * step)
