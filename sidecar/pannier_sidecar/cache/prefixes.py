"""Learns what keys begin with. A prefix ends before the first part of a key that varies widely.

A part ends with a separator, so `products:17:price` begins with `products:`, and then `17:`.
A prefix is shown as a label, so it should hold no id. A part therefore counts only once many
different keys have had it, and only while few others have stood in its place.

Django puts `KEY_PREFIX:VERSION:` before every key, so what follows those counts as a first part.
But `tenant:1:ada:` looks the same, so a label that anyone can read trusts only an empty KEY_PREFIX.
"""

import re
from typing import Final

_MAX_PART_CHARACTERS: Final = 64
_DIGIT: Final = re.compile(r"[0-9]")
_WORD: Final = re.compile(r"[A-Za-z_-]*[:/|]")
_VERSIONED: Final = re.compile(r"[^:]*:[0-9]{1,2}:")
_ONLY_VERSIONED: Final = re.compile(r":[0-9]{1,2}:")
# An address, or a long part with a digit, names a user or a session however many keys have it.
_ID: Final = re.compile(r"@|^(?=.{20}).*[0-9]", re.DOTALL)
_MAX_CHARACTERS: Final = 128
# A part is common once this many keys have had it. More parts than this in one place vary widely.
_MANY: Final = 16
# An application has more kinds of key than that, so the first part gets more room.
_MAX_FIRST_PARTS: Final = 128
_MAX_NODES: Final = 4096


class _Node:
    def __init__(self, prefix: str, is_start: bool) -> None:
        self.prefix = prefix
        self.children: dict[str, _Node] = {}
        self.keys: set[int] = set()
        """The hashes of its first keys, until it is common."""
        self.is_common = False
        self.is_followed_widely = False
        self.is_start = is_start
        """Its children are first parts."""
        self.has_wide_starts = False

    def size(self) -> int:
        return 1 + sum([child.size() for child in self.children.values()])


class Prefixes:
    def __init__(self, *, are_public: bool = False) -> None:
        self._versioned = _ONLY_VERSIONED if are_public else _VERSIONED
        self._root = _Node("", is_start=True)
        self._root.is_common = True
        self._nodes = 0

    def of(self, key: str) -> str:
        """Learns from the key, and returns its prefix as far as that is known yet."""
        node, prefix = self._root, ""
        while not node.is_followed_widely:
            if not (part := _part_at(key, len(node.prefix))):
                break
            if (child := node.children.get(part) or self._add(node, part)) is None:
                break
            if not child.is_common:
                child.keys.add(hash(key))
                if len(child.keys) >= _MANY:
                    child.is_common, child.keys = True, set()
            # A first word is a kind of key, even if it has few, unless first parts vary widely.
            is_first = node.is_start and node.is_common and not node.has_wide_starts
            if child.is_common or (is_first and _WORD.fullmatch(part)):
                prefix = child.prefix
            node = child
        return prefix

    def trim(self, prefix: str) -> str:
        """Cuts an earlier prefix before any part that has turned out to vary widely."""
        node = self._root
        while (child := node.children.get(_part_at(prefix, len(node.prefix)))) is not None:
            node = child
        return node.prefix

    def _add(self, node: _Node, part: str) -> _Node | None:
        if _ID.search(part):
            return None
        if not node.is_start:
            if len(node.children) >= _MANY:
                self._nodes -= node.size() - 1
                node.children, node.is_followed_widely = {}, True
                return None
        elif node.has_wide_starts and _DIGIT.search(part):
            return None
        elif len(node.children) >= _MAX_FIRST_PARTS:
            self._forget_wide_starts(node)
            return None
        if self._nodes >= _MAX_NODES:
            return None
        self._nodes += 1
        prefix = node.prefix + part
        node.children[part] = child = _Node(prefix, self._versioned.fullmatch(prefix) is not None)
        return child

    def _forget_wide_starts(self, node: _Node) -> None:
        """Keeps only the first parts that are common words, and at most half of the room."""
        node.has_wide_starts = True
        kept = [(p, n) for p, n in node.children.items() if n.is_common and not _DIGIT.search(p)]
        node.children = dict(kept[: _MAX_FIRST_PARTS // 2])
        self._nodes = self._root.size() - 1


def _part_at(key: str, start: int) -> str:
    """The key's part that begins here, with its separator. It is empty if there is none."""
    for at in range(start, min(len(key), min(start + _MAX_PART_CHARACTERS, _MAX_CHARACTERS))):
        # Compiled, this is several times as fast as a regular expression.
        code = ord(key[at])
        if code == ord(":") or code == ord(".") or code == ord("/") or code == ord("|"):
            return key[start : at + 1]
    return ""
