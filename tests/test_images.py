"""Images: what they cost, how many go out, and the way back to one that is left out."""

import base64
import io
from functools import cache

import pytest
from PIL import Image

from harness.provider import parts
from tests.chats import Session, answers, inlet, refs, reply, talk, text, user

KINDS = ["png", "gif", "jpeg", "webp"]


@cache
def blank_picture(width, height, kind):
    Image.new("L", (width, height)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def picture(number=0, width=1200, height=1000, size=600, kind="png"):
    data = blank_picture(width, height, kind) + bytes([number]) * size
    data = base64.b64encode(data).decode()
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/{kind};base64,{data}"},
    }


def showing(*pictures):
    return user([{"type": "text", "text": "Look."}, *pictures])


def images_in(messages):
    return [
        part for message in messages for part in parts(message) if "image_url" in part
    ]


async def test_a_picture_in_a_replys_text_becomes_a_marker_that_recall_shows(make):
    url, session = picture(size=75_000)["image_url"]["url"], Session(make())
    sent = await session.request([user(), reply(f"Here: ![]({url}) Nice?"), user()])
    assert sent[1]["content"].startswith("Here: ![]([Image left out")
    assert len(text(sent)) < 200
    assert await session.recall(ref=refs(sent)[0]) == url


@pytest.mark.parametrize("together", [False, True])
async def test_a_request_stays_under_the_providers_bytes_with_the_newest(
    make, together
):
    photos = [picture(n, size=3_000_000) for n in range(9)]
    apart = [m for photo in photos for m in (showing(photo), reply())]
    sent = await inlet(make(), [showing(*photos)] if together else apart[:-1], "claude")
    assert images_in(sent) == photos[2:]
    assert text(sent).count("[Image left out") == 2


async def test_max_images_keeps_the_newest_behind_a_trim_too(make):
    pictures = [picture(n) for n in range(4)]
    early = [m for each in pictures[:3] for m in (showing(each), reply())]
    session = Session(make(max_images=2))
    sent = await session.request([*early, *talk(20), showing(pictures[3])])
    assert images_in(sent) == pictures[2:]
    assert "2 images left out" in session.statuses[0]
    assert await session.recall(ref=refs(sent)[0]) == pictures[0]["image_url"]["url"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("model", "window", "side", "fitting"),
    [
        ("gpt-4o", 32_000, 4000, 3),
        ("qwen3-vl", 48_000, 4000, 2),
        ("qwen3-vl", 16_000, 500, 3),
        ("claude-opus-4-7", 16_000, 4000, 2),
    ],
)
async def test_an_image_costs_by_its_size_and_the_models_family(
    make, kind, model, window, side, fitting
):
    photos = [picture(n, side, side, kind=kind) for n in range(3)]
    came = [showing(photos[0]), reply(), showing(*photos[1:])]
    assert (
        images_in(await inlet(make(context_window=window), came, model))
        == photos[-fitting:]
    )


async def test_an_early_picture_stays_past_the_summary(summarizing):
    sent = await inlet(summarizing(), [showing(picture()), reply(), *talk(12), user()])
    assert "SUMMARY" in text(sent)
    assert "Look. [Image 1 below]" in text(sent)
    assert images_in(sent) == [picture()]


async def test_the_last_questions_images_go_before_its_words_or_any_turn(make):
    pictures = [picture(n) for n in range(14)]
    came = [*talk(3), showing(*pictures), reply("Cats."), user()]
    session = Session(make(context_window=16_000))
    sent = await session.request(came)
    kept = images_in(sent)
    assert kept == pictures[-len(kept) :]
    assert (answers(sent), sent[-2]) == ([0, 1, 2], reply("Cats."))
    assert text(sent[-3:]).startswith("Look.")
    assert f"{14 - len(kept)} images left out" in session.statuses[0]


async def test_a_message_with_more_images_than_fit_keeps_its_words_and_the_newest(make):
    pictures = [picture(n) for n in range(14)]
    sent = await inlet(make(context_window=16_000), [*talk(1), showing(*pictures)])
    kept = images_in(sent)
    assert 3 < len(kept) < 9
    assert kept == pictures[-len(kept) :]
    assert text(sent[-1:]).startswith("Look.")


async def test_each_image_that_is_left_out_is_counted_once(make):
    history = [
        m for n in range(3) for m in (showing(picture(n)), reply("word " * 3000))
    ]
    session = Session(make(max_images=1, context_window=8000))
    await session.request([*history, showing(picture(3))])
    assert "3 images left out" in session.statuses[0]
