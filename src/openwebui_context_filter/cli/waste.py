"""Waste that the filter cannot mend. `doctor` notes each with its fix, and still passes."""

from collections.abc import Container

from .answers import ListedModel, TaskConfig
from .check import Check
from .probe import ModelReport
from .server import Server

UNCACHED = {
    "anthropic": (
        "Anthropic's OpenAI-compatible endpoint does not cache",
        "Reach Claude through LiteLLM or OpenRouter, which pass the cache marks on.",
    ),
    "responses": (
        "Open WebUI drops Claude's cache marks for the Responses API",
        "Set the connection's API Type to Chat Completions.",
    ),
}


def clock_check(model: ModelReport) -> Check | None:
    detail = (
        f"{model.clock} in the system prompt changes by the second, so each turn pays for "
        "the whole chat again"
    )
    fix = "Use {{CURRENT_DATE}} in the model's System Prompt, or leave the time out."
    return Check("clock", True, detail, fix) if model.clock else None


def cache_check(model: ModelReport) -> Check | None:
    if model.uncached not in UNCACHED:
        return None
    cause, fix = UNCACHED[model.uncached]
    return Check("cache", True, f"{cause}, so every request is paid in full", fix)


def tasks_check(
    server: Server, attached: list[ListedModel], listed: Container[str]
) -> Check | None:
    """The host calls no filter for these."""
    if not (config := server.find("/api/v1/tasks/config", TaskConfig)):
        return None
    own = [model.id for model in attached if config.model_for(model) not in listed]
    if not (own and config.tasks):
        return None
    detail = (
        f"{', '.join(own)}: the chat's own model also writes {', '.join(config.tasks)}, "
        "in unfiltered requests"
    )
    fix = (
        "In Admin Settings > Interface, pick a small Local and External Task Model, or "
        "switch these off."
    )
    return Check("tasks", True, detail, fix)
