"""What the commands share: their one kind of error, and valves given with --set."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from ..plugin.settings.rules import bad_lines, valve_name
from ..plugin.settings.typed import nearest_hint
from ..plugin.settings.valves import Valves, checked


class Problem(Exception):
    """Ends the command with one plain sentence."""


def printable(text: object) -> str:
    """Chat titles and server text must not steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def unknown(kind: str, name: str, known: Iterable[str]) -> Problem:
    return Problem(f"There is no {kind} {name!r}{nearest_hint(name, list(known))}.")


def valve_problems(values: dict[str, Any]) -> list[str]:
    try:
        valves = Valves(**values)
    except ValidationError as error:
        return [
            f"{found['loc'][0]}: {found['msg'].lower()}" for found in error.errors()
        ]
    return checked(valves)[1] + bad_lines(valves)


def with_settings(stored: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    """The stored valves with each `name=value` applied, checked and typed."""
    given = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        name = valve_name(name)
        if name not in Valves.model_fields:
            raise unknown("valve", name, Valves.model_fields)
        if not equals:
            raise Problem(f"Give {name} a value: --set {name}=VALUE.")
        given[name] = value.strip().replace("\\n", "\n")
    if not given:
        return stored
    if problems := valve_problems(stored | given):
        raise Problem(f"Bad value: {problems[0]}.")
    return stored | Valves.model_validate(given).model_dump(include=set(given))
