"""The replay's figures, for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..plugin.report import short
from .common import printable
from .replay import Figures


def bar(share: float, width: int) -> Text:
    share = min(1.0, max(0.0, share))
    filled = round(share * width)
    return Text.assemble(
        ("█" * filled, "green"), ("░" * (width - filled), "dim"), f" {share:4.0%}"
    )


def number(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def chat_row(chat: Figures, title_width: int) -> list[Text | str]:
    title = Text(printable(chat.title))
    title.truncate(title_width, overflow="ellipsis")
    largest = f"{short(chat.largest_after)}/{short(chat.window)}"
    return [
        title,
        str(chat.turns),
        short(chat.before),
        short(chat.after),
        bar(1 - chat.after / chat.before if chat.before else 0, 8),
        Text(largest, "red" if chat.overflows_after else ""),
        next(iter(chat.bulk), ""),
    ]


def show(
    console: Console, chats: list[Figures], total: Figures, top: int, exact: bool
) -> None:
    columns = [
        *map(number, ("Turns", "Before", "After")),
        Column("Saved", no_wrap=True),
    ]
    columns += [number("Largest"), Column("Mostly", no_wrap=True)]
    table = Table("Chat", *columns, box=box.SIMPLE, padding=0, show_edge=False)
    width = max(12, console.width - 60)
    for chat in sorted(chats, key=lambda chat: -chat.before)[:top]:
        table.add_row(*chat_row(chat, width))
    if len(chats) > top:
        table.add_row(f"{len(chats) - top} more", style="dim")
    table.add_section()
    table.add_row(*chat_row(total, width), style="bold")
    bulk = Table(
        "Where the bulk is", number("Tokens"), "", box=box.SIMPLE, show_edge=False
    )
    for kind, tokens in total.bulk.items():
        bulk.add_row(kind, short(tokens), bar(tokens / sum(total.bulk.values()), 24))
    console.print(table, "", bulk, "")
    console.print(
        f"Requests over the window: {total.overflows_before} without the filter (the "
        f"largest has {short(total.largest_before)} tokens), {total.overflows_after} with it."
    )
    console.print(
        "Before and After add up each turn's last request and one more question. Largest is "
        "the largest filtered request against the window. Tokens are "
        + (
            "counted with cl100k."
            if exact
            else "estimated: tiktoken's vocabulary is not here."
        ),
        style="dim",
    )
