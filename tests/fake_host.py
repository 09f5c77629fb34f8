"""As much of Open WebUI as the filter touches, in each version's own way.

A test file gets these fixtures with `pytest_plugins = ["tests.fake_host"]`. Since it may
have imported this module first: PYTEST_DONT_REWRITE
"""

import asyncio
import contextlib
import copy
import itertools
import json
import logging
import sqlite3
import sys
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import sqlalchemy

from harness.provider import refusal
from tests.chats import COUNTS, TOOLS, reply, settled, user

HOSTS = ["0.9.1", "0.11.0", "0.11.4", "0.12.4"]
WITH_REQUEST_HOOK, INLET_ONLY = HOSTS[2:], HOSTS[:2]
USER = {"id": "user-1", "role": "user", "name": "Ada"}
ADMIN = {"id": "admin-1", "role": "admin", "name": "Root"}
CONNECTION_KEY = "sk-connection-key"
TEMPLATE = (
    'Cite as [id], such as <source id="1">.\n\n<context>\n{{CONTEXT}}\n</context>\n'
)
HOSTS_OWN_PARAMS = ("system", "function_calling", "stream_response", "custom_params")


def openai_params(params, body):
    given = params | (params.get("custom_params") or {})
    return body | {k: v for k, v in given.items() if k not in HOSTS_OWN_PARAMS}


def ollama_params(params, body):
    options = openai_params(params, {})
    at_root = [key for key in ("format", "keep_alive", "think") if key in options]
    return body | {key: options.pop(key) for key in at_root} | {"options": options}


async def headers_and_cookies(request, url, key, config, metadata, user):
    by_session = config.get("auth_type") == "session"
    token = "session-token" if by_session else key
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    for name, template in (config.get("headers") or {}).items():
        headers[name] = template.replace("{{USER_NAME}}", user.name)
    return headers, request.cookies if by_session else {}


def path_to(messages, message_id):
    path = []
    while message := messages.get(message_id):
        path.insert(0, message)
        message_id = message["parentId"]
    return path


def replayed(messages):
    """The host keeps a reply's calls in `output`. Here that holds finished messages."""
    plain = ([{"role": m["role"], "content": m["content"]}] for m in messages)
    outputs = (m.get("output") or said for m, said in zip(messages, plain))
    return copy.deepcopy([message for output in outputs for message in output])


def log_failure(error):
    logging.getLogger("open_webui.main").error(
        "Error processing chat payload: %s", error
    )


def process_filter_function(error):
    """Named as the host's is, which logs what a later filter raises."""
    try:
        raise ValueError(error)
    except ValueError:
        logging.getLogger("open_webui.utils.filter").exception(
            "Error in request filter"
        )


def awaitable(function):
    async def call(*arguments):
        return function(*arguments)

    return call


class Request:
    cookies = {"token": "cookie-token"}

    def __init__(self, scope):
        self.scope, self.app = scope, scope["app"]
        self.url = SimpleNamespace(netloc=scope["address"])


@dataclass
class Seen:
    """What one reply showed: the provider its `bodies`, and the user its `events`."""

    worker: object
    metadata: dict
    bodies: list = field(default_factory=list)
    events: list = field(default_factory=list)

    async def emit(self, event):
        self.events.append(event)

    @property
    def body(self):
        return self.bodies[-1]

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def statuses(self):
        return [e["data"]["description"] for e in self.events if e["type"] == "status"]


