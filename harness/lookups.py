"""Puts a price on forgetting: a model that cannot see what it must copy looks it up first.

A recorded step is *copying* if an argument that no model could invent (an id, a path, an
address, the text that an edit replaces) appeared earlier in the chat. It is *blind* if the
request no longer shows that value. This misses whatever a model had to know but did not
copy, so it understates the harm.
"""

import html
import json
import re
from functools import partial

from .provider import parts

# Names of the arguments that are copied: old_string, file_path, order_id, userIds.
COPIED_ARGUMENT = re.compile(
    r"(?i: ^old | file | path | url | number | (^|_)ids?$ ) | [a-z]I[Dd]s?$", re.VERBOSE
)
# Anything shorter could turn up in a request by chance.
SHORTEST_LINE, SHORTEST_ID = 12, 5
PAGE_CHARACTERS = 8000
# A user's message counts as shown if this much of its beginning is.
OPENING_CHARACTERS = 200


def strings_in(data, name=""):
    """Each string in decoded JSON, with the name of the nearest key above it."""
    if isinstance(data, str):
        return [(name, data)]
    if isinstance(data, list):
        return [pair for item in data for pair in strings_in(item, name)]
    if isinstance(data, dict):
        return [pair for key in data for pair in strings_in(data[key], key)]
    return []


def string_arguments(message):
    calls = message.get("tool_calls") or []
    return strings_in([json.loads(made["function"]["arguments"]) for made in calls])


def readable(*messages):
    """The text and the arguments of messages, free of JSON's escapes."""
    texts = []
    for message in messages:
        texts += [part.get("text", "") for part in parts(message)]
        texts += [value for _, value in string_arguments(message)]
    return "\n".join(texts)


def fragments(value):
    """What a model has to see in order to write the value.

    Text goes by its lines, because tools number and indent them. A path goes by its folder
    and name, because it may have been listed relative to another folder.
    """
    if len(value.split()) > 1:
        lines = (line.strip() for line in value.split("\n"))
        return [line for line in lines if len(line) >= SHORTEST_LINE]
    if len(value) < SHORTEST_ID:
        return []
    return ["/".join(value.split("/")[-2:])]


def copied(step, past):
    """Maps each fragment that the step copies to the latest text of `past` that has it."""

    def origin(fragment):
        return next((text for text in reversed(past) if fragment in text), None)

    origins = {}
    for name, value in string_arguments(step):
        if COPIED_ARGUMENT.search(name):
            found = {fragment: origin(fragment) for fragment in fragments(value)}
            # A value that is partly new is the model's own work.
            if None not in found.values():
                origins.update(found)
    return origins


def pages(origins):
    """A look-up's result: the text around each fragment that no earlier page has."""
    result = ""
    for fragment, text in origins.items():
        if fragment not in result:
            first = max(text.find(fragment) - PAGE_CHARACTERS // 2, 0)
            result += text[first:][: len(fragment) + PAGE_CHARACTERS] + "\n"
    return result


def words_lost(work, request):
    """The number of the user's messages that the request does not show."""

    def normalized(text):
        # A filter that quotes a message may escape it or wrap it anew.
        return " ".join(html.unescape(text).split())

    shown = normalized(readable(*request.messages))
    openings = (normalized(text)[:OPENING_CHARACTERS] for text, _ in work.turns)
    return sum(opening not in shown for opening in openings)


class CarefulModel:
    """Takes a workload's steps, and makes one extra call before each blind one."""

    def __init__(self, work, host):
        self.work, self.host = work, host
        self.past = []  # every text of the recording so far, hidden or not
        self.copying = self.blind = 0

    def script(self, question, steps):
        """One turn's script for the gateway."""
        self.past.append(question)
        return [partial(self.attempt, step) for step in steps]

    def attempt(self, step, request):
        origins = copied(step, self.past)
        if not origins:
            return self.take(step)
        self.copying += 1
        shown = readable(*request.messages)
        hidden = {key: text for key, text in origins.items() if key not in shown}
        if not hidden:
            return self.take(step)
        self.blind += 1
        self.host.gateway.script.appendleft(lambda request: self.take(step))
        return self.look_up(hidden)

    def take(self, step):
        self.past += map(readable, [step, *self.work.results_of(step)])
        return step

    def look_up(self, hidden):
        # Any of the chat's tools will do. One of its own would change the list of tools.
        made = self.work.add_call(min(self.work.tools), {}, pages(hidden))
        self.host.serve_last_result(self.work)
        return {"role": "assistant", "content": "", "tool_calls": [made]}
