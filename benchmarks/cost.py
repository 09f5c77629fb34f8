"""Billed tokens of whole conversations through a real Open WebUI."""

import time
from pathlib import Path

from harness.gateway import Gateway
from harness.openwebui import Chat, Host, until
from harness.plugin import FILE
from harness.workloads import play, workload

BUILT_IN = {
    "ENABLE_CONTEXT_COMPACTION": "true",
    "CONTEXT_COMPACTION_MODEL": "summarizer",
}


def measure(subject, names, valves, version, window, model):
    """`subject` is ours, builtin, none, or the path of a filter's file."""
    env = BUILT_IN if subject == "builtin" else {}

    def read():
        """By the clock, because another filter's tasks may never end."""
        time.sleep(0.3)
        until(lambda: not gateway.busy)
        time.sleep(0.1)

    with Gateway() as gateway, Host(version, gateway, **env) as host:
        host.set_model(model)
        if subject not in ("builtin", "none"):
            host.add_function(
                (FILE if subject == "ours" else Path(subject)).read_text("utf-8")
            )
            host.set_valves(**valves)
        for name in names:
            gateway.reset(window)
            gateway.summarizer_seconds = 1
            figures = play(host, workload(name), Chat(host, model), read)
            yield {"subject": Path(subject).name, "work": Path(name).name} | figures
