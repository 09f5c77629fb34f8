"""Orders of events that a real host gives too rarely to test them there."""

import pytest

from tests.chats import reply, used, user

OPENED = [user("One?"), reply("One.")]


@pytest.fixture
def facts(cf):
    return cf.Facts()


@pytest.fixture
def session(cf, facts):
    """The session that an API caller's request gets."""
    settings = cf.Settings(cf.Valves(), cf.Model(["agent"]), cf.Window(128_000, "test"))
    caller = cf.Caller.of({"id": "user-1"}, {})
    return lambda *messages: cf.session_for(
        cf.parse(list(messages), cf.Reading()), settings, caller, facts
    )


async def test_an_answer_that_is_saved_late_opens_no_way_back(cf, facts, session):
    first = await session(OPENED[0])
    assert (await session(*OPENED, user("Two?"))).id == first.id
    await first._replace(answer=cf.fingerprint("One.")).save(facts)
    assert (await session(*OPENED, user("Edited?"))).id != first.id


async def test_a_clients_tool_loop_stays_in_one_session(session):
    first, loop = await session(user("One?")), [user("One?"), *used("A result.")]
    assert (await session(*loop)).id == first.id
    assert (await session(*loop, reply("One."), user("Two?"))).id == first.id
