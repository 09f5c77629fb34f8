"""A fresh result keeps every value, and loses only what means nothing to a model."""

import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.provider import said
from tests.chats import Session, refs, reply, results_in, used, user

BYTES = random.Random(1).randbytes(60_000)
BLOB = base64.b64encode(BYTES).decode()
RECORD = {"name": "Zoë  李", "rows": [{"id": 1, "note": "a\n  b"}], "empty": {}}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def as_the_host_writes(value):
    return json.dumps(value, indent=2, ensure_ascii=False)


async def fresh(session, content, name="lookup", **arguments):
    await session.request([user()])
    return said((await session.round(used(content, name, **arguments)))[-1])


@given(st.dictionaries(st.text(), VALUES, min_size=1))
def test_json_keeps_every_value(cf, value):
    came = used(as_the_host_writes(value), "lookup")
    (call,) = cf.paired(came[0], came[1:])
    assert json.loads(said(cf.packed(call, True).answer)) == value


async def test_json_is_packed_alike_when_fresh_and_when_old(make):
    subject, came = make(), as_the_host_writes(RECORD)
    packed = await fresh(Session(subject), came)
    assert packed == json.dumps(RECORD, separators=(",", ":"), ensure_ascii=False)
    history = [user(), *used(came, "lookup"), reply(), user()]
    assert results_in(await Session(subject, "chat-2").request(history)) == [packed]


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        (as_the_host_writes(RECORD), {"path": "app/package.json"}),
        (as_the_host_writes(RECORD), {"command": "cat tsconfig.json"}),
        (as_the_host_writes(RECORD), {"file_path": "home/.babelrc"}),
        ('{\n  "price": 1.10,\n  "large": 1e400\n}', {}),
        ('{\n  "key": 1,\n  "key": 2\n}', {}),
        ('{\n  "cut": "off}', {}),
        ("ACGT" * 5000, {}),
        (BYTES.hex(), {}),
        (BLOB[:3000], {}),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_what_a_model_may_have_to_quote_is_untouched(make, content, arguments):
    assert await fresh(Session(make()), content, **arguments) == content


@pytest.mark.parametrize(
    "blob",
    [BLOB, base64.encodebytes(BYTES).decode(), f"data:image/png;base64,{BLOB}"],
    ids=["bare", "in lines", "address"],
)
@pytest.mark.parametrize(
    "frame", ["Saved: {} (done)", "![chart]({})", '{{"data": "{}"}}']
)
async def test_base64_becomes_a_marker_that_recall_resolves(make, frame, blob):
    session = Session(make())
    shown = await fresh(session, came := frame.format(blob))
    before, after = frame.format("\0").split("\0")
    assert shown.startswith(before)
    assert shown.endswith(after)
    assert len(shown) < 100
    await session.request([user(), *used(came, "lookup")])
    assert blob[:60] in await session.recall(ref=refs([reply(shown)])[0])


async def test_pack_results_off_sends_a_result_as_it_came(make):
    came = as_the_host_writes(RECORD | {"file": BLOB[:8000]})
    assert await fresh(Session(make(pack_results=False)), came) == came
