"""Where the host's additions go: what does not change stands before what does, so that
the provider's cache holds. Nothing moves into the system text."""

import re
from typing import NamedTuple

from ..chat.calls import Call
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
    results: dict[
        int, str
    ]  # after a result, by the identity of its call as it was sent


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
    tags = {
        source.name: source for source in reversed(context.sources) if not source.body
    }

    def tags_of(call: Call) -> tuple[Source, ...]:
        return tuple(tags[name] for name in dict.fromkeys(call.sources) if name in tags)

    named = set(flat(call.sources for call in chosen.chat.running.calls if tags))
    rest = tuple(s for s in context.sources if s.body or s.name not in named)
    results, frame = {}, Context() if rest else context
    for call in filter(tags_of, flat(round_.calls for round_ in chosen.rounds if tags)):
        results[id(call.sent)], frame = (
            frame._replace(sources=tags_of(call)).text.strip(),
            Context(),
        )
    return context._replace(sources=rest) if rest else Context(), results


def whole_documents_apart(context: Context, chosen: Selection) -> tuple[Context, str]:
    """The instructions go with them, unless those change with the question or the time."""
    lasting = chosen.settings.whole_documents
    whole = tuple(
        s for s in context.sources if s.body and any(s.body in text for text in lasting)
    )
    if (
        not whole
        or context.is_in_system
        or chosen.passages is not None
        or not chosen.chat.asked
    ):
        return context, ""
    rest = tuple(source for source in context.sources if source not in whole)
    template = re.sub(r"\{\{CONTEXT\}\}|\[context\]", "", chosen.settings.template)
    if (context.before + context.after).strip() != template.strip():
        return (
            context._replace(sources=rest or (MOVED,)),
            BARE._replace(sources=whole).text.strip(),
        )
    return BARE._replace(sources=rest) if rest else Context(), context._replace(
        sources=whole
    ).text.strip()


def memories_apart(system: str) -> tuple[str, str]:
    if not (found := MEMORIES.search(system)):
        return system, ""
    lasting = (
        f"\n<memory_context>\n{found['lasting'][:-1]}</memory_context>"
        if found["lasting"]
        else ""
    )
    rest = system[: found.start()] + lasting + system[found.end() :]
    return (
        rest.lstrip("\n"),
        f"<memory_context>\n{found['chosen']}\n</memory_context>\n\n",
    )
