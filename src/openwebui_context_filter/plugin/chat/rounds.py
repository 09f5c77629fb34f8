"""A tool round, the unit that is kept or cut, so that no cut can part a call and its result."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from .calls import Call
from .messages import Message, is_empty, is_tool_images, joined, without_signatures
from .tokens import DIGIT_SPLITTING

CALL_KEYS = ("tool_calls", "function_call")


@dataclass(frozen=True, eq=False)
class Round:
    """An assistant message, its calls, the images that they returned, and what the user
    said before the model could answer them."""

    opener: Message
    calls: tuple[Call, ...] = ()
    images: Message | None = None
    remark: Message | None = None

    @cached_property
    def messages(self) -> list[Message]:
        after = [*[call.answer for call in self.calls], self.images, self.remark]
        return [self.opener, *filter(None, after)]

    @cached_property
    def weight(self) -> int:
        """A rough size to place cuts by, for any model."""
        return DIGIT_SPLITTING.rough(self.messages)

    def edited(self, edit: Callable[[Message], Message]) -> "Round":
        """With `edit` applied to each of its messages, in their order."""

        def answered(call: Call) -> Call:
            answer = call.answer and edit(call.answer)
            return call if answer is call.answer else replace(call, answer=answer)

        return Round(
            edit(self.opener),
            tuple(map(answered, self.calls)),
            self.images and edit(self.images),
            self.remark and edit(self.remark),
        )

    def with_calls(self, calls: Sequence[Call]) -> "Round":
        if len(calls) == len(self.calls) > 0:
            return self
        opener = {k: v for k, v in self.opener.items() if k not in CALL_KEYS}
        if calls:
            wanted = {id(call.sent) for call in calls}
            sent = [call for call in self.opener["tool_calls"] if id(call) in wanted]
            opener["tool_calls"] = sent
        return Round(opener, tuple(calls), None, self.remark)

    def only(self, kept: Container[Call]) -> "Round":
        """As a finished turn shows it, with only these calls."""
        calls = [call for call in self.calls if call in kept and call.is_replayable]
        unsigned = replace(self, opener=without_signatures(self.opener))
        return unsigned.with_calls(calls)


def paired(opener: Message, results: list[Message]) -> tuple[Call, ...]:
    """In the order of the results. Some providers use one id for many calls."""
    if older_form := opener.get("function_call"):
        return (Call.native({"function": older_form}, results[0] if results else None),)
    waiting: dict[object, list[Message]] = {}
    for sent in reversed(opener.get("tool_calls") or ()):
        waiting.setdefault(sent.get("id"), []).append(sent)
    calls = []
    for result in results:
        if asked := waiting.get(result.get("tool_call_id")):
            calls.append(Call.native(asked.pop(), result))
    for rest in waiting.values():
        calls += [Call.native(sent, None) for sent in rest] if rest else ()
    return tuple(calls)


def rounds_of(replies: list[Message], pack: Callable[[Call], Call]) -> Iterator[Round]:
    starts = [n for n, message in enumerate(replies) if message["role"] == "assistant"]
    for start, end in pairwise([*starts, len(replies)]):
        results, remarks, images = [], [], None
        for message in replies[start + 1 : end]:
            if message["role"] != "user":
                results.append(message)
            elif is_tool_images(message):
                images = message
            else:
                remarks.append(message)
        remark = joined(remarks) if remarks else None
        calls = tuple(map(pack, paired(replies[start], results)))
        yield Round(replies[start], calls, images, remark)


def mended(rounds: Iterable[Round]) -> list[Round]:
    """Drops half pairs and empty messages, and joins neighbouring assistant messages."""
    sound: list[Round] = []
    plain: list[Message] = []
    for round_ in rounds:
        if not round_.calls or not round_.calls[-1].answer:
            round_ = round_.with_calls([call for call in round_.calls if call.answer])
        if round_.calls or round_.remark:
            if plain:
                round_ = replace(round_, opener=joined([*plain, round_.opener]))
            sound.append(round_)
            plain = []
        elif not is_empty(round_.opener):
            plain.append(round_.opener)
    return [*sound, Round(joined(plain))] if plain else sound


def split(
    rounds: Iterable[Round], ends: Container[tuple[int, object]]
) -> Iterator[Round]:
    """Open WebUI 0.11.4 joins calls with no text between them into one round, which
    changes the cached prefix each time. This parts them where earlier requests ended:
    `ends` holds how many calls each had, and the id of its last."""
    before = 0
    for round_ in rounds:
        calls, edges = round_.calls, []
        for end, call in enumerate(calls[:-1], 1):
            if call.sent and (before + end, call.sent.get("id")) in ends:
                edges.append(end)
        before += len(calls)
        opener = round_.opener
        for start, end in pairwise([0, *edges]) if edges else ():
            yield Round(opener, calls).with_calls(calls[start:end])
            opener = {
                "role": "assistant",
                "content": "",
                "tool_calls": opener["tool_calls"],
            }
        if edges:
            last = Round(opener, calls).with_calls(calls[edges[-1] :])
            round_ = replace(round_, opener=last.opener, calls=last.calls)
        yield round_
