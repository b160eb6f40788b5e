"""Templates: a key's named parts, and the URLs, headers and tags that they fill."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Protocol

WHOLE_KEY = "key"
STRAY_BRACES = "braces must stand around a part's name, such as {key}"
_PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")


class Picky(Protocol):
    def objection(self, parts: Mapping[str, str]) -> str | None:
        """Why a key with these parts is refused, if it is."""


class Templated(Protocol):
    @property
    def url_path(self) -> Picky | None: ...

    def templates(self) -> Mapping[str, str]:
        """The templates that a key fills, by the path of their setting."""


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


def check_templates(key: str | None, tags: Sequence[str], origin: Templated | None) -> None:
    """Raises ValueError, led by the setting's name, unless every template can be filled."""
    try:
        key_template = KeyTemplate(key)
    except ValueError as error:
        raise ValueError(f"key: {error}") from None
    known = dict.fromkeys((WHOLE_KEY, *key_template.names), "x")
    if not all(tags) or any(map(has_stray_braces, tags)):
        raise ValueError("tags: each must be some text, with braces only around a part's name")
    templates = [("tags", tag) for tag in tags]
    if origin is not None:
        templates += [(f"origin.{path}", text) for path, text in origin.templates().items()]
    for path, template in templates:
        # The unknown name is not quoted: in a header it could be a piece of a secret.
        if not known.keys() >= set(placeholders(template)):
            allowed = ", ".join(f"{{{name}}}" for name in known)
            raise ValueError(f"{path}: uses a part that `key` does not name; allowed: {allowed}")
    plainest = known | {WHOLE_KEY: fill(key_template.template, known)}
    if origin and origin.url_path and (objection := origin.url_path.objection(plainest)):
        raise ValueError(f"origin.url: would refuse every key that fits `key`, since {objection}")


@lru_cache(maxsize=4096)
def _split(template: str) -> tuple[str, ...]:
    """Text and names in turn, starting and ending with text."""
    return tuple(_PLACEHOLDER.split(template))
