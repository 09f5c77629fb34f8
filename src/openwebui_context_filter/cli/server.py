"""An Open WebUI server's REST API, as its admin."""

import os
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError

from ..plugin.settings.typed import trimmed
from .answers import (
    Config,
    Function,
    ListedFunction,
    ListedModel,
    ModelList,
    ModelRecord,
)
from .common import Problem

Shape = TypeVar("Shape")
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
        try:
            self.version = Config.model_validate(
                self.find("/api/config", object)
            ).version
        except ValidationError:
            raise Problem(f"{self.url} answers, but it is not Open WebUI.") from None
        self.http.headers["Authorization"] = f"Bearer {key}"
        # From 0.12 an API key may not ask whose it is, so this asks what it may read.
        if self.find("/api/v1/functions/", list) is None:
            raise Problem("Open WebUI refused the key in OPENWEBUI_API_KEY.")
        if self.find("/api/v1/functions/list", list) is None:
            raise Problem("The key in OPENWEBUI_API_KEY is not an admin's.")

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.http.request(method, self.url + path, **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Problem(
                f"No answer from {self.url} ({error or 'timed out'})."
            ) from None
        except ValueError:  # such as NaN in a record that is sent back
            raise Problem(
                f"Cannot write a valid request to {self.url}{path}."
            ) from None
        if response.has_redirect_location:
            raise Problem(
                f"{self.url} redirects to {response.headers['location']}; use that."
            )
        return response

    def read(self, response: httpx.Response, shape: type[Shape]) -> Shape:
        """The one place where an answer becomes a value."""
        path = response.url.path
        if response.is_error:
            raise Problem(f"{self.url} answered HTTP {response.status_code} to {path}.")
        try:
            return TypeAdapter(shape).validate_python(json_of(response))
        except ValidationError:
            raise Problem(
                f"{self.url} answered {path} with something that Open WebUI would not."
            ) from None

    def get(self, path: str, shape: type[Shape]) -> Shape:
        return self.read(self.send("GET", path), shape)

    def find(self, path: str, shape: type[Shape]) -> Shape | None:
        """None for what is not there, which the server tells with 401, 404 or its page."""
        response = self.send("GET", path)
        if response.is_client_error or (
            response.is_success and json_of(response) is None
        ):
            return None
        return self.read(response, shape)

    def post(self, path: str, body: object = None) -> None:
        response = self.send("POST", path, json=body)
        if response.is_error or json_of(response) is None:
            raise Problem(f"Open WebUI refused {path}: {response.text[:200]}")

    def function(self) -> Function | None:
        return self.find(FUNCTION, Function)

    def functions(self) -> list[ListedFunction]:
        return self.get("/api/v1/functions/", list[ListedFunction])

    def valves(self) -> dict[str, Any]:
        return self.get(f"{FUNCTION}/valves", dict[str, Any])

    def models(self) -> dict[str, ListedModel]:
        """Asking for the list also makes the server rebuild it."""
        return {model.id: model for model in self.get("/api/models", ModelList).data}

    def editable_record(self, model_id: str) -> ModelRecord | None:
        """None for a provider's model that has no settings yet.

        An admin who may only read a model gets its record with the parameters blanked,
        and is still allowed to save that over the real one.
        """
        response = self.send("GET", "/api/v1/models/model", params={"id": model_id})
        if response.status_code == httpx.codes.NOT_FOUND:
            return None
        if response.status_code not in (
            httpx.codes.UNAUTHORIZED,
            httpx.codes.FORBIDDEN,
        ):
            if (record := self.read(response, ModelRecord)).write_access:
                return record
        raise Problem(
            f"This admin may not edit the model {model_id!r}, so nothing was changed; "
            "ask its owner for write access, or use --global."
        )


def json_of(response: httpx.Response) -> Any:
    try:
        return response.json()
    except (ValueError, RecursionError):
        return None
