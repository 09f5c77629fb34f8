"""A real Open WebUI, offline and on loopback, driven as its own web page drives it."""

import contextlib
import json
import os
import socket
import sqlite3
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import httpx

from . import installs
from .plugin import FILE

NEWEST = "0.12.4"
WITH_REQUEST_HOOK = ("0.11.4", NEWEST)
# After a version, it names a host that puts documents in the system message.
SYSTEM_DOCUMENTS = "+system"
ADMIN = {"name": "Admin", "email": "admin@example.com", "password": "only-for-tests-1"}
GATEWAY_KEY = "sk-gateway-test-key"
FUNCTION = "/api/v1/functions/id/context_filter"
WATCHER = Path(__file__).with_name("watcher.py")
PIPE = Path(__file__).with_name("pipe.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=60, pause=0.05):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(pause)
    return value


class Service:
    """A server process with a port and a folder of its own."""

    def __init__(self):
        self.port, self.scratch = free_port(), tempfile.TemporaryDirectory(prefix="cf-")
        self.folder, self.url = Path(self.scratch.name), f"http://127.0.0.1:{self.port}"
        self.log = self.folder / "server.log"

    def launch(self, command, env=None, **options):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | (env or {}),
                cwd=self.folder,
                stdout=log,
                stderr=log,
                **options,
            )

        def listening():
            if self.process.poll() is not None:
                raise RuntimeError(
                    f"{command[0]} ended:\n{self.log.read_text()[-3000:]}"
                )
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        try:
            until(listening, 240)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.scratch.cleanup()


