"""What a replay finds, and its totals."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from .actual import Actual
from .bill import Bill


@dataclass(frozen=True)
class Figures:
    """`bill` covers every request. The sizes and overflows beside it are those of each
    turn's last request and of one more question."""

    title: str
    turns: int
    before: int
    after: int
    largest_before: int
    largest_after: int
    window: int
    overflows_before: int
    overflows_after: int
    bulk: dict[str, int]
    bill: Bill


@dataclass(frozen=True)
class ChatFigures:
    figures: Figures
    user_id: str
    user_name: str
    bills_by_model: dict[str, Bill]


@dataclass(frozen=True)
class Remark:
    """What is wrong with a record. `problem` completes "Record 3 ..."."""

    record: int
    problem: str
    skipped: bool


@dataclass(frozen=True)
class Group:
    """The chats of one model or one user. `id` is empty where the export does not tell."""

    id: str
    name: str
    chats: int
    bill: Bill


@dataclass(frozen=True)
class Replay:
    """`valves` says where those that --set does not give come from."""

    chats: list[ChatFigures]
    remarks: list[Remark]
    actual: list[Actual]
    valves: str
    is_summarizer_estimated: bool

    @cached_property
    def rows(self) -> list[Figures]:
        return [chat.figures for chat in self.chats]

    @cached_property
    def total(self) -> Figures:
        rows, bulk = self.rows, Counter[str]()
        for row in rows:
            bulk.update(row.bulk)
        fullest = max(rows, key=lambda row: row.largest_after / row.window)
        return Figures(
            title="Total",
            turns=sum(row.turns for row in rows),
            before=sum(row.before for row in rows),
            after=sum(row.after for row in rows),
            largest_before=max(row.largest_before for row in rows),
            largest_after=fullest.largest_after,
            window=fullest.window,
            overflows_before=sum(row.overflows_before for row in rows),
            overflows_after=sum(row.overflows_after for row in rows),
            bulk=dict(bulk.most_common()),
            bill=sum((row.bill for row in rows), Bill()),
        )

    @property
    def costlier(self) -> list[Figures]:
        """The chats that cost more with the filter, the worst first."""
        found = (row for row in self.rows if row.bill.extra > 0)
        return sorted(found, key=lambda row: -row.bill.extra)

    @property
    def by_model(self) -> list[Group]:
        return grouped(
            (model, model, bill)
            for chat in self.chats
            for model, bill in chat.bills_by_model.items()
        )

    @property
    def by_user(self) -> list[Group]:
        return grouped(
            (chat.user_id, chat.user_name or chat.user_id, chat.figures.bill)
            for chat in self.chats
        )


def grouped(bills: Iterable[tuple[str, str, Bill]]) -> list[Group]:
    """Adds up (id, name, bill), and puts the largest bill first."""
    found = defaultdict(list)
    for key, name, bill in bills:
        found[key, name].append(bill)
    groups = (
        Group(key, name, len(own), sum(own, Bill()))
        for (key, name), own in found.items()
    )
    return sorted(groups, key=lambda group: -group.bill.before)
