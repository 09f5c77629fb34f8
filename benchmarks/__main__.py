"""Each command prints one JSON line per measurement."""

import asyncio
import json
from pathlib import Path
from typing import Annotated

import typer

from harness.gateway import Gateway
from harness.installs import use_vocabulary
from harness.openwebui import NEWEST, Host

from . import cost, evidence, soak, speed
from .chart import chart as draw

app = typer.Typer(callback=use_vocabulary, help=__doc__, add_completion=False)


def show(row):
    print(
        json.dumps({k: v for k, v in row.items() if k != "largest_by_turn"}), flush=True
    )
    return row


async def show_each(rows):
    async for row in rows:
        show(row)


@app.command("cost")
def cost_command(
    work: Annotated[
        list[str] | None,
        typer.Argument(help="incident, marathon, whale, or a transcript's path."),
    ] = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(help="ours, builtin, none, or a filter's path. Repeatable."),
    ] = None,
    valves: str = '{"summary_model": "summarizer"}',
    host: str = NEWEST,
    window: int = 128_000,
    model: Annotated[
        str,
        typer.Option(help="claude-chat and claude-routed follow Anthropic's rules."),
    ] = "chat",
    chart: Annotated[
        Path | None, typer.Option(help="Draw the first workload here.")
    ] = None,
):
    """Billed tokens through a real Open WebUI."""
    names = work or ["incident", "marathon", "whale"]
    rows = [
        show(row)
        for name in subject or ["ours", "builtin"]
        for row in cost.measure(name, names, json.loads(valves), host, window, model)
    ]
    if chart:
        chart.write_text(draw(rows[:: len(names)], window))


@app.command("speed")
def speed_command(
    transcripts: Annotated[
        list[str] | None,
        typer.Argument(help="Time inlet and request on these instead."),
    ] = None,
    repeats: int = 9,
):
    """Time and memory of inlet, request, recall and replay."""
    with Gateway() as gateway:
        bench = speed.Bench(gateway)
        rows = (
            speed.measure_transcripts(bench, transcripts, repeats)
            if transcripts
            else speed.measure(bench, repeats)
        )
        asyncio.run(show_each(rows))


@app.command("memory")
def memory_command(chats: int = 500, waves: int = 8):
    """What the filter itself still holds after each wave of new chats."""
    with Gateway() as gateway:
        asyncio.run(show_each(soak.retained(gateway, chats, waves)))


@app.command("soak")
def soak_command(chats: int = 50, turns: int = 5, waves: int = 6):
    """Waves of chats at once on one real host."""
    with Gateway() as gateway, Host(NEWEST, gateway) as host:
        host.set_model("chat")
        host.add_function()
        host.set_valves(
            summary_model="summarizer", compress_trigger_turns=2, freeze_turns=1
        )
        for _ in range(waves):
            show(soak.crowd(host, chats, turns))


@app.command("evidence")
def evidence_command(locomo: str):
    """Evidence recall of recall_context on a LoCoMo file."""
    show(asyncio.run(evidence.measure(locomo)))


app()
