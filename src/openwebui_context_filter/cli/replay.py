"""Runs the real filter over each chat of an export, round by round, and counts."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..plugin.filter import Filter
from ..plugin.settings.valves import Valves
from .actual import Ledger
from .bill import Bill
from .bulk import bulk_of
from .common import Problem
from .estimate import EstimatingFilter
from .exports import Unreadable
from .figures import ChatFigures, Figures, Remark, Replay
from .saved import SavedChat, SavedTurn, saved_chat
from .site import Site
from .stand_in import FilterLog, PlayedTurn, Player, SameThread, filter_log

FOLLOW_UP = {"role": "user", "content": "Go on."}
OTHER_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


async def replay_records(records: Iterable[Any], site: Site, valves: Valves) -> Replay:
    asyncio.get_running_loop().set_default_executor(SameThread())
    is_estimate = not valves.summary_base_url
    subject = EstimatingFilter() if is_estimate else Filter()
    subject.valves = valves
    chats, remarks, ledger = [], [], Ledger()
    with filter_log() as log:
        for number, record in enumerate(records, 1):
            if isinstance(record, Unreadable):
                remarks.append(Remark(number, record.reason, skipped=True))
                continue
            try:
                chat = saved_chat(record)
                chats.append(await replay_chat(chat, site, subject, log))
            except OTHER_SHAPE:
                remarks.append(Remark(number, "is not a chat", skipped=True))
            else:
                ledger.add(chat.replies, chat.model)
                remarks += [Remark(number, flaw, skipped=False) for flaw in chat.flaws]
    if chats:
        return Replay(chats, remarks, ledger.rows, site.source, is_estimate)
    if remarks:
        first = f"record 1 {remarks[0].problem}"
        raise Problem(f"The file is damaged, or not an Open WebUI export: {first}.")
    raise Problem("The file holds no chats.")


async def replay_chat(
    chat: SavedChat, site: Site, subject: Filter, log: FilterLog
) -> ChatFigures:
    valves, player = subject.valves, Player(chat, site, subject, log)
    models = {chat.model, *(turn.model for turn in chat.turns)}
    tokens_taken = {model: await site.window(model, valves) for model in models}
    bulk = bulk_of(chat.turns, valves)
    played = [await player.play(turn) for turn in chat.turns]
    bills = defaultdict[str, Bill](Bill)
    for turn in played:
        bills[turn.model] += bill_of(turn, tokens_taken[turn.model])
    if played:  # it shows the size that the chat has reached, and is not billed
        played.append(await player.play(SavedTurn(chat.model, FOLLOW_UP, [])))
    before = [turn.requests[-1].before.message_tokens for turn in played]
    after = [turn.requests[-1].after.message_tokens for turn in played]
    windows = [tokens_taken[turn.model] for turn in played]
    figures = Figures(
        title=chat.title,
        turns=len(chat.turns),
        before=sum(before),
        after=sum(after),
        largest_before=max(before, default=0),
        largest_after=max(after, default=0),
        window=tokens_taken[chat.model],
        overflows_before=sum(tokens > most for tokens, most in zip(before, windows)),
        overflows_after=sum(tokens > most for tokens, most in zip(after, windows)),
        bulk=bulk,
        bill=sum(bills.values(), Bill()),
    )
    return ChatFigures(figures, chat.user_id, chat.user_name, dict(bills))


def bill_of(turn: PlayedTurn, window: int) -> Bill:
    requests, summarizer = turn.requests, sum(turn.summary_calls)
    comparable = [each for each in requests if not each.before.overflows(window)]
    return Bill(
        requests=len(requests),
        before=sum(each.before.billed for each in requests),
        after=sum(each.after.billed for each in requests) + summarizer,
        summarizer=summarizer,
        summary_calls=len(turn.summary_calls),
        overflows_before=len(requests) - len(comparable),
        overflows_after=sum(each.after.overflows(window) for each in requests),
        comparable_before=sum(each.before.billed for each in comparable),
        comparable_after=sum(each.after.billed for each in comparable)
        + (summarizer if comparable else 0),
    )
