"""`mode=agent`: the session of a runtime that keeps its own history.

A session is stored under the place in the chat that it has reached, with a ticket to go
on from there. Only one request can take the ticket, so an edit, a regeneration or
another branch has to begin a new session.
"""

import asyncio
import json
import secrets
from typing import NamedTuple

from ..chat.identity import digest
from ..chat.messages import address_of, dig, media_of
from ..chat.turns import Chat, Turn
from ..host.caller import Caller
from ..host.facts import Facts
from ..settings.settings import Settings

# A runtime may drop a session overnight, and would then get one message with no history.
PAUSE_SECONDS, TICKET_SECONDS = 6 * 3600.0, 7 * 86_400.0
# What stands for a session's answer until `outlet` tells it, which may be never.
ANY_ANSWER, NO_ANSWER = "any", "none"
AGENT_VALVES = {
    "summary_model": "",
    "recall": "never",
    "tool_notes": False,
    "keep_tool_tokens": 0,
    "keep_tool_turns": 0,
    "keep_tools": "",
    "arrange_for_cache": False,
    "pack_results": False,
    "cache_control": "never",
}


def fingerprint(text: str) -> str:
    """Hosts differ in the white space that they save."""
    return digest("".join(text.split()))


class Session(NamedTuple):
    id: str
    place: str
    answer: str  # the fingerprint of what it said there
    is_new: bool

    @property
    def ticket(self) -> str:
        """Apart from the rest, which is saved again when the next turn may have begun."""
        return digest("ticket", self.id, self.place)

    async def save(self, facts: Facts) -> None:
        await facts.set(self.place, json.dumps(self), PAUSE_SECONDS)

    async def goes_on_from(self, turn: Turn, facts: Facts) -> bool:
        """True once, and not if its answer has been edited or replaced."""
        is_own = self.answer in (ANY_ANSWER, fingerprint(turn.answer))
        return bool(turn.replies) and is_own and await facts.take(self.ticket)


async def session_at(place: str, facts: Facts) -> Session | None:
    (stored,) = await facts.get(place)
    return Session(*json.loads(stored)) if stored else None


def running_words(chat: Chat, caller: Caller) -> str:
    """The question as the next request will show it."""
    typed = dig(caller.metadata, "user_message.content")
    is_told = isinstance(typed, str) and chat.running is chat.turns[-1]
    return str(typed) if is_told else chat.running.words


def places_of(chat: Chat, settings: Settings, caller: Caller) -> tuple[str, str]:
    """Of the last finished turn, if there is one, and of the running turn."""
    owner = caller.user_id, caller.chat_id, *settings.model.ids[:1]

    def place(prefix: str, turn: Turn, words: str, reply_id: str) -> str:
        media = map(address_of, media_of(turn.question))
        return digest("session", *owner, prefix, fingerprint(words), *media, reply_id)

    # A reply's id is of use only if the next request names it as its parent.
    asked = caller.metadata.get("user_message") or {}
    own_id, parent_id = caller.message_id if asked else "", asked.get("parentId") or ""
    words = running_words(chat, caller)
    here = place(chat.prefixes[-1], chat.running, words, own_id)
    if not chat.finished:
        return "", here
    last = chat.finished[-1]
    return place(chat.prefixes[-2], last, last.words, str(parent_id)), here


async def session_for(
    chat: Chat, settings: Settings, caller: Caller, facts: Facts
) -> Session:
    before, here = await asyncio.to_thread(places_of, chat, settings, caller)
    answered_here = await session_at(here, facts)
    if chat.running.replies or not chat.finished:
        # After an approval or a client's tool call, the same reply goes on.
        last, turn = answered_here, chat.running
    else:
        last, turn = await session_at(before, facts), chat.finished[-1]
    if last and await last.goes_on_from(turn, facts):
        name, is_new = last.id, False
    else:
        name, is_new = f"owui-{secrets.token_hex(16)}", True
    # Where two sessions have replied in one place, only the answer tells them apart.
    is_contested = answered_here and answered_here.id != name
    session = Session(name, here, NO_ANSWER if is_contested else ANY_ANSWER, is_new)
    await session.save(facts)
    await facts.set(session.ticket, "unused", TICKET_SECONDS)
    return session
