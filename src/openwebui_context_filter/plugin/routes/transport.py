"""One HTTP request, over the path that the host's own requests take."""

import asyncio
import base64
import ssl
import urllib.request
from dataclasses import dataclass, field
from functools import cache

import httpx

from ..chat.messages import Message
from ..report import Fallback

MOST_ANSWER_BYTES = 16_000_000


@dataclass(frozen=True)
class Address:
    """The key is in `headers`, which go to `url` alone: redirects are not followed."""

    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    verify: ssl.SSLContext | bool = True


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


def transport_for(address: Address) -> httpx.AsyncHTTPTransport:
    """Not a client, which would log the address and any key in it."""
    verify = system_trust() if address.verify is True else address.verify
    return httpx.AsyncHTTPTransport(
        verify, proxy=proxy_for(httpx.URL(address.url)), trust_env=False
    )


def request_for(address: Address, payload: Message | None) -> httpx.Request:
    url = httpx.URL(address.url)
    headers = httpx.Headers({"User-Agent": "context-filter"}, encoding="utf-8")
    # An empty template can leave a space at a value's end, which httpx refuses.
    given = {name: value.strip() for name, value in address.headers.items()}
    headers.update(httpx.Headers(given, encoding="utf-8"))
    if url.userinfo:
        login = base64.b64encode(f"{url.username}:{url.password}".encode())
        headers["Authorization"] = f"Basic {login.decode()}"
    method, limits = "GET" if payload is None else "POST", {"timeout": {"connect": 10}}
    return httpx.Request(method, url, headers=headers, json=payload, extensions=limits)


def transport_failure(error: Exception, url: httpx.URL) -> Fallback:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Fallback("tls_failed")
    unconnected = httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError
    proxied = isinstance(error, unconnected) and proxy_for(url)
    return Fallback("proxy_failed" if proxied else "unreachable")


async def fetch(
    address: Address, payload: Message | None
) -> tuple[httpx.Response, str]:
    body = bytearray()
    try:
        request = request_for(address, payload)
        async with await asyncio.to_thread(transport_for, address) as transport:
            response = await transport.handle_async_request(request)
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MOST_ANSWER_BYTES:
                    raise Fallback("too_long")
    except (httpx.InvalidURL, httpx.LocalProtocolError, UnicodeEncodeError):
        raise Fallback("connection_incomplete") from None
    except httpx.HTTPError as error:
        raise transport_failure(error, request.url) from None
    return response, body.decode(errors="replace")
