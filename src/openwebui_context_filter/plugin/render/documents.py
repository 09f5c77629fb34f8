"""Documents, whole or in passages, where the host had put them."""

from ..chat.documents import THREAD_START, Context, Source
from ..chat.identity import ref_of
from ..chat.messages import Message, parts_of, text_of, with_text
from ..chat.tables import table_of
from ..select.selection import Selection


def percent_shown(chosen: Selection) -> int:
    """0 if all are whole."""
    if chosen.passages is None:
        return 0
    shown = sum(end - start for own in chosen.passages.values() for start, end in own)
    return max(1, 100 * shown // sum(len(s.body) for s in chosen.chat.documents))


def excerpt_of(source: Source, chosen: Selection) -> Source:
    """In the document's order. The tags stay whole, so that citations work."""
    spans = (chosen.passages or {}).get(source)
    if spans is None or not source.body:
        return source
    pieces, position, ref = [], 0, f" ref={ref_of(source.body)}"
    for start, end in [*sorted(spans), (len(source.body),) * 2]:
        if start > position:
            can_recall = chosen.settings.has_recall_tool
            where = f"{ref} offset={position}" if can_recall else ""
            pieces.append(f"\n[…{where}]\n")
            ref = ""
        pieces.append(source.body[max(start, position) : end])
        position = max(position, end)
    if not ref and (table := table_of(source)):
        pieces.append(
            f"[A table of {table.rows:,} rows, of which only these are shown. Do not "
            "count, total or rank from them.]"
        )
    return Source(source.opening, "".join(pieces))


def notice_of(chosen: Selection) -> str:
    rest = " recall_context searches and reads the rest."
    return (
        f"[This text is too long for the context, so only about {percent_shown(chosen)}%"
        " of it is shown, in passages. Say so if the answer may lie elsewhere."
        f"{rest if chosen.settings.has_recall_tool else ''}]\n"
    )


def context_of(chosen: Selection) -> Context:
    context = chosen.chat.context
    if chosen.passages is None or not context.sources:
        return context
    left = (s for s in context.sources if s in chosen.passages or not s.body)
    sources = tuple(excerpt_of(source, chosen) for source in left)
    return context._replace(before=context.before + notice_of(chosen), sources=sources)


def prefixed(message: Message, text: str) -> Message:
    """Within its first text, which is the one that the host rewrites between rounds."""
    if not text or not isinstance(message.get("content"), list):
        return with_text(message, text + text_of(message)) if text else message
    parts = parts_of(message)
    at = next((n for n, part in enumerate(parts) if "text" in part), 0)
    first = parts[at] | {"text": text + parts[at]["text"]}
    return message | {"content": [*parts[:at], first, *parts[at + 1 :]]}


def system_text(chosen: Selection) -> str:
    """With a channel's thread back in its place."""
    chat = chosen.chat
    text = "".join(text_of(m) for m in chat.head[:1] if m["role"] != "user")
    thread = excerpt_of(Source("", chat.thread), chosen).body
    notice = "" if thread == chat.thread else notice_of(chosen)
    return text.replace(THREAD_START, THREAD_START + notice + thread, 1)
