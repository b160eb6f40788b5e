"""Reads the marks that Redis keeps. log.lua says what each name means."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from pannier_sidecar.cache.ports import EVERY_NAMESPACE, Unavailable
from pannier_sidecar.cache.validity import MarksSnapshot
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.session import Session


class FleetMarks:
    """Every namespace's marks."""

    def __init__(self) -> None:
        self.positions: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """Those that are not a tag's, by their letter and then by what follows it."""
        self._tags: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)

    def add(self, member: bytes, score: bytes) -> None:
        with suppress(ValueError, OverflowError):
            kind, namespace, *tag = member.decode().split(":", 2)
            if kind == "t" and tag:
                self._tags[namespace].append((tag[0], _position_of(score)))
            else:
                self.positions[kind][namespace] = _position_of(score)

    @property
    def were_forgotten_early(self) -> bool:
        """Whether a mark has gone that originals had to keep until the next sweep."""
        held, released = (self.positions[kind].get("", 0) for kind in "hr")
        return bool(held and released) and max(self.positions["f"].values(), default=0) > released

    def of(self, namespace: str) -> MarksSnapshot:
        marks = MarksSnapshot(
            self._tags[namespace], tag_floor=self.positions["f"].get(namespace, 0)
        )
        for name in (namespace, EVERY_NAMESPACE):
            last, partial, originals = (self.positions[kind].get(name, 0) for kind in "apo")
            marks.copies = max(marks.copies, last)
            marks.originals = max(marks.originals, originals if partial == last else last)
        return marks


async def read_marks(session: Session, epoch: str, after: int, last: int) -> FleetMarks | None:
    """The tag marks between two positions, and all other marks. None if the epoch has ended."""
    marks = FleetMarks()
    while True:
        reply = await session.main.run(scripts.READ_MARKS, session.keys.log_keys, after, last)
        if reply is None or reply[0].decode("latin-1") != epoch:
            return None
        _, after, flat = reply
        for member, score in zip(flat[::2], flat[1::2], strict=True):
            marks.add(member, score)
        if after >= last:
            return marks


async def read_tag_marks(
    session: Session, epoch: str, namespace: str, tag_lists: Sequence[Sequence[str]]
) -> list[int]:
    """For each list of tags, the least position of an original that none of them has ended.

    A mark that was forgotten with no sweep may have been any tag's, so then the floor counts.
    """
    tags = list({tag for some in tag_lists for tag in some})
    # The floor is read after the tags, so that it covers a mark that is forgotten meanwhile.
    names = [*(f"t:{namespace}:{tag}" for tag in tags), f"f:{namespace}", "s:", f"e:{epoch}"]
    scores = await asyncio.gather(
        *[session.main.call("ZSCORE", session.keys.marks, name) for name in names]
    )
    *positions, floor, swept, epoch_began = map(_position_of, scores)
    if not epoch_began:
        raise Unavailable("the epoch has ended")
    marks, least = dict(zip(tags, positions, strict=True)), floor if floor > swept else 0
    return [max([least, *(marks[tag] for tag in some)]) for some in tag_lists]


def _position_of(score: bytes | None) -> int:
    return abs(int(float(score or 0)))
