"""A URL and its headers, prepared so that a request is a few joined strings."""

import base64
import ssl
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes, urlsplit

from pydantic import SecretStr

from pannier_sidecar.config.origin import HttpOriginSettings
from pannier_sidecar.config.templates import fill, placeholders
from pannier_sidecar.config.tls import OriginTlsSettings
from pannier_sidecar.origins.escapes import escape_for_header, escape_for_url
from pannier_sidecar.origins.http.pool import HttpPool
from pannier_sidecar.origins.sharing import Shared

_pools = Shared[HttpPool]()


class Endpoint:
    def __init__(
        self, url: SecretStr, headers: Mapping[str, str], origin: HttpOriginSettings
    ) -> None:
        parts = urlsplit(url.get_secret_value())
        credentials, _, authority = parts.netloc.rpartition("@")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe="%/?:@!$&'()*+,;=[]{}")

        host = (parts.hostname or "").encode("idna").decode()
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if not authority.isascii():
            authority = f"{host}:{port}" if parts.port else host
        defaults = {
            "Host": authority,
            "User-Agent": "pannier",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
        }
        if credentials:
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            defaults["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._names = {name.lower() for name in headers}
        self._fixed_lines = self._default_lines(defaults) + _lines(
            {name: text for name, text in headers.items() if not placeholders(text)}
        )
        self._filled_lines = _lines(
            {name: text for name, text in headers.items() if placeholders(text)}
        )

        tls = (
            (origin.tls or OriginTlsSettings.model_construct()) if parts.scheme == "https" else None
        )
        self.pool = _pools.acquire(
            (host, port, tls and tls.read_files()), lambda: HttpPool(host, port, _context(tls))
        )
        self.pool.max_idle = max(self.pool.max_idle, origin.max_concurrency)

    def head(self, method: str, parts: Mapping[str, str], more: Mapping[str, str]) -> bytes:
        """Of the headers in `more`, those that the settings have too are left out."""
        target, lines = fill(self._target, parts, escape_for_url), self._fixed_lines
        if self._filled_lines:
            lines += fill(self._filled_lines, parts, escape_for_header)
        if more:
            lines += self._default_lines(more)
        return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()

    async def close(self) -> None:
        await _pools.release(self.pool)

    def _default_lines(self, headers: Mapping[str, str]) -> str:
        return _lines({name: it for name, it in headers.items() if name.lower() not in self._names})


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {text}\r\n" for name, text in headers.items())


def _context(tls: OriginTlsSettings | None) -> ssl.SSLContext | None:
    return None if tls is None else tls.context()
