"""What whole conversations are billed, look-ups included, and what the model lost of them."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.gateway import Gateway
from harness.lookups import CarefulModel, words_lost
from harness.openwebui import Chat, Host, until
from harness.plugin import FILE
from harness.workloads import play, workloads

from .quick import QuickChat, QuickHost

SUMMARIZER = "summarizer"
BUILT_IN_THRESHOLD = 80_000  # Open WebUI's default


@dataclass
class Subject:
    """What manages the context: ours, builtin, none, or a filter's file by its name."""

    name: str
    settings: dict
    file: Path | None = None

    @property
    def valves(self):
        return {"summary_model": SUMMARIZER} | self.settings

    @property
    def env(self):
        if self.name != "builtin":
            return {}
        return {
            "ENABLE_CONTEXT_COMPACTION": "true",
            "CONTEXT_COMPACTION_MODEL": SUMMARIZER,
            "CONTEXT_COMPACTION_TOKEN_THRESHOLD": str(self.settings["threshold"]),
        }

    def install(self, host):
        if self.file:
            host.add_function(self.file.read_text("utf-8"))
            host.set_valves(**self.valves)


def subjects(text, valve_sets):
    """What one --subject stands for. A filter is a subject for each set of valves."""
    name, _, threshold = text.partition(":")
    if name == "builtin":
        return [Subject(name, {"threshold": int(threshold or BUILT_IN_THRESHOLD)})]
    if text == "none":
        return [Subject(text, {})]
    file = FILE if text == "ours" else Path(text)
    if not file.is_file():
        raise ValueError(f"{text} is not ours, builtin, none or a filter's file")
    return [Subject(Path(text).name, valves, file) for valves in valve_sets]


class RealHost(Host):
    def serve_last_result(self, work):
        """For a result that was added after `set_tools`."""
        file = self.folder / f"{len(work.results) - 1}.result"
        file.write_bytes(work.results[-1].encode(errors="replace"))


def play_carefully(host, work, chat, read=None):
    """One chat's figures, all of which can be added to another's."""
    model = CarefulModel(work, host)
    figures = play(host, work, chat, read, model)
    del figures["largest_by_turn"]
    return figures | {
        "copying": model.copying,
        "blind": model.blind,
        "words_lost": words_lost(work, host.gateway.chats[-1]),
    }


def rows(subject, names, version, play_chat):
    """A row for each name, with its chats added up."""
    for name in names:
        total = Counter()
        for work in workloads(name):
            total.update(chats=1, **play_chat(work))
        row = {"subject": subject.name, "settings": subject.settings}
        yield row | {"work": Path(name).name, "host": version} | total


def measure(subject, names, window, model, version):
    """Through a real Open WebUI."""

    def read():
        """By the clock, because another filter's tasks may never end."""
        time.sleep(0.3)
        until(lambda: not gateway.busy)
        time.sleep(0.1)

    def play_chat(work):
        gateway.reset(window)
        gateway.summarizer_seconds = 1
        return play_carefully(host, work, Chat(host, model), read)

    with Gateway() as gateway, RealHost(version, gateway, **subject.env) as host:
        host.set_model(model)
        subject.install(host)
        yield from rows(subject, names, version, play_chat)


def measure_quickly(subject, names, window, model):
    """With no host."""

    def play_chat(work):
        gateway.reset(window)
        figures = play_carefully(host, work, QuickChat(host, model))
        del figures["held"]  # summaries take no time here, so no reply is seen to wait
        return figures

    with Gateway() as gateway:
        # There is no host to find the summarizer or the model's window through.
        valves = {"summary_base_url": gateway.url, "context_window": window}
        with QuickHost(gateway, subject.file, valves | subject.valves) as host:
            yield from rows(subject, names, None, play_chat)
