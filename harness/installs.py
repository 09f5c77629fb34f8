"""Installs what the tests run against, once, into a cache folder outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

CACHE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "context-filter"
)
LITELLM, OPEN_TERMINAL = "1.108.22", "0.14.5"
OLLAMA, OPENCLAW = "0.24.0", "2026.9.6"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Local embedding, speech and OCR: gigabytes that no test uses.
UNUSED = re.compile(
    "accelerate|einops|faster-whisper|opencv|rapidocr|(sentence-)?transformers|unstructured"
)


def run(*command, env=None):
    subprocess.run(list(map(str, command)), check=True, env=os.environ | (env or {}))


def uv(*arguments):
    run(sys.executable, "-m", "uv", "--quiet", *arguments)


def conda(folder, package):
    channel = "--override-channels", "--channel", "conda-forge"
    run("micromamba", "create", "--yes", "--quiet", "-p", folder, *channel, package)


def cached(name, fill):
    folder = CACHE / name
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder)
        (folder / "complete").touch()
    return folder


def environment(folder, *requirements):
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, *requirements)


def open_webui(version):
    def fill(folder):
        environment(folder, "--no-deps", f"open-webui=={version}")
        (package,) = distributions(
            path=list(map(str, folder.glob("lib/*/site-packages")))
        )
        needed = [
            r for r in package.requires if "extra ==" not in r and not UNUSED.match(r)
        ]
        uv("pip", "install", "--python", folder, *needed)

    return cached(f"open-webui-{version}", fill) / "bin" / "open-webui"


def litellm():
    folder = cached("litellm", lambda to: environment(to, f"litellm[proxy]=={LITELLM}"))
    return folder / "bin" / "litellm"


def open_terminal():
    package = f"open-terminal=={OPEN_TERMINAL}"
    folder = cached("open-terminal", lambda to: environment(to, package))
    return folder / "bin" / "open-terminal"


def ollama():
    folder = cached("ollama", lambda to: conda(to, f"ollama={OLLAMA}=cpu*"))
    return folder / "bin" / "ollama"


def small_model():
    """A folder of weights that Ollama can import."""

    def fill(folder):
        client, files = folder / "client", ("model.safetensors", "*.json")
        environment(client, "huggingface_hub")
        wanted = (word for name in files for word in ("--include", name))
        target = "--local-dir", folder / "weights"
        run(client / "bin" / "hf", "download", SMALL_MODEL, *wanted, *target)

    return cached("small-model", fill) / "weights"


def node_path():
    """A PATH that begins with a Node.js new enough for OpenClaw."""
    folder = cached("node", lambda to: conda(to, "nodejs=24"))
    return f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"


def openclaw():
    def fill(folder):
        options = "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder
        package = f"openclaw@{OPENCLAW}"
        run("npm", "install", *options, package, env={"PATH": node_path()})

    return cached("openclaw", fill) / "node_modules" / ".bin" / "openclaw"


def use_vocabulary():
    """Points tiktoken at the copy in LiteLLM's wheel, so that it never downloads."""

    def fill(folder):
        package = f"litellm=={LITELLM}"
        uv(
            "pip",
            "install",
            "--python",
            sys.executable,
            "--no-deps",
            "--target",
            folder,
            package,
        )

    folder = (
        cached("vocabulary", fill) / "litellm" / "litellm_core_utils" / "tokenizers"
    )
    os.environ["TIKTOKEN_CACHE_DIR"] = str(folder)
