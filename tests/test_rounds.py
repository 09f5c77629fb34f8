"""Later rounds of a reply, which the host builds on what the first round returned."""

from tests.chats import Session, marks, reply, system, talk, text, used, user

HISTORY = [user("q"), *used("a zebra " * 30), reply(), *talk(11)]


async def test_a_later_round_adds_no_second_note_or_summary(summarizing):
    session = Session(summarizing(freeze_turns=0))
    first = await session.request(
        [system(), user("# AGENTS.md\nrules"), *HISTORY, user()]
    )
    assert await session.request([*first, *used("r")]) == [*first, *used("r")]
    assert "rules" in text(first)
    assert "a zebra" in await session.recall(query="zebra")


async def test_a_history_that_the_host_loads_again_is_filtered_again(summarizing):
    session = Session(summarizing())
    first = await session.request([*HISTORY, user()])
    resumed = await session.request([*HISTORY, user(), *used("r")])
    assert resumed == [*first, *used("r")]
    assert await session.request([*resumed, *used("s")]) == [*resumed, *used("s")]


async def test_what_the_hosts_compaction_removed_is_not_put_back(summarizing):
    session = Session(summarizing())
    await session.request([*HISTORY, user()])
    for loop in (used("r"), used("r") * 2):
        compacted = [system("[CONVERSATION SUMMARY]"), user(), *loop]
        assert await session.request(compacted) == compacted


async def test_a_user_message_added_in_the_middle_of_a_reply_loses_no_turn(summarizing):
    session = Session(summarizing())
    first = await session.request([*HISTORY, user("MARK-0011")])
    sent = await session.request([*first, *used("an okapi"), user("steer")])
    assert marks(sent) == list(range(12))
    assert sent[-1] == user("steer")
    assert sent[-3:-1] == used("an okapi")