class FakeHost:
    """`worker` is the instance of the filter that serves the next request."""

    def __init__(self, cf, version, database, gateway, valves):
        self.cf, self.version, self.valves = cf, version, valves
        self.numbers = tuple(map(int, version.split(".")))
        self.is_active, self.chats, self.pipes = True, {}, {}
        self.models, self.params, self.address = {}, {}, "localhost"
        self.config = {
            "openai.enable": True,
            "openai.api_base_urls": [gateway.url],
            "openai.api_keys": [CONNECTION_KEY],
            "openai.api_configs": {"0": {}},
            "ollama.enable": True,
            "ollama.base_urls": [],
            "ollama.api_configs": {},
            "models.default_params": {},
            "rag.template": TEMPLATE,
        }
        self.engine = sqlalchemy.create_engine(f"sqlite:///{database}?timeout=60")
        self.is_locked = False
        sqlalchemy.event.listen(
            self.engine, "before_cursor_execute", self.before_statement
        )
        self.db = sqlite3.connect(database, timeout=60, isolation_level=None)
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("CREATE TABLE chat (id)")
        for name in ("chat", "summarizer"):
            self.add_model(name)
        self.restart()

    def restart(self):
        self.worker = self.cf.Filter()

    def add_model(self, name, params=None, **entry):
        self.models[name] = {"id": name, "owned_by": "openai", "urlIdx": 0} | entry
        self.params[name] = params

    def add_pipe(self, pipe, name="piped.model", **module):
        self.models[name] = {"id": name, "owned_by": "openai", "pipe": {"type": "pipe"}}
        self.pipes[name.partition(".")[0]] = SimpleNamespace(pipe=pipe, **module)

    def chat(self, history=(), chat_id=None, owner=USER):
        return SavedChat(self, chat_id or f"chat-{len(self.chats) + 1}", owner, history)

    def rows(self, columns="chat_id, turns"):
        query = f"SELECT {columns} FROM context_filter_summaries"
        return sorted(self.db.execute(query).fetchall())

    @contextlib.contextmanager
    def locked(self):
        """Every statement fails, as it does once SQLite has waited in vain."""
        self.is_locked = True
        yield
        self.is_locked = False

    def before_statement(self, *_):
        if self.is_locked:
            raise sqlite3.OperationalError("database is locked")

    def model_row(self, name):
        params = self.params.get(name)
        dump = SimpleNamespace(model_dump=lambda: copy.deepcopy(params))
        return SimpleNamespace(params=dump) if params else None

    async def add_file_context(self, messages, chat_id, user):
        """By position, as the host does up to 0.11.4."""
        saved = self.chats[chat_id].path if chat_id in self.chats else []
        questions = ([m for m in ms if m["role"] == "user"] for ms in (messages, saved))
        for message, stored in zip(*questions):
            for name in stored.get("files", []):
                tags = f'<attached_files>\n<file url="{name}"/>\n</attached_files>\n\n'
                is_text = isinstance(content := message["content"], str)
                head = tags if is_text else [{"type": "text", "text": tags}]
                message["content"] = head + content

    def modules(self):
        def table(**methods):
            return SimpleNamespace(**{k: awaitable(v) for k, v in methods.items()})

        chats = table(
            get_messages_map_by_chat_id=lambda chat: self.chats[chat].messages,
            get_message_by_id_and_message_id=lambda chat, message: (
                self.chats[chat].messages[message] if chat in self.chats else None
            ),
        )
        functions = table(
            get_function_by_id=lambda _: SimpleNamespace(is_active=self.is_active),
            get_function_valves_by_id=lambda _: self.valves,
            update_function_valves_by_id=lambda _, new: setattr(self, "valves", new),
            get_user_valves_by_id_and_user_id=lambda *_: {},
        )
        modules = {
            "env": {
                "VERSION": self.version,
                "DATABASE_SCHEMA": None,
                "AIOHTTP_CLIENT_SESSION_SSL": True,
            },
            "internal.db": {"engine": self.engine},
            "models.chats": {"Chats": chats},
            "models.functions": {"Functions": functions},
            "models.models": {"Models": table(get_model_by_id=self.model_row)},
            "models.users": {
                "UserModel": SimpleNamespace(model_construct=SimpleNamespace)
            },
            "functions": {
                "get_function_module_by_id": awaitable(lambda _, key: self.pipes[key])
            },
            "routers.openai": {"get_headers_and_cookies": headers_and_cookies},
            "utils.misc": {"get_message_list": path_to},
            "utils.middleware": {
                "process_messages_with_output": replayed,
                "add_file_context": self.add_file_context,
            },
            "utils.payload": {
                "apply_model_params_to_body_openai": openai_params,
                "apply_model_params_to_body_ollama": ollama_params,
            },
        }
        if self.numbers >= (0, 10):
            modules["models.config"] = {"Config": table(get=self.config.get)}
        return {f"open_webui.{k}": SimpleNamespace(**v) for k, v in modules.items()}

    def request(self, metadata):
        state = SimpleNamespace(MODELS=self.models)
        if self.numbers < (0, 10):
            renamed = {
                "openai.enable": "ENABLE_OPENAI_API",
                "ollama.enable": "ENABLE_OLLAMA_API",
                "models.default_params": "DEFAULT_MODEL_PARAMS",
            }
            state.config = SimpleNamespace()
            for key, value in self.config.items():
                name = renamed.get(key) or key.replace(".", "_").upper()
                setattr(state.config, name, value)
        app = SimpleNamespace(state=state)
        return Request(
            {"app": app, "address": self.address, "state": {"metadata": metadata}}
        )

    async def hooks(self, seen, body, sender, rounds, finish):
        """`finish` saves the reply, and gives it unless it has failed."""
        worker, metadata = seen.worker, seen.metadata
        who = {"__user__": sender, "__metadata__": metadata}
        given = who | {
            "__model__": self.models[body["model"]],
            "__request__": self.request(metadata),
            "__event_emitter__": seen.emit,
            "__id__": "context_filter",
        }

        async def hook(name, body, arguments):
            worker.valves = worker.Valves(**self.valves)
            return await getattr(worker, name)(body, **arguments)

        async def send(body):
            if self.numbers >= (0, 11, 2):
                body = await hook("request", body, given)
            assert refusal(body["messages"]) is None
            seen.bodies.append(body)
            return body

        body = await hook("inlet", body, given)
        is_native = metadata["params"]["function_calling"] == "native"
        if is_native and metadata.get("session_id"):
            if self.numbers < (0, 12):
                await self.add_file_context(
                    body["messages"], metadata["chat_id"], sender
                )
            body, metadata["tools"] = body | {"tools": TOOLS[:]}, {"read_file": {}}
        base = await send(body)
        for loop in itertools.accumulate(rounds):
            await send(base | {"messages": base["messages"] + loop})
        if said := finish():
            await hook("outlet", {"messages": [said]}, who)

    def start(
        self,
        messages,
        metadata,
        finish,
        sender,
        model="chat",
        rounds=(),
        native=True,
        **body,
    ):
        """One reply in a task of its own, which Stop would cancel."""
        without_native = "legacy" if self.numbers >= (0, 10) else "default"
        params = {"function_calling": "native" if native else without_native}
        seen = Seen(self.worker, metadata | {"params": params})
        body = {"model": model, "stream": True, "messages": messages} | body
        return seen, asyncio.create_task(self.hooks(seen, body, sender, rounds, finish))

    async def completed(self, seen, task):
        await task
        await settled(seen.worker)
        return seen

    async def api(
        self, messages, sender=USER, answer="Done.", chat_id="", error=None, **options
    ):
        """A caller who sends the history, and has no saved chat."""
        has_outlet = self.numbers >= (0, 10)
        started = self.start(
            copy.deepcopy(messages),
            {"chat_id": chat_id},
            lambda: log_failure(error) if error else has_outlet and reply(answer),
            sender,
            **options,
        )
        return await self.completed(*started)

    async def probe(self, *models, sender=ADMIN):
        """The report that `doctor` gets, or None if the request goes on as a chat."""
        try:
            await self.api([user()], sender, context_filter_probe=list(models))
        except self.cf.ProbeReport as report:
            return json.loads(str(report))["context_filter_probe"]
        return None

    async def window(self, model="chat"):
        found = (await self.probe(model))["models"][model]
        return found["tokens"], found["source"]


