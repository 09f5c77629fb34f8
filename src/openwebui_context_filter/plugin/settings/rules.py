"""Settings by model: the lines of `model_settings` and `model_windows`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pydantic import ValidationError

from .typed import amount, globs, nearest_hint, trimmed, unquoted
from .valves import LEAST_WINDOW, Valves, too_low

API_CALLER = "@api"
SITE_WIDE = "summary_base_url summary_api_key model_settings model_windows priority"
NEXT_SETTING = re.compile(r"[,;]\s*(?=[A-Za-z][\w -]*=)")


class Rule(NamedTuple):
    models: re.Pattern[str]
    valve: str
    value: object
    source: str


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(text.splitlines(), 1):
        if line := trimmed(raw.partition("#")[0]):
            yield number, line


def models_of(patterns: str) -> re.Pattern[str]:
    return globs(",".join(map(unquoted, patterns.split(","))))


def valve_name(typed: str) -> str:
    return re.sub(r"[\s-]+", "_", typed.strip().lower())


def setting_rule(patterns: str, setting: str) -> Rule | str:
    """The rule, or what is wrong. A value is never quoted back: it may be a key."""
    typed, _, value = setting.partition("=")
    name = valve_name(typed)
    if name not in Valves.model_fields:
        hint = nearest_hint(name, Valves.model_fields)
        return f"there is no valve {name[:40]!r}{hint}"
    if name in SITE_WIDE.split():
        return f"{name} cannot be set by model"
    if "=" in value and name != "summary_prompt":
        return "put a comma between settings, and each pattern on a line of its own"
    try:
        valves = Valves.model_validate({name: unquoted(value.rstrip(" \t,;"))})
    except ValidationError as error:
        return f"{name}: {error.errors()[0]['msg'].lower()}"
    rule = Rule(models_of(patterns), name, getattr(valves, name), "model_settings")
    return too_low(valves).get(name, rule)


def settings_line(line: str) -> list[Rule | str]:
    # Model ids hold colons too, so it is the last one before the first setting.
    patterns = line.partition("=")[0].rpartition(":")[0]
    if not patterns.strip() or "=" not in line:
        return ["it is not like 'llama*: context_window=8k, mode=fit'"]
    settings = NEXT_SETTING.split(line[len(patterns) + 1 :])
    return [setting_rule(patterns, setting) for setting in settings]


def window_line(line: str) -> Rule | str:
    patterns, _, value = line.rpartition("=" if "=" in line else ": ")
    tokens = amount(value) or 0
    if not patterns.strip() or re.search("=|: ", patterns) or tokens < LEAST_WINDOW:
        return f"({line[:60]!r}) is not like 'gpt-4o* = 128k'"
    return Rule(models_of(patterns), "context_window", tokens, "model_windows")


@lru_cache(maxsize=8)
def read_rules(settings: str, windows: str) -> tuple[list[Rule], list[str]]:
    """The rules in their order, and what is wrong with the other lines."""
    read = [
        (f"model_settings line {number}:", found)
        for number, line in numbered_lines(settings)
        for found in settings_line(line)
    ]
    read += [
        (f"model_windows line {number}", window_line(line))
        for number, line in numbered_lines(windows)
    ]
    rules = [found for _, found in read if isinstance(found, Rule)]
    return rules, [f"{at} {found}" for at, found in read if isinstance(found, str)]


def bad_lines(valves: Valves) -> list[str]:
    return read_rules(valves.model_settings, valves.model_windows)[1]


def rules_for(valves: Valves, names: list[str]) -> dict[str, Rule]:
    """For each valve, the first rule that matches one of a model's names."""
    rules = read_rules(valves.model_settings, valves.model_windows)[0]
    return {r.valve: r for r in reversed(rules) if any(map(r.models.match, names))}


def valves_for(valves: Valves, names: list[str]) -> Valves:
    """`context_window` stays the site's: it is also the window of the summary model."""
    update = {valve: rule.value for valve, rule in rules_for(valves, names).items()}
    update.pop("context_window", None)
    return valves.model_copy(update=update)
