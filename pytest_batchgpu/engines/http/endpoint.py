"""Where a server is, and how to address it."""

import asyncio
import functools
import os
import re
import socket
import ssl
import string
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from pytest_batchgpu.settings.secrets import basic_login

_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")
_OWN_VERSION = re.compile(r"/v\d+[a-z0-9]*(/openai)?$")
"""As in /api/paas/v4 and /v1beta/openai."""
_HEADERS = {
    "Content-Type": "application/json",
    "User-Agent": "pytest-batchgpu",  # Common firewall rules refuse a request without one.
}
_CONNECT_TIMEOUT_S = 30.0


class Endpoint:
    """A server's address and credentials. Paths are given as OpenAI's, such as /v1/models."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if parts.scheme == "https" else 80)
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        authority = parts.netloc.rpartition("@")[2]
        self._origin = f"{parts.scheme}://{authority}"
        path = parts.path.rstrip("/")
        base = path.removesuffix("/chat/completions")
        deployment = _AZURE_DEPLOYMENT.search(base)
        self.deployment = deployment[1] if deployment else None
        """The name of the Azure deployment that the URL leads to."""
        self._root = base.removesuffix("/v1")
        is_whole = deployment or (base and base != path) or _OWN_VERSION.search(base)
        self._base = base if is_whole else f"{self._root}/v1"
        self._query = f"?{parts.query}" if parts.query else ""
        self.url_has_secrets = bool(parts.query or basic_login(parts))
        headers = {"Host": authority, **_HEADERS}
        if login := basic_login(parts):
            headers["Authorization"] = f"Basic {login}"
        elif api_key:
            # Azure takes a key in a header of its own, and only an Entra token as a bearer.
            is_azure_key = deployment and not api_key.startswith("eyJ")
            name, scheme = ("api-key", "") if is_azure_key else ("Authorization", "Bearer ")
            headers[name] = scheme + api_key
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()

    def __str__(self) -> str:
        return self._origin + self._base

    @property
    def is_azure(self) -> bool:
        return self.deployment is not None or self.host.endswith(".azure.com")

    @property
    def proxy_hint(self) -> str:
        """Return a sentence to add if another client would have gone through a proxy."""
        scheme = "https" if self.tls else "http"
        if scheme not in getproxies() or proxy_bypass(self.host):
            return ""
        return (
            f" {scheme.upper()}_PROXY is set, and is not used: a proxy would distort the timings."
            " Run this where the server can be reached directly, or through a tunnel."
        )

    async def connect(
        self, protocol: asyncio.Protocol, timeout_s: float, address: str | None = None
    ) -> asyncio.Transport:
        """Connect to the host, at ``address`` if that is known. Raises OSError, UnicodeError."""
        async with asyncio.timeout(min(timeout_s, _CONNECT_TIMEOUT_S)):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: protocol,
                address or self.host,
                self.port,
                ssl=self.tls,
                server_hostname=self.host if self.tls else None,
            )
        return transport

    def request(self, path: str, body: bytes | None, more_headers: bytes = b"") -> bytes:
        """Return the bytes of a GET, or of a POST of ``body``."""
        head = b"%s HTTP/1.1\r\n%s%s" % (self._target(path), self._headers, more_headers)
        if body is None:
            return b"GET %s\r\n" % head
        return b"POST %sContent-Length: %d\r\n\r\n%s" % (head, len(body), body)

    def _target(self, path: str) -> bytes:
        in_the_api = path.startswith("/v1/")
        return _quoted((self._base + path[3:] if in_the_api else self._root + path) + self._query)


@functools.lru_cache
def _quoted(target: str) -> bytes:
    """Escape spaces, line breaks and the like, which a path from a user's file may hold."""
    return quote(target, safe=string.punctuation).encode()


def why_no_connection(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "cannot connect: timed out"
    is_plain = isinstance(error, OSError) and not isinstance(error, ssl.SSLError | socket.gaierror)
    number = getattr(error, "errno", None) if is_plain else None
    return (
        f"cannot connect: {os.strerror(number) if number else str(error) or type(error).__name__}"
    )