class SavedChat:
    """A tree of messages. The next one goes under `current`."""

    def __init__(self, host, chat_id, owner, history):
        self.host, self.id, self.owner = host, chat_id, owner
        self.messages, self.current, self.numbers = {}, None, itertools.count()
        host.chats[chat_id] = self
        host.db.execute("INSERT INTO chat VALUES (?)", [chat_id])
        self.add(*history)

    @property
    def path(self):
        return path_to(self.messages, self.current)

    def add(self, *messages):
        for message in messages:
            parent, self.current = self.current, f"m{next(self.numbers)}"
            self.messages[self.current] = message | {
                "id": self.current,
                "parentId": parent,
            }

    def go_back(self, messages):
        for _ in range(messages):
            self.current = self.messages[self.current]["parentId"]

    def delete_turn(self, number):
        question, answer = self.path[2 * number : 2 * number + 2]
        del self.messages[question["id"]], self.messages[answer["id"]]
        for message in self.messages.values():
            if message["parentId"] == answer["id"]:
                message["parentId"] = question["parentId"]

    def delete(self):
        del self.host.chats[self.id]
        self.host.db.execute("DELETE FROM chat WHERE id = ?", [self.id])

    def start(
        self,
        answer="Done.",
        error=None,
        logged=True,
        by_filter=False,
        usage=None,
        **options,
    ):
        """Begins a reply to the current message. An error that is not `logged` is one of a
        later round, or one that the user wrote into the chat."""
        history, question = replayed(self.path), self.path[-1]
        self.add(reply(""))
        saved = self.messages[self.current]
        metadata = {
            "chat_id": self.id,
            "message_id": saved["id"],
            "session_id": "socket",
            "user_message": question,
        }

        def finish():
            if error:
                saved["error"] = {"content": error}
                if by_filter:
                    process_filter_function(error)
                if logged:
                    log_failure(error)
                return None
            loop = itertools.chain(*options.get("rounds", ()))
            saved.update(content=answer, output=[*loop, reply(answer)])
            return reply(answer, usage=usage)

        return self.host.start(history, metadata, finish, self.owner, **options)

    async def ask(self, question="Go on.", files=(), **options):
        self.add(user(question) | {"files": files})
        return await self.host.completed(*self.start(**options))

    async def regenerate(self, **options):
        self.go_back(1)
        return await self.host.completed(*self.start(**options))


