"""The command line."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from ..plugin.chat.tokens import VOCABULARY
from . import doctor, install, tables
from .common import Problem, printable
from .database import database_records, database_site, is_database
from .exports import export_records
from .figures import Replay
from .json_report import json_report
from .price import Price
from .replay import replay_records
from .server import Server
from .site import Site

SAMPLE = Path(__file__).with_name("sample.json")
VOCABULARY_SECONDS = 5
Url = Annotated[
    str, typer.Option(help="Open WebUI's address, such as http://localhost:8080.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help=r"Set a valve; \n starts a new line."
    ),
]
app = typer.Typer(
    help="Context Filter for Open WebUI.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextlib.contextmanager
def plain_errors(as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        if as_json:
            print(json.dumps({"ok": False, "error": str(problem)}))
        typer.echo(printable(problem), err=True)
        raise typer.Exit(1) from None


def replay_file(path: Path, settings: list[str]) -> Replay:
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    try:
        with bar, bar.open(path, "rb", description="Replaying") as file:
            if is_database(file):
                records, site = database_records(path), database_site(path)
            else:
                records, site = export_records(file), Site()
            return asyncio.run(replay_records(records, site, site.valves(settings)))
    except OSError as error:
        raise Problem(f"Cannot read {path}: {error.strerror or error}.") from None


@app.command("replay")
def replay_command(
    export: Annotated[
        Path | None,
        typer.Argument(help="A chat export or webui.db. Default: a bundled sample."),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    top: Annotated[int, typer.Option(min=0, help="The most rows in a table.")] = 30,
    typed_price: Annotated[
        str | None,
        typer.Option(
            "--price",
            metavar="AMOUNT",
            help="What a million input tokens cost, such as 3 or 2,50.",
        ),
    ] = None,
) -> None:
    """Show what your chats cost without and with the filter.

    A webui.db is replayed with its own valves. No model is called unless --set gives
    summary_base_url.
    """
    with plain_errors(as_json):
        price = None if typed_price is None else Price.parse(typed_price)
        VOCABULARY.load().join(VOCABULARY_SECONDS)
        exact = VOCABULARY.encoding is not None
        replay = replay_file(export or SAMPLE, settings or [])
    if as_json:
        print(json.dumps(json_report(replay, price, exact)))
    else:
        tables.Page(Console(highlight=False), price, top, exact).show(replay)
    for line in tables.remark_lines(replay.remarks):
        typer.echo(line, err=True)


@app.command("install")
def install_command(
    url: Url,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Attach it to this model; repeatable."),
    ] = None,
    everywhere: Annotated[
        bool, typer.Option("--global", help="Attach it to all.")
    ] = False,
    settings: Settings = None,
) -> None:
    """Create or update the function, switch it on and attach it. Needs OPENWEBUI_API_KEY."""
    with plain_errors():
        if bool(model) == everywhere:
            raise Problem("Give either --model ID or --global.")
        ids, change = [name.strip() for name in model or []], ""
        for change in install.install(Server(url), ids, everywhere, settings or []):
            typer.echo(printable(change))
        typer.echo(
            "Done. Check it with `context-filter doctor`."
            if change
            else "Nothing to change."
        )


@app.command("doctor")
def doctor_command(url: Url, as_json: AsJson = False) -> None:
    """Check that the filter works, and say how to fix what does not. Needs OPENWEBUI_API_KEY."""
    with plain_errors(as_json):
        checks = list(doctor.checks(Server(url)))
    ok = all(check.ok for check in checks)
    if as_json:
        print(json.dumps({"ok": ok, "checks": list(map(asdict, checks))}))
    else:
        console = Console(soft_wrap=True)
        for check in checks:
            console.print(check.text())
    raise typer.Exit(0 if ok else 1)
