"""PostgreSQL, Redis and LiteLLM, each on a loopback port of its own."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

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
