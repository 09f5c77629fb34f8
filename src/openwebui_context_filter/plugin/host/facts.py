"""Small facts that all workers must agree on, each for a limited time. No chat text."""

import time
from typing import Any, NamedTuple

from ..chat.cache import Recent
from .database import Database, Table


class Fact(NamedTuple):
    value: str
    until: float


class FactTable(Table):
    def define(self, sql: Any, metadata: Any) -> Any:
        return sql.Table(
            "context_filter_facts",
            metadata,
            sql.Column("key", sql.String(64), primary_key=True),
            sql.Column("value", sql.Text, nullable=False),
            sql.Column("until", sql.Double, nullable=False),
        )

    def load(self, keys: list[str]) -> dict[str, Fact]:
        rows = self.select(self.table.c.key.in_(keys))
        return {row.key: Fact(row.value, row.until) for row in rows}

    def save(self, key: str, fact: Fact) -> bool:
        with self.begin() as db:
            db.execute(self.table.delete().where(self.table.c.key == key))
            db.execute(self.table.insert().values(key=key, **fact._asdict()))
        return True

    def remove(self, key: str) -> int:
        return self.delete(self.table.c.key == key)

    def sweep(self) -> None:
        self.delete(self.table.c.until < time.time())


class Facts:
    """Memory holds only what the database did not take."""

    def __init__(self) -> None:
        self.database = Database(FactTable)
        self.memory: Recent[str, Fact] = Recent(4096)

    async def get(self, *keys: str) -> list[str]:
        stored = await self.database.run(lambda table: table.load(list(keys))) or {}
        facts = (stored.get(key) or self.memory.get(key) for key in keys)
        now = time.time()
        return [fact.value if fact and fact.until > now else "" for fact in facts]

    async def set(self, key: str, value: str, seconds: float) -> None:
        fact = self.memory[key] = Fact(value, time.time() + seconds)
        if await self.database.run(lambda table: table.save(key, fact)):
            self.memory.pop(key, None)

    async def take(self, key: str) -> bool:
        """Removes it. True for only one of the callers that try."""
        stored = await self.database.run(lambda table: table.remove(key))
        return bool(self.memory.pop(key, None) or stored)
