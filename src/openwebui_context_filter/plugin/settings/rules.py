"""Settings by model: the lines of `model_settings`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, get_args

from pydantic import ValidationError

from .typed import globs, nearest, nearest_hint, trimmed, unquoted
from .valves import Valves, too_low

API_CALLER = "@api"
SITE_WIDE = ("summary_base_url", "summary_api_key", "model_settings", "priority")
NEXT_SETTING = re.compile(r"[,;]\s*(?=[A-Za-z][\w -]*=)")


class Rule(NamedTuple):
    line: int
    patterns: str
    valve: str
    value: object

    def matches(self, name: str) -> bool:
        return bool(globs(self.patterns).match(name))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw in enumerate(text.splitlines(), 1):
        if line := trimmed(raw.partition("#")[0]):
            yield number, line


def valve_name(typed: str) -> str:
    return re.sub(r"[\s-]+", "_", typed.strip().lower())


def with_value(valve: str, value: str) -> Valves | None:
    """None if the valve does not take it."""
    try:
        return Valves.model_validate({valve: value})
    except ValidationError:
        return None


def meant_setting(name: str, value: str) -> str:
    """The setting that a wrong one is nearest to, or nothing. A text is never quoted
    back, since it may be a key."""
    fields = {
        k: field for k, field in Valves.model_fields.items() if k not in SITE_WIDE
    }
    sharing = [valve for valve in fields if name in valve.split("_")]
    valve = next(iter(sharing), "") or nearest(name, fields, cutoff=0.7)
    if not valve and (switch := with_value("show_status", value)):
        # No valve has this name, so it was meant to switch the filter itself.
        is_on = switch.show_status != name.startswith(("dis", "skip", "bypass", "off"))
        return f"mode={'full' if is_on else 'off'}"
    kind = fields[valve].annotation if valve else None
    number = re.search(r"\d[\d.,]*[km]?", value.lower().replace(" ", ""))
    if kind is int and number and with_value(valve, number[0]):
        return f"{valve}={number[0]}"
    if choices := get_args(kind):
        choice = nearest(value, choices, cutoff=0.6)
        return f"{valve}={choice or '|'.join(choices)}"
    if kind is bool:
        return f"{valve}={value.lower() if with_value(valve, value) else 'on|off'}"
    return f"{valve}={'NUMBER' if kind in (int, float) else '…'}" if valve else ""


def setting_rule(line: int, patterns: str, setting: str) -> Rule | str:
    """The rule, or what is wrong."""
    typed, _, value = setting.partition("=")
    name, value = valve_name(typed), unquoted(value.rstrip(" \t,;"))
    if name in SITE_WIDE:
        return f"{name} cannot be set by model"
    if "=" in value and name != "summary_prompt":
        return "put a comma between settings, and each pattern on a line of its own"
    if name in Valves.model_fields and (valves := with_value(name, value)):
        rule = Rule(line, patterns, name, getattr(valves, name))
        return too_low(valves).get(name, rule)
    meant = meant_setting(name, value)
    return (
        f'write "{patterns}: {meant}"' if meant else f"there is no valve {name[:40]!r}"
    )


def settings_line(number: int, line: str) -> list[Rule | str]:
    # Model ids hold colons too, so it is the last one before the first setting.
    patterns = line.partition("=")[0].rpartition(":")[0]
    if not patterns.strip() or "=" not in line:
        return ["it is not like 'llama*: context_window=8k, mode=fit'"]
    settings = NEXT_SETTING.split(line[len(patterns) + 1 :])
    patterns = ", ".join(map(unquoted, patterns.split(",")))
    return [setting_rule(number, patterns, setting) for setting in settings]


@lru_cache(maxsize=8)
def read_rules(settings: str) -> tuple[list[Rule], list[str]]:
    """The rules in their order, and what is wrong with the other lines."""
    lines = numbered_lines(settings)
    read = [(n, found) for n, line in lines for found in settings_line(n, line)]
    wrong = [
        f"model_settings line {n}: {found}"
        for n, found in read
        if isinstance(found, str)
    ]
    return [found for _, found in read if isinstance(found, Rule)], wrong


def bad_lines(valves: Valves) -> list[str]:
    return read_rules(valves.model_settings)[1]


def unmatched(patterns: str, names: set[str]) -> Iterator[str]:
    for pattern in filter(None, map(trimmed, re.split("[\r\n,]", patterns))):
        if not any(map(globs(pattern).match, names)):
            yield f"{pattern[:60]!r} matches no model{nearest_hint(pattern, names)}"


def idle_patterns(valves: Valves, models: set[str]) -> Iterator[str]:
    """Those that can have no effect on any of these models."""
    rules, names = read_rules(valves.model_settings)[0], models | {API_CALLER}
    yield from (
        f"no_summary_models: {p}" for p in unmatched(valves.no_summary_models, models)
    )
    for rule in rules:
        problems = list(unmatched(rule.patterns, names))
        if rule.valve == "no_summary_models":
            problems += unmatched(str(rule.value), models)
        winners = {
            rules_for(valves, [n])[rule.valve].line for n in names if rule.matches(n)
        }
        if winners and rule.line not in winners:
            problems.append(
                f"line {min(winners)} sets {rule.valve} first; move this line above it"
            )
        yield from (f"model_settings line {rule.line}: {p}" for p in problems)


def rules_for(valves: Valves, names: list[str]) -> dict[str, Rule]:
    """For each valve, the first rule that matches one of a model's names."""
    rules = read_rules(valves.model_settings)[0]
    return {r.valve: r for r in reversed(rules) if any(map(r.matches, names))}


def valves_for(valves: Valves, names: list[str]) -> Valves:
    """`context_window` stays the site's: it is also the window of the summary model."""
    update = {valve: rule.value for valve, rule in rules_for(valves, names).items()}
    update.pop("context_window", None)
    return valves.model_copy(update=update)
