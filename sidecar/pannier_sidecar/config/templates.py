"""Templates: a key's named parts, and the URLs, headers and tags that they fill."""

import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Final
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import SecretStr

WHOLE_KEY: Final = "key"
STRAY_BRACES: Final = "braces must stand around a part's name, such as {key}"
_PLACEHOLDER: Final = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")


class KeyTemplate:
    """Splits keys. A part is never empty, and ends at the first occurrence of the text after it.

    The last part takes all that is left, so `{tenant}/{sku}` splits `a/b/c` into `a` and `b/c`.
    """

    def __init__(self, template: str | None) -> None:
        self.template = template or f"{{{WHOLE_KEY}}}"
        pieces = _split(self.template)
        self.names = pieces[1::2]
        if not self.names or has_stray_braces(self.template):
            raise ValueError("must name the key's parts in braces, such as {tenant}/{sku}")
        self.has_parts = pieces != ("", WHOLE_KEY, "")
        """If not, every key fits but the empty one."""
        self._prefix, self._suffix = pieces[0], pieces[-1]
        self._separators = pieces[2:-1:2]
        if len(set(self.names)) < len(self.names):
            raise ValueError("must not name a part twice")
        if not all(self._separators):
            raise ValueError("needs some text between two parts, such as {tenant}/{sku}")
        if WHOLE_KEY in self.names and self.has_parts:
            raise ValueError("{key} always means the whole key: give the part another name")

    def parts(self, key: str) -> dict[str, str] | None:
        """The parts by name, and the whole key as `key`. None if the key does not fit."""
        if key and not self.has_parts:
            return {WHOLE_KEY: key}
        if not (key.startswith(self._prefix) and key.endswith(self._suffix)):
            return None
        parts = {WHOLE_KEY: key}
        start, end = len(self._prefix), len(key) - len(self._suffix)
        for name, separator in zip(self.names, self._separators, strict=False):
            stop = key.find(separator, start, end)
            if stop <= start:
                return None
            parts[name] = key[start:stop]
            start = stop + len(separator)
        if start >= end:
            return None
        parts[self.names[-1]] = key[start:end]
        return parts


def fill(template: str, parts: Mapping[str, str], escape: Callable[[str], str] = str) -> str:
    """Replaces each `{name}` with that part, escaped. Braces inside a part mean nothing."""
    pieces: Sequence[str] = _split(template)
    if len(pieces) == 3:
        return pieces[0] + escape(parts[pieces[1]]) + pieces[2]
    pieces = list(pieces)
    pieces[1::2] = [escape(parts[name]) for name in pieces[1::2]]
    return "".join(pieces)


def placeholders(template: str) -> tuple[str, ...]:
    return _split(template)[1::2]


def has_stray_braces(template: str) -> bool:
    return any("{" in text or "}" in text for text in _split(template)[::2])


@lru_cache(maxsize=4096)
def _split(template: str) -> tuple[str, ...]:
    """Text and names in turn, starting and ending with text."""
    return tuple(_PLACEHOLDER.split(template))


# Refuses an HTTP origin's URL, or a key in it, that would be read otherwise than was meant.
#
# No message quotes the URL, since any piece of it may be a secret.


# Each pattern is searched for in the path and the query.
_MISTAKES: Final = {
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
_CUT_PASSWORD: Final = re.compile(r"[^@]*:[^@]*[^/@=]@[\w.-]+(:\d+)?/")
# Some servers read a backslash as a slash.
_SLASH: Final = re.compile(r"[/\\]")
_DOT_SEGMENT: Final = re.compile(r"[/\\]\.\.?(?:[/\\]|\Z)")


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
        """Why a key with these parts is refused, if it is."""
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
