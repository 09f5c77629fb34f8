"""The real programs around a host, each offline and on a loopback port of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import httpx

from . import installs
from .openwebui import Service, until


class Postgres(Service):
    def __init__(self):
        super().__init__()
        initdb = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb")
        )
        programs, data = Path(initdb).resolve().parent, self.folder / "data"
        # PostgreSQL refuses to run as root.
        owner = {"user": "postgres"} if os.geteuid() == 0 else {}
        if owner:
            shutil.chown(self.folder, "postgres")
        command = [
            initdb,
            "-A",
            "trust",
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--no-sync",
            data,
        ]
        subprocess.run(
            command, check=True, capture_output=True, cwd=self.folder, **owner
        )
        self.launch(
            [
                programs / "postgres",
                "-D",
                data,
                "-h",
                "127.0.0.1",
                "-p",
                self.port,
                "-k",
                "",
            ],
            **owner,
        )
        until(lambda: "ready to accept" in self.log.read_text())
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/postgres"
        self.psql = [
            programs / "psql",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            "postgres",
        ]

    def sql(self, query):
        return subprocess.check_output([*self.psql, "-Atc", query], text=True).split()

    def kill(self):
        self.process.send_signal(signal.SIGQUIT)  # which ends its children too
        self.process.wait()


class Redis(Service):
    def __init__(self):
        super().__init__()
        self.launch(
            ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        )
        self.url = f"redis://127.0.0.1:{self.port}/0"


class LiteLLM(Service):
    """`models` maps each name to the window that the proxy reports for it."""

    KEY = "sk-litellm-test-key"

    def __init__(self, upstream, models):
        super().__init__()
        listed = [
            {
                "model_name": name,
                "litellm_params": {
                    "model": f"anthropic/{name}",
                    "api_base": upstream,
                    "api_key": "k",
                },
                "model_info": {"max_input_tokens": window},
            }
            for name, window in models.items()
        ]
        config = self.folder / "config.yaml"
        config.write_text(
            json.dumps(
                {"model_list": listed, "general_settings": {"master_key": self.KEY}}
            )
        )
        # Without these it fetches each list from the internet when imported.
        lists = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS"
        lists += " BLOG_POSTS POLICY_TEMPLATES"
        env = {f"LITELLM_LOCAL_{name}": "True" for name in lists.split()} | {
            "HF_HUB_OFFLINE": "1"
        }
        self.launch(
            [
                installs.litellm(),
                "--config",
                config,
                "--host",
                "127.0.0.1",
                "--port",
                self.port,
            ],
            env,
        )


class OpenTerminal(Service):
    """Its commands run in `home`."""

    KEY = "terminal-test-key"

    def __init__(self):
        super().__init__()
        self.home = self.folder / "home"
        self.home.mkdir()
        address = "--host", "127.0.0.1", "--port", self.port
        options = *address, "--api-key", self.KEY, "--cwd", self.home
        self.launch(
            [installs.open_terminal(), "run", *options], {"HOME": str(self.home)}
        )


class Family(Service):
    """A server that starts processes of its own, which end with it."""

    def launch(self, command, env=None):
        return super().launch(command, env, start_new_session=True)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Ollama(Family):
    """With one tiny model, which is trained for 8,192 tokens and served with 4,096."""

    MODEL, TRAINED, SERVED = "smollm2:135m", 8192, 4096

    def __init__(self, served=SERVED):
        super().__init__()
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        program, recipe = installs.ollama(), self.folder / "Modelfile"
        recipe.write_text(f"FROM {installs.small_model()}\nPARAMETER num_thread 2\n")
        env = {
            "HOME": str(self.folder),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": str(served),
            "OLLAMA_DEBUG": "1",  # or it would not log that it has dropped messages
        }
        self.launch([program, "serve"], env)
        try:
            installs.run(program, "create", self.MODEL, "-f", recipe, env=env)
        except BaseException:
            self.kill()
            raise

    def loaded_windows(self):
        running = self.http.get("/api/ps").json()["models"]
        return [model["context_length"] for model in running]

    def unload(self):
        self.http.post("/api/generate", json={"model": self.MODEL, "keep_alive": 0})
        until(lambda: not self.loaded_windows())


class OpenClaw(Family):
    """An agent that can read the files in `workspace`, with `upstream` as its model."""

    MODEL, KEY = "openclaw/default", "openclaw-test-key"

    def __init__(self, upstream):
        super().__init__()
        self.workspace = self.folder / ".openclaw" / "workspace"
        self.workspace.mkdir(parents=True)
        config = self.workspace.with_name("openclaw.json")
        config.write_text(json.dumps(self.config(upstream)))
        switches = "OFFLINE", "NO_RESPAWN", "SKIP_CHANNELS"
        env = {f"OPENCLAW_{name}": "1" for name in switches}
        env |= {"HOME": str(self.folder), "PATH": installs.node_path()}
        self.launch([installs.openclaw(), "gateway"], env)

    def is_ready(self):
        return httpx.get(f"{self.url}/readyz", timeout=60, trust_env=False).is_success

    def config(self, upstream):
        """Everything that would reach outside, or act unasked, is off."""
        off = {"enabled": False}
        provider = {
            "baseUrl": upstream,
            "apiKey": "k",
            "api": "openai-completions",
            "models": [{"id": "chat", "name": "chat", "contextWindow": 128_000}],
        }
        agent = {
            "model": {"primary": "scripted/chat"},
            "skipBootstrap": True,
            "heartbeat": {"every": "0m"},
        }
        return {
            "gateway": {
                "mode": "local",
                "bind": "loopback",
                "port": self.port,
                "auth": {"mode": "token", "token": self.KEY},
                "controlUi": off,
                "http": {"endpoints": {"chatCompletions": {"enabled": True}}},
            },
            "update": {"checkOnStart": False},
            "telemetry": off,
            "discovery": {"mdns": {"mode": "off"}},
            "plugins": off,
            "cron": off,
            "memory": {"search": off},
            "tools": {"allow": ["read"]},
            "agents": {"defaults": agent},
            "models": {
                "mode": "replace",
                "catalogRefresh": off,
                "providers": {"scripted": provider},
            },
        }
