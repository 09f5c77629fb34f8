"""The summary table in the host's database. Every method blocks: call it in a thread."""

import contextlib
import json
import time
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

TABLE_NAME = "context_filter_summaries"
TABLE_FORMAT = 1
ROWS_PER_CHAT = 8
LEASE = "lease"  # in place of a prefix: a worker is summarizing this chat
LEASE_SECONDS = 15.0


class Scope(NamedTuple):
    """Whose summaries. `opening` tells apart conversations that have no saved chat."""

    user_id: str
    chat_id: str
    opening: str = ""


@dataclass(frozen=True)
class Summary:
    """Covers the first `turns` turns, whose hash is `prefix`. With `progress`, it is a
    checkpoint that covers only that many characters of the last of them."""

    prefix: str = ""
    turns: int = 0
    text: str = ""
    resources: tuple[str, ...] = ()
    progress: int = 0
    shown: bool = False

    @property
    def full_text(self) -> str:
        touched = f"\nTools touched: {', '.join(self.resources)}" * bool(self.resources)
        return self.text + touched


class SummaryTable:
    def __init__(self, engine: Any, schema: str | None) -> None:
        import sqlalchemy as sql

        self.sql, self.engine, self.created = sql, engine, False
        self.chats = sql.table("chat", sql.column("id"), schema=schema)
        self.table = sql.Table(
            TABLE_NAME,
            sql.MetaData(schema=schema),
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

    def exists(self) -> bool:
        inspector = self.sql.inspect(self.engine)
        return bool(inspector.has_table(TABLE_NAME, self.table.schema))

    def begin(self) -> Any:
        if not self.created:
            try:
                self.table.create(self.engine, checkfirst=True)
            except self.sql.exc.DBAPIError:
                if not self.exists():  # else another worker was quicker
                    raise
            self.created = True
        return self.engine.begin()

    def of(self, scope: Scope) -> Any:
        columns = self.table.c
        return (columns.user_id == scope.user_id) & (columns.chat_id == scope.chat_id)

    def summaries(self, scope: Scope) -> Any:
        """The newest first."""
        columns = self.table.c
        wanted = (columns.prefix != LEASE) & (columns.format == TABLE_FORMAT)
        query = self.table.select().where(self.of(scope) & wanted)
        return query.order_by(columns.updated_at.desc())

    def deletion(self, scope: Scope, prefixes: list[str]) -> Any:
        return self.table.delete().where(
            self.of(scope), self.table.c.prefix.in_(prefixes)
        )

    def insertion(self, scope: Scope, **values: Any) -> Any:
        owner = {"user_id": scope.user_id, "chat_id": scope.chat_id}
        return self.table.insert().values(owner | values)

    def is_saved(self, db: Any, scope: Scope) -> bool:
        """An API caller can name a chat that does not exist."""
        query = self.chats.select().where(self.chats.c.id == scope.chat_id)
        return db.execute(query).first() is not None

    def load(self, scope: Scope) -> list[Summary]:
        with self.begin() as db:
            rows = db.execute(self.summaries(scope)).all()
        return [
            Summary(
                r.prefix,
                r.turns,
                r.text,
                tuple(json.loads(r.resources)),
                r.progress,
                r.shown,
            )
            for r in rows
        ]

    def save(self, scope: Scope, summary: Summary, replaces: str) -> None:
        values = asdict(summary) | {"resources": json.dumps(summary.resources)}
        with self.begin() as db:
            db.execute(self.deletion(scope, [summary.prefix, replaces]))
            if self.is_saved(db, scope):
                db.execute(self.insertion(scope, **values))
                old = db.execute(self.summaries(scope).offset(ROWS_PER_CHAT))
                db.execute(self.deletion(scope, [row.prefix for row in old]))

    def claim(self, scope: Scope, holder: str) -> bool:
        """Takes or renews the chat's lease. That of a killed worker runs out."""
        columns = self.table.c
        free = (columns.text == holder) | (
            columns.updated_at < time.time() - LEASE_SECONDS
        )
        with contextlib.suppress(self.sql.exc.IntegrityError), self.begin() as db:
            db.execute(self.deletion(scope, [LEASE]).where(free))
            if self.is_saved(db, scope):
                db.execute(self.insertion(scope, prefix=LEASE, text=holder))
            return True
        return False

    def release(self, scope: Scope, holder: str) -> None:
        with self.begin() as db:
            db.execute(self.deletion(scope, [LEASE]).where(self.table.c.text == holder))

    def sweep(self) -> None:
        """A filter is not told when a chat is deleted."""
        if self.exists():
            alive = self.sql.exists().where(self.chats.c.id == self.table.c.chat_id)
            with self.engine.begin() as db:
                db.execute(self.table.delete().where(~alive))
