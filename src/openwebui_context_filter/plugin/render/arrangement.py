"""Where the host's additions go: what does not change stands before what does, so that
the provider's cache holds. Nothing moves into the system text."""

import re
from typing import NamedTuple

from ..chat.documents import Context, Source
from ..chat.messages import flat
from ..select.selection import Selection
from .documents import context_of

# The host's sections after `[User Memory]` are chosen for each question.
MEMORIES = re.compile(
    r"\n?<memory_context>\n(?P<lasting>\[User Memory\]\n.*?\n\n)?"
    r"(?P<chosen>\[(?:Memory Neighborhood|Relevant Context)\]\n.*?)\n</memory_context>",
    re.DOTALL,
)
BARE = Context("<context>\n", (), "\n</context>\n\n")
MOVED = Source("", "(The documents stand at the start of this chat.)")


class Places(NamedTuple):
    system: str  # its whole text
    front: str  # before the history
    question: str  # before what the user typed
    results: dict[int, str]  # after a result, by the identity of its call as sent


def arranged(chosen: Selection, system: str) -> Places:
    context, front, memories = context_of(chosen), "", ""
    results: dict[int, str] = {}
    if chosen.settings.arranges:
        context, results = citations_apart(context, chosen)
        context, front = whole_documents_apart(context, chosen)
        system, memories = memories_apart(system)
    if context.is_in_system:
        return Places(system + context.text, front, memories, results)
    return Places(system, front, context.text + memories, results)


def citations_apart(
    context: Context, chosen: Selection
) -> tuple[Context, dict[int, str]]:
    """Each tag goes with the result that it names. With no documents, the host's
    instructions go with the first of them."""
    if not (tags := {s.name: s for s in reversed(context.sources) if not s.body}):
        return context, {}
    named = set(flat(call.sources for call in chosen.chat.running.calls))
    rest = tuple(s for s in context.sources if s.body or s.name not in named)
    results, frame = {}, Context() if rest else context
    for call in flat(round_.calls for round_ in chosen.rounds):
        if own := [tags[name] for name in dict.fromkeys(call.sources) if name in tags]:
            results[id(call.sent)] = frame._replace(sources=tuple(own)).text.strip()
            frame = Context()
    return context._replace(sources=rest) if rest else Context(), results


def whole_documents_apart(context: Context, chosen: Selection) -> tuple[Context, str]:
    """The instructions go with them, unless those change with the question or the time."""
    texts = chosen.settings.whole_documents
    whole = tuple(s for s in context.sources if s.body in texts)
    is_cut = chosen.passages is not None
    if not whole or context.is_in_system or is_cut or not chosen.chat.asked:
        return context, ""
    rest = tuple(s for s in context.sources if s.body not in texts)
    template = re.sub(r"\{\{CONTEXT\}\}|\[context\]", "", chosen.settings.template)
    if (context.before + context.after).strip() == template.strip():
        front, context = context, BARE._replace(sources=rest) if rest else Context()
    else:
        front, context = BARE, context._replace(sources=rest or (MOVED,))
    return context, front._replace(sources=whole).text.strip()


def memories_apart(system: str) -> tuple[str, str]:
    """The system text with the lasting memories, and those chosen for this question."""
    if not (found := MEMORIES.search(system)):
        return system, ""
    block, lasting = "<memory_context>\n{}\n</memory_context>".format, found["lasting"]
    kept = f"\n{block(lasting.rstrip())}" if lasting else ""
    rest = system[: found.start()] + kept + system[found.end() :]
    return rest.lstrip("\n"), f"{block(found['chosen'])}\n\n"
