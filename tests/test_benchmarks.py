"""The cost benchmark charges for what a filter hides, and for nothing else."""

import gzip
import json
from xml.etree import ElementTree

import pytest

from benchmarks import cost
from benchmarks.chart import chart
from harness import installs
from harness.lookups import PAGE_CHARACTERS, copied, pages
from harness.workloads import call

FORGETFUL_FILTER = """
from pydantic import BaseModel

class Filter:
    class Valves(BaseModel):
        turns: int = 1

    def request(self, body):
        messages = body["messages"]
        starts = [n for n, message in enumerate(messages) if message["role"] == "user"]
        return body | {"messages": messages[starts[-self.valves.turns :][0] :]}
"""
PAST = [
    "  12\tdef total(prices):\n  13\t    return sum(prices)",
    "cart/sums.py ORD-123",
]


def using(name, arguments):
    return {"role": "assistant", "content": "", "tool_calls": [call(name, arguments)]}


def turn(question, name, arguments, result):
    return [
        {"role": "user", "content": question},
        using(name, arguments),
        {"role": "tool", "tool_call_id": "call_1", "content": result},
        {"role": "assistant", "content": "Done."},
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"order_id": "ORD-123"}, ["ORD-123"]),
        ({"changes": [{"orderIds": ["ORD-123", "ORD-999"]}]}, ["ORD-123"]),
        ({"file_path": "/home/me/shop/cart/sums.py"}, ["cart/sums.py"]),
        (
            {"old_text": "def total(prices):\n    return sum(prices)\n)"},
            ["def total(prices):", "return sum(prices)"],
        ),
        ({"old_text": "def total(prices):\n    return max(prices)"}, []),
        ({"new_text": "def total(prices):"}, []),
        ({"valid": "ORD-123"}, []),
        ({"id": "123"}, []),
    ],
)
def test_only_what_cannot_be_invented_counts_as_copied(arguments, expected):
    assert list(copied(using("tool", arguments), PAST)) == expected


def test_a_look_up_reads_one_page_of_the_latest_text_for_values_that_are_near():
    latest = "." * 50_000 + "ORD-123 ORD-456" + "." * 50_000
    step = using("tool", {"ids": ["ORD-123", "ORD-456"]})
    result = pages(copied(step, [*PAST, latest]))
    assert "ORD-123 ORD-456" in result
    assert len(result) == pytest.approx(PAGE_CHARACTERS, abs=20)


def test_hiding_an_id_costs_a_look_up_in_each_chat_of_a_file(tmp_path):
    installs.use_vocabulary()
    chat = turn("Find it.", "search", {}, "ORD-123" + " detail" * 500)
    chat += turn("Cancel it.", "cancel", {"order_id": "ORD-123"}, "Cancelled.")
    chats, source = tmp_path / "chats.jsonl.gz", tmp_path / "forgetful.py"
    chats.write_bytes(gzip.compress(f"{json.dumps(chat)}\n".encode() * 2))
    source.write_text(FORGETFUL_FILTER)
    keeping, hiding = (
        row
        for subject in cost.subjects(str(source), [{"turns": 2}, {"turns": 1}])
        for row in cost.measure_quickly(subject, [str(chats)], 128_000, "chat")
    )
    names = "answered", "invalid", "copying", "blind", "words_lost"
    assert [keeping[name] for name in names] == [4, 0, 2, 0, 0]
    assert [hiding[name] for name in names] == [4, 0, 2, 2, 2]
    assert hiding["billed"] > keeping["billed"] + 2 * 400


def test_the_chart_has_the_latest_row_of_each_setting_of_one_work():
    row = {"subject": "ours", "settings": {}, "work": "a", "turns": 9, "answered": 9}
    row |= {"blind": 0, "billed": 5000}
    built_in = {"subject": "builtin", "settings": {"threshold": 40_000}}
    rows = [row, row | built_in, row | {"answered": 7}, row | {"work": "b"}]
    labels = list(ElementTree.fromstring(chart(rows)).itertext())
    assert {"at 40k", "defaults, 2 of 9 turns failed"} <= set(labels)
    assert "defaults" not in labels
