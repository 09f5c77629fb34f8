"""`/compact`, `/clear` and `/pin`, as the first word of a message."""

import re
from typing import NamedTuple

from .messages import FILE_TAGS, Message, text_of, with_text

COMMAND = re.compile(r"[\s\ufeff]*/(compact|clear|pin)[.,:]?(?:\s+|\Z)", re.IGNORECASE)


class Command(NamedTuple):
    name: str = ""
    typed: str = ""  # as it stands in the message
    text: str = ""  # after it: what `/compact` is to keep, or the others' question

    @property
    def is_all_said(self) -> bool:
        """Whether the message asks nothing else of the model."""
        return bool(self.name) and (self.name == "compact" or not self.text)


def command_in(message: Message) -> Command:
    words = FILE_TAGS.sub("", text_of(message))
    if not (found := COMMAND.match(words)):
        return Command()
    return Command(found[1].lower(), found[0].lstrip(), words[found.end() :].strip())


def question_after(command: Command, message: Message) -> Message:
    """The message without the command, if it asks something."""
    if command.is_all_said or not command.name:
        return message
    return with_text(message, text_of(message).replace(command.typed, "", 1))
