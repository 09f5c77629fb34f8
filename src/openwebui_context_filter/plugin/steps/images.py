"""Holds a request to `max_images`, and to the bytes that providers accept."""

from dataclasses import replace

from ..chat.messages import Message, address_of, flat, media_of
from ..settings.settings import Settings
from .records import without_images
from .view import Event, View

TEXT_BYTES = 2_000_000  # left free for the rest of the request


def excess_images(messages: list[Message], settings: Settings) -> list[Message]:
    """The oldest, as many as must go."""
    images = flat(media_of(message) for message in messages)
    slots = settings.valves.max_images or len(images)
    free = settings.model.most_request_bytes - TEXT_BYTES
    while images and slots and (free := free - len(address_of(images[-1]))) >= 0:
        images.pop()
        slots -= 1
    return images


def limit_images(view: View, settings: Settings) -> View:
    if not (excess := excess_images(view.messages, settings)):
        return view
    waiting = iter(excess)

    def limited(message: Message) -> Message:
        """Must see the messages in their order, since one image may be in several."""
        gone = [part for part, _ in zip(media_of(message), waiting)]
        return without_images(message, gone, settings)

    return replace(
        view,
        exchanges=tuple(each.edited(limited) for each in view.exchanges),
        question=limited(view.question),
        rounds=[round_.edited(limited) for round_ in view.rounds],
    ).told(Event.IMAGES_LEFT_OUT, len(excess))