class Host(Service):
    def __init__(self, version, gateway, **env):
        super().__init__()
        self.version, self.gateway = version, gateway
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.env = {
            "DATA_DIR": str(self.folder),
            "WEBUI_SECRET_KEY": "only-for-tests-" * 3,
            "OFFLINE_MODE": "true",
            "HF_HUB_OFFLINE": "1",
            "ANONYMIZED_TELEMETRY": "false",
            "ENABLE_VERSION_UPDATE_CHECK": "false",
            "ENABLE_OLLAMA_API": "false",
            "OPENAI_API_BASE_URL": gateway.url,
            "OPENAI_API_KEY": GATEWAY_KEY,
            "RAG_EMBEDDING_ENGINE": "openai",
            "RAG_OPENAI_API_BASE_URL": gateway.url,
            "BYPASS_EMBEDDING_AND_RETRIEVAL": "true",
            "RAG_EMBEDDING_BATCH_SIZE": "100",
            "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",
            # The gateway is the search engine, and serves the pages.
            "ENABLE_WEB_SEARCH": "true",
            "WEB_SEARCH_ENGINE": "external",
            "WEB_SEARCH_RESULT_COUNT": "10",
            "EXTERNAL_WEB_SEARCH_URL": f"{gateway.root}/search",
            "EXTERNAL_WEB_SEARCH_API_KEY": GATEWAY_KEY,
            "ENABLE_LOCAL_WEB_FETCH": "true",
            "ENABLE_RAG_LOCAL_WEB_FETCH": "true",
            # A chat in the browser would ask the scripted model for these.
            "ENABLE_TITLE_GENERATION": "false",
            "ENABLE_TAGS_GENERATION": "false",
            "ENABLE_FOLLOW_UP_GENERATION": "false",
            "CHAT_RESPONSE_MAX_TOOL_CALL_RETRIES": "1000",
            "ENABLE_API_KEYS": "true",
            # With its 5 s, the host locks itself out under fifty chats, with no filter too.
            "DATABASE_SQLITE_PRAGMA_BUSY_TIMEOUT": "120000",
            "ENABLE_TOOL_PERMISSIONS": "true",
        } | env
        self.start()
        signed_in = self.http.post("/api/v1/auths/signin", json=ADMIN)
        account = (
            signed_in.json()
            if signed_in.is_success
            else self.post("/api/v1/auths/signup", ADMIN)
        )
        self.token = account["token"]
        self.http.headers["Authorization"] = f"Bearer {self.token}"

    def start(self):
        program, self.watched = installs.open_webui(self.version), False
        self.launch(
            [program, "serve", "--host", "127.0.0.1", "--port", self.port], self.env
        )

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, body=None):
        response = self.http.post(path, json=body)
        assert (
            response.is_success
        ), f"{path}: {response.status_code} {response.text[:300]}"
        return response.json()

    def settle(self):
        """Waits until no reply is running and no summary is due or being made."""
        if not self.watched:
            self.add_tool("watcher", WATCHER.read_text(encoding="utf-8"))
            self.http.delete("/api/v1/tools/id/watcher/delete")
            self.watched = True
        until(lambda: not self.get("/harness/pending"), 120)

    def add_tool(self, name, source):
        form = {"id": name, "name": name, "content": source, "meta": {}}
        self.post("/api/v1/tools/create", form)

    def add_function(self, source=None, name="context_filter"):
        """Created, switched on and attached to every model."""
        form = {
            "id": name,
            "name": name,
            "content": source or FILE.read_text(encoding="utf-8"),
        }
        self.post("/api/v1/functions/create", form | {"meta": {"description": name}})
        for switch in ("toggle", "toggle/global"):
            self.post(f"/api/v1/functions/id/{name}/{switch}")

    def add_pipe(self, name="piped"):
        """A model that streams the gateway's answers."""
        source = PIPE.read_text(encoding="utf-8")
        self.add_function(source.replace("GATEWAY_URL", self.gateway.url), name)
        self.get("/api/models?refresh=true")

    def upload(self, name, content, kind="text/plain"):
        """The file as a message refers to it, in full-context mode."""
        response = self.http.post(
            "/api/v1/files/?process_in_background=false",
            files={"file": (name, content, kind)},
        )
        key = response.raise_for_status().json()["id"]
        file = {"type": "file", "id": key, "url": key, "name": name}
        return file | {"content_type": kind, "context": "full"}

    @contextlib.contextmanager
    def configured(self, path, update=None, **changes):
        """Other admin settings, for the length of a `with` block."""
        config = self.get(path)
        self.post(update or path, config | changes)
        try:
            yield
        finally:
            self.post(update or path, config)

    def set_valves(self, **valves):
        self.post(f"{FUNCTION}/valves/update", valves)

    def set_model(self, name, base=None, builtin_tools=False, **params):
        meta = {"capabilities": {"builtin_tools": builtin_tools, "usage": True}}
        params = {"function_calling": "native"} | params
        form = {
            "id": name,
            "name": name,
            "base_model_id": base,
            "meta": meta,
            "params": params,
        }
        exists = self.http.get("/api/v1/models/model", params={"id": name}).is_success
        path = "/api/v1/models/" + ("model/update" if exists else "create")
        self.post(path, form | {"access_grants": []})
        self.get("/api/models?refresh=true")

    def set_connections(self, *others):
        """The gateway, then each (url, key, options)."""
        urls, keys, options = zip((self.gateway.url, GATEWAY_KEY, {}), *others)
        config = {"OPENAI_API_BASE_URLS": urls, "OPENAI_API_KEYS": keys}
        config |= {
            "ENABLE_OPENAI_API": True,
            "OPENAI_API_CONFIGS": dict(enumerate(options)),
        }
        self.post("/openai/config/update", config)
        self.get("/api/models?refresh=true")

    def set_tools(self, work):
        """Each of the workload's tools returns the result that its argument `n` names."""
        for n, result in enumerate(work.results):
            (self.folder / f"{n}.result").write_bytes(result.encode(errors="replace"))
        source = "from pathlib import Path\nclass Tools:\n"
        for name in sorted(work.tools or ["idle"]):
            source += (
                f'    def {name}(self, n: int) -> str:\n        """Runs {name}."""\n'
            )
            source += f"        file = Path('{self.folder}', f'{{n}}.result')\n"
            source += "        return file.read_bytes().decode()\n"
        self.http.delete("/api/v1/tools/id/work/delete")
        self.add_tool("work", source)

    def database(self):
        return contextlib.closing(sqlite3.connect(self.folder / "webui.db", timeout=30))

    def rows(self, chat):
        """The chat's stored summaries, as (turns, text)."""
        query = "SELECT turns, text FROM context_filter_summaries WHERE chat_id = ? AND turns > 0"
        with self.database() as db, contextlib.suppress(sqlite3.OperationalError):
            return sorted(db.execute(query, [chat.id]))
        return []

    def covered(self, chat):
        """How many turns each of them covers."""
        return [turns for turns, _ in self.rows(chat)]


