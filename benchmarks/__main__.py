"""Each command prints one JSON line per measurement."""

import asyncio
import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from harness.gateway import Gateway
from harness.installs import use_vocabulary
from harness.openwebui import NEWEST, Host
from harness.scenes import SCENES
from harness.workloads import BUILT

from . import cost, everyday, evidence, soak, speed
from .chart import chart as draw

app = typer.Typer(callback=use_vocabulary, help=__doc__, add_completion=False)


def show(row):
    print(json.dumps(row), flush=True)
    return row


@contextmanager
def usage_errors():
    try:
        yield
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from error


async def show_each(rows):
    async for row in rows:
        show(row)


@app.command("cost")
def cost_command(
    work: Annotated[
        list[str] | None,
        typer.Argument(
            help="incident, marathon, whale, or the path of a transcript (.json) or of"
            " many (.jsonl), plain or gzipped."
        ),
    ] = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(
            help="ours, builtin, builtin:THRESHOLD, none, or a filter's path. Repeatable."
        ),
    ] = None,
    valves: Annotated[
        list[str] | None,
        typer.Option(
            help="JSON, on top of the defaults and a summarizer. Repeat it to measure"
            " each filter with each set."
        ),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Call the filter's hooks, with no host.")
    ] = False,
    host: str = NEWEST,
    window: int = 128_000,
    model: Annotated[
        str,
        typer.Option(help="claude-chat and claude-routed follow Anthropic's rules."),
    ] = "chat",
    chart: Annotated[
        Path | None, typer.Option(help="Draw the first workload here, as SVG.")
    ] = None,
):
    """Billed tokens and blind calls, through a real Open WebUI or with none."""
    names = work or list(BUILT)
    with usage_errors():
        valve_sets = [dict(json.loads(text)) for text in valves or ["{}"]]
        texts = subject or (["ours"] if quick else ["ours", "builtin"])
        subjects = [each for text in texts for each in cost.subjects(text, valve_sets)]
    if quick and any(each.name == "builtin" for each in subjects):
        raise typer.BadParameter("builtin is part of the host, so it cannot be --quick")
    if missing := [n for n in names if n not in BUILT and not Path(n).is_file()]:
        raise typer.BadParameter(f"no such workload or file: {', '.join(missing)}")
    measure = cost.measure_quickly if quick else partial(cost.measure, version=host)
    rows = [
        show(row) for each in subjects for row in measure(each, names, window, model)
    ]
    if chart:
        chart.write_text(draw(rows), "utf-8")


@app.command("everyday")
def everyday_command(
    scenes: Annotated[list[str] | None, typer.Argument(help=", ".join(SCENES))] = None,
    subject: Annotated[
        list[str] | None, typer.Option(help="As for cost. Repeatable.")
    ] = None,
    host: str = NEWEST,
    scale: Annotated[float, typer.Option(help="Stretches every text.")] = 1,
):
    """Three bills for chats about files, the web and nothing much, on a real Open WebUI."""
    with usage_errors():
        texts = subject or ["ours", "none"]
        subjects = [each for text in texts for each in cost.subjects(text, [{}])]
    if missing := [name for name in scenes or () if name not in SCENES]:
        raise typer.BadParameter(f"no such scene: {', '.join(missing)}")
    for each in subjects:
        for row in everyday.measure(each, scenes or list(SCENES), host, scale):
            show(row)


@app.command("chart")
def chart_command(
    rows: Annotated[typer.FileText, typer.Argument(help="Lines that cost printed.")],
    svg: Path,
    work: Annotated[
        str | None, typer.Option(help="The work to draw. By default, the first row's.")
    ] = None,
    title: str | None = None,
):
    """Draws the bill against blind calls from saved rows."""
    with usage_errors():
        saved = [json.loads(line) for line in rows if line.strip()]
        svg.write_text(draw(saved, work, title), "utf-8")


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
def evidence_command(
    locomo: str,
    quick: Annotated[
        bool, typer.Option("--quick", help="Call the filter's hooks, with no host.")
    ] = False,
    every: Annotated[int, typer.Option(min=1, help="Ask only every nth question.")] = 1,
):
    """How much of the evidence for a LoCoMo file's questions reaches the model."""
    questions, document = evidence.read(locomo, every)
    if quick:
        asyncio.run(show_each(evidence.measure_quickly(questions, document)))
    else:
        for row in evidence.measure(questions, document):
            show(row)


app()
