"""Which Open WebUI this is, and the one way into its modules."""

import importlib
import re
import sys
from typing import Any

REQUEST_HOOK_SINCE = (0, 11, 2)


def internal(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"open_webui.{module}"), name)


def version_of(text: str) -> tuple[int, ...]:
    """An unreadable version counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", text)[:3]))
    return numbers if any(numbers) else (sys.maxsize,)


def host_version() -> tuple[int, ...]:
    """Empty outside Open WebUI."""
    env = sys.modules.get("open_webui.env")
    return version_of(str(getattr(env, "VERSION", ""))) if env else ()
