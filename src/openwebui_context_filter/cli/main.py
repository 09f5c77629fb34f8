"""The command line."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from ..plugin.filter import Filter
from ..plugin.report import LOGGER, counted
from ..plugin.tokens import VOCABULARY
from ..plugin.valves import Valves
from . import doctor, exports, install, tables
from .common import Problem, printable, with_settings
from .replay import Figures, replay_chat, total_of
from .saved import saved_chat
from .server import Server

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


class EachWarningOnce(logging.Handler):
    """A fallback during a replay must not pass for a result."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (line := record.getMessage()) not in self.seen:
            self.seen.add(line)
            typer.echo(line, err=True)


async def replay_file(path: Path, subject: Filter) -> tuple[list[Figures], list[int]]:
    """Each chat's figures, and the numbers of the records that are not chats."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    figures, skipped = [], []
    try:
        with bar, bar.open(path, "rb", description="Replaying") as file:
            for number, record in enumerate(exports.records(path, file), 1):
                try:
                    figures.append(await replay_chat(saved_chat(record), subject))
                except (AttributeError, KeyError, TypeError):
                    skipped.append(number)
    except OSError as error:
        raise Problem(f"Cannot read {path}: {error.strerror or error}.") from None
    if skipped and not figures:
        raise Problem("The file is JSON, but not an Open WebUI chat export.")
    if not figures:
        raise Problem("The file holds no chats.")
    return figures, skipped


@app.command("replay")
def replay_command(
    export: Annotated[
        Path | None,
        typer.Argument(help="A chat export or webui.db. Default: a bundled sample."),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
    top: Annotated[int, typer.Option(min=0, help="How many chats to list.")] = 30,
) -> None:
    """Show what the filter would do to your chats.

    No model is called unless you set both summary_model and summary_base_url.
    """
    with plain_errors(as_json):
        valves = Valves(**with_settings({}, settings or []))
        subject = Filter()
        subject.valves = valves
        LOGGER.handlers = [EachWarningOnce()]
        VOCABULARY.load().join(VOCABULARY_SECONDS)
        exact = VOCABULARY.encoding is not None
        chats, skipped = asyncio.run(replay_file(export or SAMPLE, subject))
    if skipped:
        left_out = f"Left out {counted(len(skipped), 'record')} that cannot be read"
        typer.echo(f"{left_out} as a chat, from number {skipped[0]}.", err=True)
    if as_json:
        figures = {"chats": list(map(asdict, chats)), "total": asdict(total_of(chats))}
        about = {"tokens": "cl100k" if exact else "estimate", "skipped": skipped}
        print(json.dumps(about | figures))
    else:
        tables.show(Console(highlight=False), chats, total_of(chats), top, exact)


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
            mark = ("ok  ", "green") if check.ok else ("FAIL", "bold red")
            fix = f"\n{'Fix:':>16} {check.fix}" if check.fix else ""
            console.print(
                Text.assemble(mark, f" {check.name:11} {printable(check.detail)}{fix}")
            )
    raise typer.Exit(0 if ok else 1)
