"""Refuses an HTTP origin's URL, or a key in it, that would be read otherwise than was meant.

No message quotes the URL, since any piece of it may be a secret.
"""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import SecretStr

from pannier_sidecar.config.templates import STRAY_BRACES, fill, has_stray_braces, placeholders

# Each pattern is searched for in the path and the query.
_MISTAKES = {
    r"%(?![0-9A-Fa-f]{2})": "a % must begin an escape such as %2F: write %25 for the sign itself",
    r"(?i)%7B\w+%7D": "has escaped braces, which no key fills: write them as in {key}",
    r"\\": "has a backslash, which some servers read as a slash: write / or %5C",
    r"^[^?]*/\.\.?(/|\?|$)": "has a . or .. segment, which servers resolve in different ways",
    r"\?.*\?": "has a second ?: join parameters with &, or write %3F",
    r"\?(.*&)?[^&=]*\{": (
        "a key fills only a parameter's value, as in ?id={key}, since its = and & are escaped"
    ),
}
# What `user:pass/word@host/path` looks like once its password has been taken for a port.
_CUT_PASSWORD = re.compile(r"[^@]*:[^@]*[^/@=]@[\w.-]+(:\d+)?/")
# Some servers read a backslash as a slash.
_SLASH = re.compile(r"[/\\]")
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\]|\Z)")


class UrlPath:
    """Finds the keys that would lead from a URL's path to another route, escaped though they are.

    WSGI and ASGI servers decode %2F before the application routes, so /products/boots%2Fcost is
    /products/boots/cost. And RFC 3986, section 6.2.2, lets any server or proxy read %2E%2E as `..`.
    """

    def __init__(self, url: SecretStr, *, keeps_encoded_slashes: bool) -> None:
        path = urlsplit(url.get_secret_value()).path
        self._decoded = unquote(path)
        self._names_without_slashes = () if keeps_encoded_slashes else placeholders(path)

    def objection(self, parts: Mapping[str, str]) -> str | None:
        for name in self._names_without_slashes:
            if _SLASH.search(parts[name]):
                return (
                    f"a / or \\ in {{{name}}} could reach another route of the origin: put it in "
                    "the url's query, or set origin.keeps_encoded_slashes if the origin keeps %2F"
                )
        if _DOT_SEGMENT.search(fill(self._decoded, parts)):
            return (
                "the key makes a . or .. segment, which could reach another route of the origin: "
                "put it in the query of origin.url"
            )
        return None


def check_origin_url(secret: SecretStr) -> SecretStr:
    url = secret.get_secret_value()
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or not url.isprintable() or re.search("[ #]", url):
        raise ValueError("must be http://host[:port]/path or https://..., with no space or #")
    if "{" in parts.netloc:
        raise ValueError("a key may fill the path and the query, but never the host")
    if has_stray_braces(url):
        raise ValueError(STRAY_BRACES)
    if "@" not in parts.netloc and _CUT_PASSWORD.match(url.partition("://")[2]):
        raise ValueError("write / and ? in a password as %2F and %3F, or @ in a path as %40")
    if not _is_host(parts):
        raise ValueError("the host must be a name or a whole IP address, and a : needs a port")
    for pattern, message in _MISTAKES.items():
        if re.search(pattern, f"{parts.path}?{parts.query}"):
            raise ValueError(message)
    return secret


def _is_host(parts: SplitResult) -> bool:
    host = parts.hostname or ""
    if parts.netloc.endswith(":"):
        return False
    try:
        # A resolver would read 127.1 or 010.0.0.1 as an address, though hardly the intended one.
        if ":" in host or re.search(r"(^|\.)(\d+|0x[0-9a-f]*)$", host):
            ipaddress.ip_address(host)
            return True
        return re.fullmatch(rb"[\w.-]+", host.encode("idna")) is not None
    except ValueError:
        return False
