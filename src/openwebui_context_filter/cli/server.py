"""An Open WebUI server's REST API, as its admin."""

import os
from typing import Any

import httpx

from ..plugin.messages import Message
from ..plugin.models import dig
from ..plugin.valves import trimmed
from .common import Problem

FUNCTION_ID = "context_filter"
FUNCTION = f"/api/v1/functions/id/{FUNCTION_ID}"


class Server:
    def __init__(self, url: str) -> None:
        self.url = url.strip().rstrip("/")
        key = trimmed(os.environ.get("OPENWEBUI_API_KEY", ""))
        if not key or not (key.isascii() and key.isprintable()):
            raise Problem(
                "Set OPENWEBUI_API_KEY to an admin's key (Settings > Account)."
            )
        if not self.url.lower().startswith(("http://", "https://")):
            raise Problem(
                f"The address {self.url!r} must start with http:// or https://."
            )
        self.http = httpx.Client(timeout=httpx.Timeout(120, connect=10))
        # The key is sent only once the address has answered as Open WebUI does.
        config = self.find("/api/config")
        if not (dig(config, "version") and dig(config, "features")):
            raise Problem(f"{self.url} answers, but it is not Open WebUI.")
        self.version = str(config["version"])
        self.http.headers["Authorization"] = f"Bearer {key}"
        # From 0.12 an API key may not ask whose it is, so this asks what it may read.
        if self.find("/api/v1/functions/") is None:
            raise Problem("Open WebUI refused the key in OPENWEBUI_API_KEY.")
        if self.find("/api/v1/functions/list") is None:
            raise Problem("The key in OPENWEBUI_API_KEY is not an admin's.")

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.http.request(method, self.url + path, **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Problem(
                f"No answer from {self.url} ({error or 'timed out'})."
            ) from None
        if response.has_redirect_location:
            raise Problem(
                f"{self.url} redirects to {response.headers['location']}; use that."
            )
        return response

    def find(self, path: str, **params: str) -> Any:
        """None for what is not there, which the server tells with 401 or 404."""
        response = self.send("GET", path, params=params)
        if response.is_server_error:
            raise Problem(f"{self.url} answered HTTP {response.status_code} to {path}.")
        try:
            return response.json() if response.is_success else None
        except ValueError:
            return None

    def post(self, path: str, body: object = None) -> None:
        response = self.send("POST", path, json=body)
        if response.is_error or response.text == "null":
            raise Problem(f"Open WebUI refused {path}: {response.text[:200]}")

    def models(self) -> dict[str, Message]:
        """Asking for the list also makes the server rebuild it."""
        return {
            model["id"]: model
            for model in (self.find("/api/models") or {}).get("data", [])
        }

    def valves(self) -> Message:
        return dict(self.find(f"{FUNCTION}/valves") or {})


def filters_of(model: Message) -> list[str]:
    return list(dig(model, "info.meta.filterIds") or [])