class Clock:
    """Stands in for the filter's `time` module, so that a test can skip ahead."""

    def __init__(self):
        self.skipped = 0.0
        # Half past, so that no test runs across the hour at which limits are forgotten.
        self.offset = 1800 - time.time() % 3600

    def skip(self, seconds):
        self.skipped += seconds

    def time(self):
        return time.time() + self.offset + self.skipped

    def monotonic(self):
        return time.monotonic() + self.skipped


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def clock(cf, monkeypatch):
    monkeypatch.setattr(cf, "time", clock := Clock())
    return clock


@pytest.fixture
def fake_host(cf, make, gateway, clock, tmp_path, monkeypatch, caplog):
    """Starts a host with the given valves. `make` fails a test that hides an error."""
    caplog.set_level(logging.INFO, "context_filter")
    # So that a busy machine is not taken for a locked database or a dead server.
    monkeypatch.setattr(cf, "DATABASE_SECONDS", 60)
    monkeypatch.setattr(cf, "ASK_SECONDS", 60)
    hosts = []

    def start(version=HOSTS[-1], counts=COUNTS, **valves):
        database = tmp_path / f"webui-{len(hosts)}.db"
        hosts.append(host := FakeHost(cf, version, database, gateway, counts | valves))
        for name, module in host.modules().items():
            monkeypatch.setitem(sys.modules, name, module)
        return host

    yield start
    for host in hosts:
        host.db.close()
        host.engine.dispose()
