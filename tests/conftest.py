"""The filter under test is the built file, loaded as the host loads it."""

import logging

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from harness import installs, plugin
from harness.gateway import Gateway
from openwebui_context_filter.cli.main import app
from tests.chats import COUNTS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cf():
    installs.use_vocabulary()
    module = plugin.load()
    module.VOCABULARY.load().join()
    assert module.VOCABULARY.encoding
    return module


@pytest.fixture
def gateway(cf):
    """One for each test, so that no late call of another can reach it."""
    with Gateway() as gateway:
        yield gateway


@pytest.fixture
def make(cf, caplog):
    """A filter with the given valves, and exact counts of turns unless `counts` is empty.
    An internal error fails the test that it hides in."""
    caplog.set_level(logging.INFO, "context_filter")

    def make(counts=COUNTS, **valves):
        subject = cf.Filter()
        subject.valves = subject.Valves(**counts | valves)
        return subject

    yield make
    lines = [record.getMessage() for record in caplog.get_records("call")]
    assert not [line for line in lines if "| internal_error |" in line]


@pytest.fixture
def summarizing(make, gateway):
    base = {"summary_model": "summarizer", "summary_base_url": gateway.url}
    return lambda **valves: make(**base | valves)


@pytest.fixture
def run(cf, tmp_path):
    """Replays a file of this content."""

    def run(content, *options):
        path = tmp_path / "export.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(app, ["replay", str(path), *options])

    return run
