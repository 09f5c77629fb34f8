"""The replay's figures, for a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..plugin.report import counted, short
from .actual import Actual
from .bill import Bill
from .common import printable
from .figures import Figures, Group, Remark, Replay
from .price import Price

Row = list[Text | str]
MILLION = 1_000_000
WIDTH_OF_FIGURES = 60
MOST_COSTLIER, MOST_REMARKS = 5, 10
DEFAULTS = "Valves that --set does not give are the defaults, with a summarizer."
VALVES = {
    "default": DEFAULTS,
    "stored": "Valves that --set does not give are those stored in the database.",
    "unreadable": f"The stored valves are encrypted or damaged. {DEFAULTS}",
}


@dataclass(frozen=True)
class Page:
    """`top` is the most rows in a table. `exact` is whether tokens were counted."""

    console: Console
    price: Price | None
    top: int
    exact: bool

    def show(self, replay: Replay) -> None:
        blocks = [
            self.chats(replay),
            self.groups("By model", replay.by_model),
            self.groups("By user", replay.by_user),
            bulk_table(replay.total.bulk),
            Text(self.verdict(replay)),
            Text("\n".join(self.losses(replay))),
            Text(overflows(replay.total)),
            Text(f"{VALVES[replay.valves]} {self.small_print()}", "dim"),
            *self.actual(replay.actual),
        ]
        for block in blocks:
            self.console.print()
            self.console.print(block)

    def chats(self, replay: Replay) -> Table:
        columns = [number("Turns"), *bill_columns(), number("Largest")]
        table = new_table("Chat", *columns, Column("Mostly", no_wrap=True))
        rows = sorted(replay.rows, key=lambda row: -row.bill.before)
        self.fill(table, [self.chat_row(row) for row in rows[: self.top]], len(rows))
        table.add_row(*self.chat_row(replay.total), style="bold")
        return table

    def chat_row(self, chat: Figures) -> Row:
        largest = f"{short(chat.largest_after)}/{short(chat.window)}"
        return [
            self.label(chat.title),
            str(chat.turns),
            *bill_cells(chat.bill),
            Text(largest, "red" if chat.bill.overflows_after else ""),
            next(iter(chat.bulk), ""),
        ]

    def groups(self, header: str, groups: list[Group]) -> Table:
        costs = [number("Cost without"), number("Cost with")] if self.price else []
        table = new_table(header, number("Chats"), *bill_columns(), *costs)
        self.fill(table, list(map(self.group_row, groups[: self.top])), len(groups))
        return table

    def group_row(self, group: Group) -> Row:
        name, bill = self.label(group.name or "(unknown)"), group.bill
        costs = map(self.price.written, (bill.before, bill.after)) if self.price else []
        return [name, str(group.chats), *bill_cells(bill), *costs]

    def fill(self, table: Table, rows: list[Row], of: int) -> None:
        for row in rows:
            table.add_row(*row)
        if of > len(rows):
            table.add_row(f"{of - len(rows)} more", style="dim")

    def label(self, name: str) -> Text:
        label = Text(printable(name))
        width = max(12, self.console.width - WIDTH_OF_FIGURES)
        label.truncate(width, overflow="ellipsis")
        return label

    def amount(self, tokens: int) -> str:
        return self.price.written(tokens) if self.price else f"{short(tokens)} tokens"

    def actual(self, rows: list[Actual]) -> Iterator[Table | Text]:
        replies = sum(row.replies for row in rows)
        without = sum(row.replies_without_usage for row in rows)
        if without < replies:
            headers = ("Month", "Replies", "No usage", "Input", "Cached")
            table = new_table("As providers reported", *map(number, headers))
            newest = sorted(rows, key=lambda row: row.month, reverse=True)[: self.top]
            shown = [self.actual_row(row) for row in rows if row in newest]
            self.fill(table, shown, len(rows))
            yield table
        if without:
            yield Text(
                f"Replies with no usage from the provider: {without} of {replies}. To have "
                "it saved, switch on Usage in the model's Capabilities."
            )

    def actual_row(self, row: Actual) -> Row:
        has_usage = row.replies_without_usage < row.replies
        return [
            self.label(row.model or "(unknown)"),
            row.month or "(unknown)",
            str(row.replies),
            str(row.replies_without_usage),
            short(row.input_tokens) if has_usage else "-",
            "-" if row.cached_share is None else f"{row.cached_share:.0%}",
        ]

    def verdict(self, replay: Replay) -> str:
        bill = replay.total.bill
        text = (
            f"The bill for {counted(bill.requests, 'request')} is "
            f"{self.amount(bill.before)} without the filter and "
            f"{self.amount(bill.after)} with it"
        )
        if self.price:
            text += f", at {self.price.written(MILLION)} a million tokens"
        if not bill.summary_calls:
            return f"{text}. It holds no summary."
        calls = counted(bill.summary_calls, "summarizer call")
        text += f". That includes {self.amount(bill.summarizer)} for {calls}"
        if replay.is_summarizer_estimated:
            text += ", an estimate: no model was called"
        return f"{text}."

    def losses(self, replay: Replay) -> Iterator[str]:
        costlier = replay.costlier
        if not costlier:
            yield "No chat costs more with the filter."
            return
        extra = self.amount(sum(chat.bill.extra for chat in costlier))
        yield (
            f"The filter would not pay in {len(costlier)} of "
            f"{counted(len(replay.chats), 'chat')}, where it adds {extra}:"
        )
        for chat in costlier[:MOST_COSTLIER]:
            yield f"  {self.label(chat.title)}: {self.amount(chat.bill.extra)} more"
        if len(costlier) > MOST_COSTLIER:
            yield f"  and {len(costlier) - MOST_COSTLIER} more"

    def small_print(self) -> str:
        counting = (
            "counted with cl100k"
            if self.exact
            else "estimated: tiktoken's vocabulary is not here"
        )
        return (
            "Without and With are the input tokens of every round of every turn, with an "
            "unchanged prefix at a tenth. Look-ups that a model would make for what was "
            "removed are not billed, nor are memories, which no chat saves. Largest is the "
            f"largest filtered request against the window. Tokens are {counting}."
        )


def overflows(total: Figures) -> str:
    bill = total.bill
    text = (
        f"Requests over the window: {bill.overflows_before} without the filter, "
        f"{bill.overflows_after} with it."
    )
    if not bill.overflows_before:
        return text
    return (
        f"{text} A provider would refuse them (the largest has "
        f"{short(total.largest_before)} tokens), but they are billed here as if it had "
        f"not. The requests that fit anyway cost {short(bill.comparable_before)} tokens "
        f"without the filter and {short(bill.comparable_after)} with it."
    )


def remark_lines(remarks: list[Remark]) -> Iterator[str]:
    for remark in remarks[:MOST_REMARKS]:
        yield printable(f"Record {remark.record} {remark.problem}.")
    if len(remarks) > MOST_REMARKS:
        yield f"And {len(remarks) - MOST_REMARKS} more, which --json lists."
    if skipped := sum(remark.skipped for remark in remarks):
        yield f"Left out {counted(skipped, 'record')} that cannot be read as a chat."


def bulk_table(bulk: dict[str, int]) -> Table:
    table = new_table("Where the bulk is", number("Tokens"), Column())
    for kind, tokens in bulk.items():
        table.add_row(kind, short(tokens), bar(tokens / sum(bulk.values()), 24))
    return table


def bill_columns() -> list[Column]:
    return [number("Without"), number("With"), Column("Saved", no_wrap=True)]


def bill_cells(bill: Bill) -> Row:
    saved = -bill.extra / bill.before if bill.before else 0
    percent = f"{-saved:.0%}" if -saved >= 0.01 else "<1%"
    loss = Text(f"{percent} more", "red", justify="right")
    return [short(bill.before), short(bill.after), loss if saved < 0 else bar(saved, 6)]


def bar(share: float, width: int) -> Text:
    filled = round(share * width)
    return Text.assemble(
        ("█" * filled, "green"), ("░" * (width - filled), "dim"), f" {share:4.0%}"
    )


def number(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def new_table(header: str, *columns: Column) -> Table:
    return Table(header, *columns, box=box.SIMPLE, padding=0, show_edge=False)
