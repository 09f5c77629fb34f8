"""How a reply's summaries reach their model, and whether they still may."""

from dataclasses import dataclass

from ..host.caller import Caller
from ..host.routing import route_for
from ..host.saved import saved_valves
from ..report import Skip
from ..routes.route import Route
from ..settings.settings import Settings
from ..settings.typed import globs
from .setup import valves_of
from .worker import Worker


@dataclass(frozen=True)
class Access:
    settings: Settings
    caller: Caller
    worker: Worker

    async def route(self) -> Route:
        return await route_for(
            self.caller, self.settings.valves, self.settings.model, self.worker.servers
        )

    async def ban(self) -> Skip | None:
        model = self.settings.model
        site = await saved_valves(self.caller, self.worker.valves())
        valves, problems = valves_of(site, model, self.caller)
        if problems:
            return Skip("bad_valves", cause=problems[0])
        if any(map(globs(valves.no_summary_models).match, model.names)):
            return Skip("no_summary_models")
        is_unchanged = valves.summary_model == self.settings.valves.summary_model
        return None if is_unchanged and valves.mode != "off" else Skip("withdrawn")
