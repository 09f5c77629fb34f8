"""The replay's figures, for scripts."""

from dataclasses import asdict
from typing import Any

from .figures import Figures, Group, Replay
from .price import Price


def json_report(replay: Replay, price: Price | None, exact: bool) -> dict[str, Any]:
    def priced(row: Figures | Group) -> dict[str, Any]:
        if not price:
            return asdict(row)
        cost = {"before": price.of(row.bill.before), "after": price.of(row.bill.after)}
        return asdict(row) | {"cost": cost}

    return {
        "tokens": "cl100k" if exact else "estimate",
        "skipped": [remark.record for remark in replay.remarks if remark.skipped],
        "remarks": list(map(asdict, replay.remarks)),
        "price": asdict(price) if price else None,
        "chats": [
            priced(chat.figures)
            | {"user_id": chat.user_id, "models": list(chat.bills_by_model)}
            for chat in replay.chats
        ],
        "total": priced(replay.total),
        "costlier_chats": len(replay.costlier),
        "by_model": list(map(priced, replay.by_model)),
        "by_user": list(map(priced, replay.by_user)),
        "valves": replay.valves,
        "summarizer": "estimate" if replay.is_summarizer_estimated else "called",
        "actual": list(map(asdict, replay.actual)),
    }
