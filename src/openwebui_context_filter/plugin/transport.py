"""One HTTP request to a gateway, over the route that the host's own requests take."""

import asyncio
import re
import ssl
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from functools import cache

import httpx

from .messages import Message
from .report import Fallback

MOST_ANSWER_BYTES = 16_000_000


@dataclass
class Endpoint:
    """The key is in `headers`, which go to `url` alone: redirects are not followed."""

    url: str = field(repr=False)
    model: str
    protocol: str
    window: int
    headers: dict[str, str] = field(repr=False)
    verify: ssl.SSLContext | bool = True
    options: Message = field(default_factory=dict)


def is_azure(config: Message) -> bool:
    return bool(config.get("azure")) or config.get("provider") == "azure"


def route(base: str, model: str, config: Message) -> tuple[str, str]:
    """The address and protocol of a call on an OpenAI-style connection."""
    responses = config.get("api_type") == "responses"
    path = "responses" if responses else "chat/completions"
    if is_azure(config) and not re.search("/openai/v1(/|$)", base):
        deployment = urllib.parse.quote(model, safe="")
        version = config.get("api_version") or "2023-03-15-preview"
        path = f"openai/deployments/{deployment}/{path}?api-version={version}"
    return f"{base}/{path}", "responses" if responses else "chat_completions"


@cache
def system_trust() -> ssl.SSLContext:
    """The host trusts the system's certificates, where httpx would take certifi's."""
    return ssl.create_default_context()


def proxy_for(url: httpx.URL) -> str | None:
    """By the rules of aiohttp, the host's client: httpx would obey ALL_PROXY too, and
    reads NO_PROXY in another way."""
    proxy = urllib.request.getproxies().get(url.scheme, "")
    if not proxy.lower().startswith("http://") or urllib.request.proxy_bypass(url.host):
        return None
    return proxy


def client_for(endpoint: Endpoint) -> httpx.AsyncClient:
    url = httpx.URL(endpoint.url)
    return httpx.AsyncClient(
        auth=(url.username, url.password) if url.userinfo else None,
        proxy=proxy_for(url),
        timeout=httpx.Timeout(None, connect=10),
        trust_env=False,
        verify=system_trust() if endpoint.verify is True else endpoint.verify,
    )


def transport_failure(error: Exception, url: httpx.URL) -> Fallback:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Fallback("tls_failed")
    unconnected = httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError
    proxied = isinstance(error, unconnected) and proxy_for(url)
    return Fallback("proxy_failed" if proxied else "unreachable")


async def post(
    endpoint: Endpoint, payload: Message, seconds: float
) -> tuple[httpx.Response, str]:
    body, headers = bytearray(), endpoint.headers
    try:
        url = httpx.URL(endpoint.url, userinfo=b"")  # httpx logs the address
        async with (
            asyncio.timeout(seconds),
            await asyncio.to_thread(client_for, endpoint) as client,
            client.stream("POST", url, json=payload, headers=headers) as response,
        ):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MOST_ANSWER_BYTES:
                    raise Fallback("too_long")
    except (TimeoutError, httpx.ReadTimeout):
        raise Fallback("timeout") from None
    except (httpx.InvalidURL, httpx.LocalProtocolError, UnicodeEncodeError):
        raise Fallback("connection_incomplete") from None
    except httpx.HTTPError as error:
        raise transport_failure(error, url) from None
    return response, body.decode(errors="replace")
