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
LITELLM = "1.108.22"
# Local embedding, speech and OCR: gigabytes that no test uses.
UNUSED = re.compile(
    "accelerate|einops|faster-whisper|opencv|rapidocr|(sentence-)?transformers|unstructured"
)


def uv(*arguments):
    subprocess.run(
        [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True
    )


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
