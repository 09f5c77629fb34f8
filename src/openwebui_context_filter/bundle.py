"""Joins the plugin's modules into the one file that an admin pastes."""

import ast
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from . import __version__

# Each module imports only from those before it.
MODULES = """
    chat.cache chat.messages chat.identity chat.tokens chat.values chat.outcomes
    chat.calls chat.packing chat.blocks chat.rounds chat.documents chat.tables
    chat.commands chat.turns
    settings.typed settings.valves settings.rules settings.models settings.windows
    settings.settings
    recall.index
    select.selection select.pace select.pins select.select
    render.text render.names render.listing render.notes render.words render.history
    render.documents render.arrangement render.confirmation render.view
    fit.room fit.newest fit.tools fit.history fit.documents fit.loop fit.claims
    fit.matches
    render.marks render.body
    build
    recall.archive recall.search recall.tool
    report
    routes.overflow routes.errors routes.answers routes.transport
    routes.route routes.direct routes.pipe
    host.version host.caller host.connections host.catalog host.servers host.routing
    host.usage host.saved host.failures host.tags host.database host.facts
    summary.prompt summary.judge summary.summarizer summary.table summary.store
    summary.plan summary.backlog summary.jobs summary.forecast summary.supply
    summary.showing
    reply.worker reply.lessons reply.agent reply.setup reply.tally reply.status
    reply.progress
    reply.access reply.reply reply.replies reply.probe
    filter
"""
DESCRIPTION = "Makes chats cheaper, and keeps long ones inside the model's window."
HEADER = f'''"""
title: Context Filter
description: {DESCRIPTION}
version: {__version__}
license: MIT
required_open_webui_version: 0.9.1
"""

# Built from src/openwebui_context_filter/plugin with `./run build`. Edit it there.
# To read it from the top down, start at `class Filter`, at the end.
# It connects to the summarizer and to local model servers (`fetch`), lets tiktoken get
# its vocabulary (`Vocabulary`), and writes two tables of the host's database (`Table`).
'''
# The host's loader rewrites these wherever they stand, comments included.
REWRITTEN = re.compile("from (?:utils|apps|main|config)")
PLUGIN = Path(__file__).with_name("plugin")


class BuildError(Exception):
    pass


def defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
    parts = (part for target in targets for part in ast.walk(target))
    return [part.id for part in parts if isinstance(part, ast.Name)]


def from_import(module: str, names: list[str]) -> str:
    """As black would write it."""
    line = f"from {module} import {', '.join(names)}"
    listed = "".join(f"    {name},\n" for name in names)
    return line if len(line) <= 88 else f"from {module} import (\n{listed})"


def bundle(folder: Path = PLUGIN, modules: str = MODULES) -> str:
    plain: set[str] = set()
    named: dict[str, set[str]] = defaultdict(set)
    owners: dict[str, str] = {}
    sections: list[str] = []
    for position, module in enumerate(order := modules.split()):
        source = (folder / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
        tree, body_line = ast.parse(source), 0
        for node in tree.body[1:]:
            if isinstance(node, ast.Import):
                plain |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                named[node.module or ""] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported = ".".join(
                    [*module.split(".")[: -node.level], node.module or ""]
                )
                if imported not in order[:position]:
                    raise BuildError(f"{module} imports {imported}, which comes later")
            else:
                for name in defined(node):
                    if owners.setdefault(name, module) != module:
                        raise BuildError(f"{name} is in {owners[name]} and {module}")
                continue
            body_line = node.end_lineno or 0
        title = f"---- {module}: {' '.join((ast.get_docstring(tree) or '').split())}"
        comment = textwrap.fill(title, 88, initial_indent="# ", subsequent_indent="# ")
        body = "\n".join(source.splitlines()[body_line or tree.body[0].end_lineno :])
        is_code = body.lstrip().startswith(("def ", "async ", "class ", "@"))
        gap = "\n\n" if is_code else ""
        sections.append(f"{comment}\n{gap}{body.strip()}\n")
    lines = [f"import {name}" for name in sorted(plain)]
    lines += [from_import(module, sorted(named[module])) for module in sorted(named)]
    text = "\n".join([HEADER, *lines, "", "\n\n".join(sections)])
    if found := REWRITTEN.search(text):
        raise BuildError(f"Open WebUI would rewrite {found[0]!r}")
    return text


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(bundle(), encoding="utf-8")
