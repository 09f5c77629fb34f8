"""The summary table, format 1."""

import contextlib
import json
import time
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..host.database import Table
from ..select.selection import Memory

TABLE_FORMAT = 1
ROWS_PER_CHAT = 8
LEASE = "lease"  # in place of a prefix: a worker is summarizing this chat
LEASE_SECONDS = 15.0


class Scope(NamedTuple):
    """Whose summaries. Only those of saved chats are stored."""

    user_id: str
    chat_id: str
    is_saved: bool


@dataclass(frozen=True)
class Summary:
    """Covers the first `turns` turns, whose hash is `prefix`. With `progress`, it is a
    checkpoint that covers only that many characters of the last of them."""

    prefix: str = ""
    turns: int = 0
    text: str = ""
    resources: tuple[str, ...] = ()
    progress: int = 0

    @property
    def memory(self) -> Memory:
        return Memory(self.text, self.turns, self.resources)


class SummaryTable(Table):
    def define(self, sql: Any, metadata: Any) -> Any:
        return sql.Table(
            "context_filter_summaries",
            metadata,
            sql.Column("user_id", sql.String(255), primary_key=True),
            sql.Column("chat_id", sql.String(255), primary_key=True),
            sql.Column("prefix", sql.String(64), primary_key=True),
            sql.Column("format", sql.Integer, nullable=False, default=TABLE_FORMAT),
            sql.Column("turns", sql.Integer, nullable=False, default=0),
            sql.Column("text", sql.Text, nullable=False, default=""),
            sql.Column("resources", sql.Text, nullable=False, default="[]"),
            sql.Column("progress", sql.Integer, nullable=False, default=0),
            sql.Column("shown", sql.Boolean, nullable=False, default=False),
            sql.Column("updated_at", sql.Double, nullable=False, default=time.time),
        )

    def of(self, scope: Scope, *prefixes: str) -> Any:
        columns = self.table.c
        own = (columns.user_id == scope.user_id) & (columns.chat_id == scope.chat_id)
        return own & columns.prefix.in_(prefixes) if prefixes else own

    def insertion(self, scope: Scope, **values: Any) -> Any:
        owner = {"user_id": scope.user_id, "chat_id": scope.chat_id}
        return self.table.insert().values(owner | values)

    def load(self, scope: Scope) -> list[Summary]:
        """The newest first."""
        columns = self.table.c
        is_summary = (columns.prefix != LEASE) & (columns.format == TABLE_FORMAT)
        rows = self.select(self.of(scope), is_summary)
        return [
            Summary(
                r.prefix, r.turns, r.text, tuple(json.loads(r.resources)), r.progress
            )
            for r in sorted(rows, key=lambda row: -row.updated_at)
        ]

    def save(self, scope: Scope, summary: Summary, replaces: str) -> None:
        if self.has_chat(scope.chat_id):
            values = asdict(summary) | {"resources": json.dumps(summary.resources)}
            replaced = self.of(scope, summary.prefix, replaces)
            with self.begin() as db:
                db.execute(self.table.delete().where(replaced))
                db.execute(self.insertion(scope, **values))
            self.forget(scope, self.load(scope)[ROWS_PER_CHAT:])

    def forget(self, scope: Scope, summaries: list[Summary]) -> None:
        if summaries:
            self.delete(self.of(scope, *(summary.prefix for summary in summaries)))

    def claim(self, scope: Scope, holder: str) -> bool:
        """Takes or renews the chat's lease. That of a killed worker runs out."""
        columns = self.table.c
        has_run_out = columns.updated_at < time.time() - LEASE_SECONDS
        free = (columns.text == holder) | has_run_out
        is_saved = self.has_chat(scope.chat_id)
        with contextlib.suppress(self.sql.exc.IntegrityError), self.begin() as db:
            db.execute(self.table.delete().where(self.of(scope, LEASE), free))
            if is_saved:
                db.execute(self.insertion(scope, prefix=LEASE, text=holder))
            return True
        return False

    def release(self, scope: Scope, holder: str) -> None:
        self.delete(self.of(scope, LEASE), self.table.c.text == holder)

    def sweep(self) -> None:
        self.delete(self.is_orphan())
