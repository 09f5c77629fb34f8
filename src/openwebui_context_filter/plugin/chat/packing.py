"""A result without what carries no meaning for a model. Every value stays."""

import json
import re
from dataclasses import replace

from .calls import RECALL_TOOL, Call
from .identity import ref_of
from .messages import DATA_URL, with_text

HOSTS_INDENT = '{\n  "'
# A certificate, a token or a small file is shorter, and a model may have to copy it.
LEAST_BASE64 = 4000
BASE64_RUN = re.compile(
    r"(?:[A-Za-z0-9+/]{60,}+(?:\\r|\r)?+(?:\\n|\n)?+)++[A-Za-z0-9+/]*+=*+"
)
BASE64_SIGN = re.compile(r"[A-Za-z0-9+/\\\r\n]{100}")
BASE64_KINDS = ("[g-z]", "[G-Z]", r"\d")
FILE_KEY = re.compile(r"(?:file|path)(?:_?name)?s?$", re.IGNORECASE)


def blobs_in(text: str) -> list[str]:
    """Long runs of base64. Genes and hex lack one kind of its letters."""
    spots = range(0, len(text), LEAST_BASE64 // 2) if len(text) > LEAST_BASE64 else ()
    if not any(BASE64_SIGN.match(text, spot) for spot in spots):
        return []
    runs = BASE64_RUN.findall(DATA_URL.sub("", text))
    long = (run for run in runs if len(run) >= LEAST_BASE64)
    return [run for run in long if all(re.search(kind, run) for kind in BASE64_KINDS)]


def is_file_text(call: Call) -> bool:
    """An edit must quote a file as it is. A result about a file names it."""
    files = (v for key, v in call.inputs if FILE_KEY.search(key) and "." in v)
    names_json = any(re.search(r"\.\w*json\b", value) for _, value in call.inputs)
    return names_json or any(
        file.rpartition("/")[2] not in call.result for file in files
    )


def without_indentation(call: Call) -> str:
    text = call.result
    if not (text.startswith(HOSTS_INDENT) and text.endswith("}")) or is_file_text(call):
        return text
    dense = json.dumps(call.returned, ensure_ascii=False, separators=(",", ":"))
    is_same = dense.replace(" ", "") == text.replace(" ", "").replace("\n", "")
    return dense if is_same else text


def packed(call: Call, has_recall: bool) -> Call:
    """Its `result` stays as it came, for notes and for recall."""

    def marker(what: str, blob: str) -> str:
        return f"[{what} left out{f' ref={ref_of(blob)}' if has_recall else ''}]"

    if not call.answer or call.name == RECALL_TOOL:
        return call
    text = DATA_URL.sub(lambda url: marker("Image", url[0]), without_indentation(call))
    for blob in blobs_in(text):
        text = text.replace(blob, marker(f"{len(blob)} characters of base64", blob))
    if text == call.result:
        return call
    return replace(call, answer=with_text(call.answer, text))
