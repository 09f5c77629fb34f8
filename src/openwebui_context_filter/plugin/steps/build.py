"""The algorithm."""

from ..settings.settings import Settings
from .documents import excerpt_documents
from .fit import fit
from .images import limit_images
from .lead import write_lead
from .loop import hold_loop
from .matches import add_matches
from .notes import write_notes
from .retain import retain
from .trim import trim
from .view import View

STEPS = (
    trim,
    retain,
    write_notes,
    limit_images,
    write_lead,
    hold_loop,
    excerpt_documents,
    fit,
    add_matches,
)


def build(view: View, settings: Settings) -> View:
    for step in STEPS:
        view = step(view, settings)
    return view
