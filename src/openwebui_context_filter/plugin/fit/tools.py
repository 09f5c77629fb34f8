"""The claim of the tools' specs."""

from dataclasses import replace

from ..chat.calls import RECALL_TOOL
from ..chat.messages import flat, leaves, tool_name
from ..recall.index import Index, question_keywords
from ..render.view import as_message
from ..select.selection import Selection


def shrink_tools(chosen: Selection, grant: int) -> Selection:
    """Those that the chat has used stay, then the best matches for the question. One
    always does, since providers refuse past calls in a request with no tools."""
    tools, settings = chosen.tools, chosen.settings
    turns = chosen.chat.turns[-20:]
    used = [*flat([call.name for call in turn.calls] for turn in turns), RECALL_TOOL]
    recency = {
        name: place for place, name in enumerate([*used, settings.forced_tool], 1)
    }
    texts = (" ".join(str(value) for _, value in leaves(tool)) for tool in tools)
    scores = Index(texts).scores(question_keywords(chosen.chat.asked))
    ranks = [
        (recency.get(tool_name(t), 0), scores.get(n, 0)) for n, t in enumerate(tools)
    ]
    kept: set[int] = set()
    for place in sorted(range(len(tools)), key=ranks.__getitem__, reverse=True):
        size = settings.ruler.size([as_message([tools[place]])])
        if (size <= grant and any(ranks[place])) or not kept:
            kept.add(place)
            grant -= size
    return replace(chosen, tools=[tools[place] for place in sorted(kept)])
