"""`mode=agent`: the session of a runtime that keeps its own history.

A session is stored under the place in the chat that it has reached. The next turn takes
it from there, and only one can. So an edit, a regeneration or another branch finds none.
"""

import asyncio
import json
import secrets
from typing import NamedTuple

from ..chat.identity import digest
from ..chat.messages import Message, address_of, dig, media_of
from ..chat.turns import Chat
from ..host.caller import Caller
from ..host.facts import Facts
from ..settings.settings import Settings
from ..steps.sources import typed_question
from ..steps.view import Memory, View
from ..steps.words import words_of

SESSION_SECONDS = 90 * 86_400.0
CONTESTED = (
    "?"  # another reply to the same question exists, so only the answer can tell
)
AGENT_VALVES = {
    "summary_model": "",
    "recall": "never",
    "tool_notes": False,
    "keep_tool_tokens": 0,
    "keep_tool_turns": 0,
    "keep_tools": "",
    "cache_control": "never",
}


def fingerprint(text: str) -> str:
    """Hosts differ in the white space that they save."""
    return digest("".join(text.split()))


class Session(NamedTuple):
    id: str
    reply: str  # the id of the reply that it gave last
    answer: str  # the fingerprint of that reply, once it is known
    place: str
    is_new: bool

    async def save(self, facts: Facts) -> None:
        await facts.set(self.place, json.dumps(self), SESSION_SECONDS)

    def gave(self, answer: str, reply: str) -> bool:
        if reply and self.reply:
            return reply == self.reply and self.answer in (
                "",
                CONTESTED,
                fingerprint(answer),
            )
        return self.answer in ("", fingerprint(answer))


async def session_for(
    chat: Chat, settings: Settings, caller: Caller, facts: Facts
) -> Session:
    prefixes, finished = await asyncio.to_thread(lambda: chat.prefixes), chat.finished

    def place(prefix: str, words: str, question: Message) -> str:
        owner = caller.user_id, caller.chat_id, *settings.model.ids[:1]
        return digest(
            "session",
            *owner,
            prefix,
            fingerprint(words),
            *map(address_of, media_of(question)),
        )

    typed = dig(caller.metadata, "user_message.content")
    if chat.running is not chat.turns[-1]:
        typed = words_of(chat.running)
    elif not isinstance(typed, str):
        typed = typed_question(View.of(chat, Memory(), ""), settings)
    places = [place(prefixes[-1], typed, chat.running.question)]
    places += [place(prefixes[-2], words_of(t), t.question) for t in finished[-1:]]
    here, before, *_ = [
        Session(*json.loads(v)) if v else None for v in await facts.get(*places)
    ] + [None]
    if here and chat.running.replies and here.reply == caller.message_id:
        return here._replace(is_new=False)  # a later round of the same reply
    parent = str(dig(caller.metadata, "user_message.parentId") or "")
    follows = (
        before and finished[-1].replies and before.gave(finished[-1].answer, parent)
    )
    continued = (
        before.id if before and follows and await facts.take(before.place) else ""
    )
    name = continued or f"owui-{secrets.token_hex(16)}"
    session = Session(
        name, caller.message_id, CONTESTED * bool(here), places[0], not continued
    )
    await session.save(facts)
    return session
