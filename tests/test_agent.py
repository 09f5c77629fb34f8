"""`mode=agent`, against a runtime that keeps each session's history."""

import asyncio
import re

import pytest

from tests.chats import IMAGE, reply, system, talk, text, used, user
from tests.fake_host import ADMIN, HOSTS

pytest_plugins = ["tests.fake_host"]


class Runtime:
    """Questions are Q1, Q2 and so on, and their answers A1, A2."""

    def __init__(self, host):
        self.host, self.sessions, self.chat = host, {}, host.chat()

    def heard(self, seen, answer):
        """All that the reply's session holds once it has answered."""
        session = self.sessions.setdefault(seen.body["user"], [])
        session += [
            *re.findall(r"\b[QA]\d+\b", text(seen.bodies[0]["messages"])),
            answer,
        ]
        return " ".join(session)

    async def ask(self, number, **options):
        seen = await self.chat.ask(f"Q{number}", answer=f"A{number}", **options)
        return self.heard(seen, f"A{number}")

    async def regenerate(self, answer):
        return self.heard(await self.chat.regenerate(answer=answer), answer)


@pytest.fixture(params=HOSTS)
async def runtime(fake_host, request):
    """After two turns."""
    host = fake_host(
        request.param, model_settings="chat: mode=agent", summary_model="summarizer"
    )
    host.add_model("other")
    runtime = Runtime(host)
    for number in (1, 2):
        await runtime.ask(number)
    return runtime


async def test_one_session_hears_each_question_once_across_restarts_and_workers(
    runtime,
):
    first = runtime.host.worker
    runtime.host.restart()
    await runtime.ask(3)
    runtime.host.worker = first
    await runtime.ask(4, rounds=[used("a result")])
    assert await runtime.ask(5) == "Q1 A1 Q2 A2 Q3 A3 Q4 A4 Q5 A5"
    assert len(runtime.sessions) == 1


async def test_an_edit_begins_a_session_that_is_seeded_once(runtime):
    runtime.chat.go_back(2)
    assert await runtime.ask(7) == "Q1 A1 Q7 A7"
    assert await runtime.ask(8) == "Q1 A1 Q7 A7 Q8 A8"
    assert len(runtime.sessions) == 2


async def test_a_regeneration_does_not_see_the_answer_that_it_replaces(runtime):
    assert await runtime.regenerate("A9") == "Q1 A1 Q2 A9"
    assert await runtime.ask(3) == "Q1 A1 Q2 A9 Q3 A3"
    assert len(runtime.sessions) == 2


async def test_going_back_to_the_first_answer_sees_nothing_of_the_second(runtime):
    first = runtime.chat.current
    await runtime.regenerate("A9")
    runtime.chat.current = first
    assert await runtime.ask(3) == "Q1 A1 Q2 A2 Q3 A3"


async def test_two_branches_that_take_turns_see_nothing_of_each_other(runtime):
    chat, first = runtime.chat, runtime.chat.current
    chat.go_back(2)
    await runtime.ask(7)
    chat.current, second = first, chat.current
    assert await runtime.ask(3) == "Q1 A1 Q2 A2 Q3 A3"
    chat.current = second
    assert await runtime.ask(8) == "Q1 A1 Q7 A7 Q8 A8"


async def test_a_turn_that_another_model_answered_is_heard_too(runtime):
    await runtime.chat.ask("Q3", answer="A3", model="other")
    assert await runtime.ask(4) == "Q1 A1 Q2 A2 Q3 A3 Q4 A4"


async def test_another_models_answer_to_the_same_question_is_the_one_heard(runtime):
    await runtime.chat.regenerate(answer="A9", model="other")
    assert await runtime.ask(3) == "Q1 A1 Q2 A9 Q3 A3"


async def test_an_answer_edited_in_place_is_heard_as_edited(runtime):
    runtime.chat.path[-1].update(content="A9", output=None)
    assert await runtime.ask(3) == "Q1 A1 Q2 A9 Q3 A3"


async def test_a_deleted_turn_is_not_in_the_session(runtime):
    runtime.chat.delete_turn(0)
    assert await runtime.ask(3) == "Q2 A2 Q3 A3"


async def test_of_two_workers_at_once_only_one_continues_the_session(runtime):
    host, chat, started = runtime.host, runtime.chat, []
    for number in (3, 4):
        host.restart()
        chat.add(user(f"Q{number}"))
        started.append(chat.start())
        chat.go_back(2)
    replies = await asyncio.gather(*(host.completed(*each) for each in started))
    heard = [runtime.heard(seen, "A9") for seen in replies]
    assert heard == ["Q1 A1 Q2 A2 Q3 A9", "Q1 A1 Q2 A2 Q4 A9"]
    assert len(runtime.sessions) == 2


async def test_the_newest_message_goes_with_its_files_and_nothing_is_added(
    runtime, gateway
):
    for number in range(3, 13):
        await runtime.ask(number)
    question = [{"type": "text", "text": "Q13"}, IMAGE]
    seen = await runtime.chat.ask(question)
    assert seen.messages == [user(question)]
    assert "recall_context" not in str(seen.body["tools"])
    assert (gateway.summaries, seen.events) == ([], [])


@pytest.mark.parametrize("version", HOSTS)
async def test_an_api_caller_keeps_its_system_text_and_its_session(fake_host, version):
    host = fake_host(version, mode="agent")
    first = await host.api([system(), user("Q1")], answer="A1")
    second = await host.api([system(), user("Q1"), reply("A1"), user("Q2")])
    assert second.messages == [system(), user("Q2")]
    assert second.body["user"] == first.body["user"]


async def test_a_session_id_differs_by_user_and_chat_and_cannot_be_worked_out(
    fake_host,
):
    ids = set()
    for host in (fake_host(mode="agent") for _ in range(2)):
        for chat in (
            host.chat(talk(1)),
            host.chat(talk(1)),
            host.chat(talk(1), owner=ADMIN),
        ):
            ids.add((await chat.ask(user="chosen by the caller")).body["user"])
    assert len(ids) == 6
    assert min(map(len, ids)) >= 32


@pytest.mark.parametrize(("hours", "sessions"), [(2, 1), (9, 2), (31 * 24, 2)])
async def test_a_long_pause_begins_a_seeded_session(runtime, clock, hours, sessions):
    clock.skip(hours * 3600)
    assert await runtime.ask(3) == "Q1 A1 Q2 A2 Q3 A3"
    assert len(runtime.sessions) == sessions


async def test_an_error_begins_a_seeded_session(runtime):
    failed = await runtime.chat.ask("Q3", error="Session is archived")
    seen = await runtime.chat.ask("Q4")
    assert seen.body["user"] != failed.body["user"]
    assert re.findall(r"Q\d", text(seen.messages)) == ["Q1", "Q2", "Q3", "Q4"]
