"""The checks that `doctor` draws from the filter's own report."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from .check import Check
from .probe import Answered, Failed, ModelReport, Report
from .waste import cache_check, clock_check

# Stands for the first of the models that a check is about.
MODEL = "<model>"
WINDOW_LINE = f"a model_settings line such as `{MODEL}: context_window=32k`"
FIXES = {
    "key_refused": "Correct the key of the summarizer's connection, or summary_api_key.",
    "proxy_failed": "Correct HTTP_PROXY and HTTPS_PROXY in Open WebUI's environment, or add "
    "the summarizer's host to NO_PROXY there.",
    "tls_failed": "Add the certificate to the trust store of the Open WebUI machine.",
    "unreachable": "Check that the address can be reached from the Open WebUI machine.",
    "timeout": "Pick a faster summary_model, or raise summary_timeout_seconds.",
    "cut_off": "Raise summary_max_tokens, or pick a model that thinks less.",
}
OTHER_FIX = "Check summary_model and its connection in Admin Settings > Connections."


def probe_checks(report: Report | None) -> Iterator[Check]:
    if report is None:
        detail = "the filter gave no readable answer to a test request"
        fix = (
            "Install this release if the code differs. Otherwise look in Open WebUI's "
            "log: another filter may have stopped the request."
        )
        yield Check("runs", False, detail, fix)
        return
    for judge in (window_check, tools_check, settings_check, clock_check, cache_check):
        yield from for_alike_models(report.models, judge)
    yield summarizer_check(report.summarizer)


def for_alike_models(
    models: dict[str, ModelReport], judge: Callable[[ModelReport], Check | None]
) -> Iterator[Check]:
    """Models with the same finding share a line."""
    alike = defaultdict(list)
    for name, model in models.items():
        if check := judge(model):
            alike[check].append(name)
    for check, names in alike.items():
        detail = f"{', '.join(names)}: {check.detail.replace(MODEL, names[0])}"
        yield replace(check, detail=detail, fix=check.fix.replace(MODEL, names[0]))


def window_check(model: ModelReport) -> Check:
    tokens = f"{model.tokens:,} tokens"
    if model.ollama and not model.known:
        detail = (
            f"the window is unknown ({tokens} assumed), and Ollama silently cuts what "
            "does not fit"
        )
        fix = f"Set num_ctx in the model's Advanced Params, or add {WINDOW_LINE}."
        return Check("window", False, detail, fix)
    if model.source == "assumed":
        return Check("window", True, f"{tokens} assumed; if wrong, add {WINDOW_LINE}")
    return Check("window", True, f"{tokens} from {model.source}")


def tools_check(model: ModelReport) -> Check | None:
    if not model.ollama or model.tool_tokens * 2 <= model.tokens:
        return None
    detail = f"tool specs take {model.tool_tokens:,} of {model.tokens:,} tokens"
    fix = (
        "Turn on Tool Search in Admin Settings > Interface (from Open WebUI 0.12), switch "
        "off Builtin Tools in the model's Capabilities, or raise num_ctx in its Advanced "
        "Params."
    )
    return Check("tools", False, detail, fix)


def settings_check(model: ModelReport) -> Check | None:
    pairs = [
        f"{valve}={value if isinstance(value, str) else json.dumps(value)}"
        for valve, value in sorted(model.settings.items())
    ]
    return Check("settings", True, ", ".join(pairs)) if pairs else None


def summarizer_check(trial: Answered | Failed | None) -> Check:
    if isinstance(trial, Failed):
        fix = FIXES.get(trial.reason, OTHER_FIX)
        return Check("summarizer", False, f"{trial.detail} [{trial.reason}]", fix)
    if isinstance(trial, Answered):
        detail = f"answered over {trial.route} in {trial.seconds:.1f} s"
        return Check("summarizer", True, detail)
    return Check("summarizer", True, "none set, so old turns are not summarized")
