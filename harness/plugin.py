"""Loads a filter's file the way Open WebUI does."""

import __future__

import sys
import types
from pathlib import Path

FILE = Path(__file__).parents[1] / "context_filter.py"


def load(path=FILE):
    """Executed from text with postponed annotations, then taken out of sys.modules."""
    module = sys.modules["function_under_test"] = types.ModuleType(
        "function_under_test"
    )
    flags = __future__.annotations.compiler_flag
    exec(
        compile(Path(path).read_text(encoding="utf-8"), path, "exec", flags),
        module.__dict__,
    )
    return sys.modules.pop("function_under_test")
