"""The filter with a summarizer that calls no model."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..plugin.chat.tokens import CL100K
from ..plugin.filter import Filter
from ..plugin.reply.replies import Replies
from ..plugin.reply.worker import Worker
from ..plugin.report import Skip
from ..plugin.routes.answers import Answer
from ..plugin.routes.route import GatewayQuirks, Question, Route
from ..plugin.settings.models import Model
from ..plugin.settings.valves import Valves
from ..plugin.settings.windows import window_of
from ..plugin.summary.jobs import Job, Jobs, Order
from ..plugin.summary.store import Store

ASKED_WORDS = re.compile(r"in at most (\d+) words")


@dataclass(frozen=True)
class EstimatedRoute(Route):
    """Writes a token for each word that is asked for, up to a quarter of what it reads."""

    name = "estimate"

    async def ask(self, question: Question, quirks: GatewayQuirks) -> Answer:
        read = CL100K.count(question.text)
        closing = question.user.rpartition("</transcript>")[2]
        written = min(int(ASKED_WORDS.findall(closing)[0]), read // 4)
        # It differs from the last one, as a real one would, so the cache is lost.
        text = f"Goal: {read}\nFindings:{' word' * written}"
        return Answer(text, "stop", read, written)


class EstimatedJobs(Jobs):
    def start(self, order: Order, due: int) -> Job | Skip:
        valves = order.plan.settings.valves

        async def route() -> Route:
            window = window_of(Model([valves.summary_model]), valves)
            return EstimatedRoute(valves.summary_model, window.tokens, {})

        return super().start(order._replace(route=route), due)


class EstimatingWorker(Worker):
    def __init__(self, valves: Callable[[], Valves]) -> None:
        super().__init__(valves)
        self.jobs = EstimatedJobs(Store())

    def spawn(self, work: object) -> None:
        """No summary is made ahead of time, since an estimate keeps nobody waiting."""


class EstimatingFilter(Filter):
    def __init__(self) -> None:
        super().__init__()
        self._replies = Replies(EstimatingWorker(lambda: self.valves))