class Chat:
    """A saved chat. To branch, set `tip` to the id of an earlier reply."""

    def __init__(self, host, model="chat", history=()):
        self.host, self.model, self.id, self.tip = host, model, None, None
        self.uploads, self.unsent = [], []
        saved = {}
        for message in history:
            key = str(uuid.uuid4())
            saved[key] = {
                "id": key,
                "parentId": self.tip,
                "childrenIds": [],
                "done": True,
            } | message
            if self.tip:
                saved[self.tip]["childrenIds"].append(key)
            self.tip = key
        if saved:
            chat = {
                "title": "Earlier chat",
                "history": {"currentId": self.tip, "messages": saved},
            }
            self.id = host.post("/api/v1/chats/new", {"chat": chat})["id"]

    def attach(self, name, text):
        """Uploads a file for the next message. Its text comes with each later one too."""
        file = self.host.upload(name, text)
        self.uploads.append(file)
        self.unsent.append(file)
        return file

    def start(self, text, files=(), **extra):
        files, self.unsent = [*files, *self.unsent], []
        parent, asked, self.tip = self.tip, str(uuid.uuid4()), str(uuid.uuid4())
        question = {
            "id": asked,
            "parentId": parent,
            "childrenIds": [self.tip],
            "role": "user",
        }
        question |= {"content": text} | ({"files": files} if files else {})
        self.body = {
            "model": self.model,
            "stream": True,
            "messages": [],
            "tool_ids": ["work"],
        }
        self.body |= {
            "session_id": "s",
            "id": self.tip,
            "parent_id": parent,
            "user_message": question,
        }
        self.body |= {"files": self.uploads} if self.uploads else {}
        self.submit(**extra)

    def submit(self, **extra):
        known = {"chat_id": self.id} if self.id else {}
        self.id = self.host.post("/api/chat/completions", self.body | known | extra)[
            "chat_id"
        ]

    def tasks(self):
        return self.host.get(f"/api/tasks/chat/{self.id}")["task_ids"]

    def wait(self, pause=0.05):
        until(lambda: not self.tasks(), 900, pause)

    def send(self, text, **extra):
        """Returns the last request that a chat model got."""
        self.start(text, **extra)
        self.wait()
        return self.host.gateway.chats[-1]

    def stop(self):
        self.host.post(f"/api/tasks/stop/{self.tasks()[0]}")
        self.wait()

    def resolve(self, call_id, action, **extra):
        """Answers a call that waits for the user, and lets the reply go on."""
        path = f"/api/v1/chats/{self.id}/messages/{self.tip}/resolve"
        self.host.post(path, {"call_id": call_id, "action": action} | extra)
        self.wait()

    def saved(self):
        """The messages of all branches, by id."""
        return self.host.get(f"/api/v1/chats/{self.id}")["chat"]["history"]["messages"]

    def id_of(self, text):
        """Of the one message that starts with this."""
        saved = self.saved().items()
        (key,) = (key for key, each in saved if each["content"].startswith(text))
        return key

    def delete(self, message_id):
        """A question goes with its reply."""
        path = f"/api/v1/chats/{self.id}/messages/{message_id}"
        self.host.http.delete(path).raise_for_status()

    def reply(self):
        return self.saved()[self.tip]

    def statuses(self):
        """The host's own have an `action`, which stands here for their words."""
        history = self.reply().get("statusHistory", [])
        return [status.get("description") or status["action"] for status in history]

    def answer(self):
        return json.dumps({key: self.reply().get(key) for key in ("content", "output")})
