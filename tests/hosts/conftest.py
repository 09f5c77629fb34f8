"""One real host of each version at a time, shared by the tests and reset between them."""

from functools import partial

import pytest

from harness.gateway import Gateway
from harness.openwebui import NEWEST, SYSTEM_DOCUMENTS, Host
from harness.workloads import Workload
from tests.chats import COUNTS

ALL = ["0.9.1", "0.11.0", "0.11.4", NEWEST]
# These run only the tests that name them.
VARIANTS = ["0.11.4" + SYSTEM_DOCUMENTS, NEWEST + SYSTEM_DOCUMENTS]


def pytest_collection_modifyitems(items):
    """Runs a test only on the versions that its `on` mark names, grouped by version."""

    def version(item):
        return (
            getattr(item, "callspec", None)
            and item.callspec.params.get("started")
            or ""
        )

    def wanted(item):
        mark = item.get_closest_marker("on")
        return version(item) in mark.args if mark else version(item) not in VARIANTS

    items[:] = sorted(filter(wanted, items), key=version)


@pytest.fixture(scope="session", params=ALL + VARIANTS)
def started(request, cf):
    version = request.param.removesuffix(SYSTEM_DOCUMENTS)
    env = {"RAG_SYSTEM_CONTEXT": str(request.param in VARIANTS)}
    with Gateway() as gateway, Host(version, gateway, **env) as host:
        host.set_valves = partial(host.set_valves, **COUNTS)
        yield host


@pytest.fixture
def gateway(request, gateway):
    """The shared host's, for a test that uses that host."""
    shared = "bare_host" in request.fixturenames
    return request.getfixturevalue("bare_host").gateway if shared else gateway


@pytest.fixture
def bare_host(started):
    """A host with no function. An internal error in its log fails the test."""
    started.gateway.reset()
    for function in started.get("/api/v1/functions/"):
        started.http.delete(f"/api/v1/functions/id/{function['id']}/delete")
    started.http.delete("/api/v1/models/delete/all").raise_for_status()
    started.set_connections()
    started.set_model("chat")
    started.set_tools(Workload())
    logged = len(started.log.read_text())
    started.new_log = lambda: started.log.read_text()[logged:]
    yield started
    started.settle()  # or a summary made in the background would count in the next test
    assert "| internal_error |" not in started.new_log()


@pytest.fixture
def host(bare_host):
    bare_host.add_function()
    bare_host.set_valves(summary_model="summarizer")
    return bare_host
