"""Records fixtures/ and the bundled sample from real hosts: python -m harness.record"""

import base64
import json
import random
import struct
import zlib
from pathlib import Path

from .gateway import Gateway
from .installs import use_vocabulary
from .openwebui import NEWEST, Chat, Host
from .scenes import SCENES, Scene
from .workloads import Workload, play

ROOT = Path(__file__).parents[1]
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
SAMPLE_SCENES = {
    "a handbook": ("file", 0.2),
    "web research": ("research", 0.4),
    "a long talk": ("talk", 1),
}
SPY = """
import json, os
class Filter:
    def inlet(self, body):
        with open(os.environ["DATA_DIR"] + "/inlet.json", "w") as file:
            json.dump(body["messages"], file, indent=1, ensure_ascii=False)
        return body
"""


def screenshot(shade):
    """A plain grey picture of a screen's size, as a data URL."""

    def chunk(data):
        return (
            struct.pack(">I", len(data) - 4)
            + data
            + struct.pack(">I", zlib.crc32(data))
        )

    width, height = 1920, 1080
    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    rows = b"IDAT" + zlib.compress(bytes([0, *[shade] * width]) * height)
    png = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def log_lines(service, lines):
    rng = random.Random(service)
    return "".join(
        f"10:{n // 60:02}:{n % 60:02} {service} GET /orders/{rng.randrange(10**5)} "
        f"{rng.choice([200, 200, 200, 502])} {rng.randrange(900)}ms\n"
        for n in range(lines)
    )


def shapes():
    """One turn for each shape that a host stores."""
    work = Workload().ask("Why is checkout failing?")
    work.use(
        ("read_log", {"path": "logs/checkout.log"}, log_lines("checkout", 30)),
        (
            "read_log",
            {"path": "logs/proxy.log"},
            'upstream said "</details>" & <b>ушёл</b>\n',
        ),
        text="I will read both logs.",
        reasoning_content="The logs come first.",
    )
    work.say(
        "The proxy drops one request in four.\n\n```html\n<details>a sample</details>\n```"
    )
    work.ask("File a ticket.").use(("create_ticket", {"title": "502s"}, '{"id": 4711}'))
    work.say("Filed.").ask("Show me the graph.").use(("screenshot", {}, PIXEL))
    return work.say("It climbs at ten.").ask("Thanks.").say("You are welcome.")


def sample(services, lines):
    work = Workload()
    for service in services:
        work.ask(f"Is {service} healthy?")
        work.use(
            ("read_log", {"path": f"logs/{service}.log"}, log_lines(service, lines))
        )
        work.say(f"No. About a quarter of the requests to {service} end in 502.")
    return work


def exported(host, chat, title):
    record = host.get(f"/api/v1/chats/{chat.id}")
    record["title"] = record["chat"]["title"] = title
    return record


def sample_record(host, chat, title):
    record = exported(host, chat, f"Sample: {title}") | {"user_name": "Admin"}
    for message in record["chat"]["history"]["messages"].values():
        if message.get("output"):
            message["content"] = ""  # which only repeats it
    return record


def sample_chats(host):
    host.set_model("chat", builtin_tools=True)
    for title, (name, scale) in SAMPLE_SCENES.items():
        SCENES[name](scene := Scene(host, scale=scale))
        yield sample_record(host, scene.chat, title)
    services = [f"{kind}-{n}" for kind in ("api", "cart", "search") for n in range(4)]
    play(host, sample(services, 200), chat := Chat(host))
    yield sample_record(host, chat, "twelve logs")


def main():
    use_vocabulary()
    for version in ("0.9.1", "0.11.0", NEWEST):
        with Gateway() as gateway, Host(version, gateway) as host:
            host.set_model("chat")
            host.add_function(SPY, "spy")
            play(host, shapes(), chat := Chat(host))
            (ROOT / f"fixtures/inlet-{version}.json").write_bytes(
                (host.folder / "inlet.json").read_bytes()
            )
            export = json.dumps(
                [exported(host, chat, "Checkout")], indent=1, ensure_ascii=False
            )
            (ROOT / f"fixtures/export-{version}.json").write_text(
                export, encoding="utf-8"
            )
            if version == NEWEST:
                path = ROOT / "src/openwebui_context_filter/cli/sample.json"
                path.write_text(json.dumps(list(sample_chats(host))), encoding="utf-8")


if __name__ == "__main__":
    main()
