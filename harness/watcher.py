"""Loaded into a test host as a tool. It adds a route that lists the work still going on."""

import asyncio

from open_webui.main import app
from open_webui.tasks import tasks as replies


async def pending():
    """The host's replies, and the tasks that functions started, bar the endless sweep. A
    reply leaves the host's list before its task ends, and its last status is written by a
    task that begins only then."""
    await asyncio.sleep(0)  # for the callbacks of a task that has just ended
    tasks = asyncio.all_tasks()
    frames = [frame for task in tasks for frame in task.get_stack(limit=1)]
    started = [
        frame.f_code.co_name
        for frame in frames
        if frame.f_globals.get("__name__", "").startswith("function_")
        or frame.f_code.co_name == "process_chat"
    ]
    return [*replies, *(name for name in started if name != "sweep_while_loaded")]


app.get("/harness/pending")(pending)
app.router.routes.insert(0, app.router.routes.pop())  # ahead of the page's catch-all


class Tools:
    pass
