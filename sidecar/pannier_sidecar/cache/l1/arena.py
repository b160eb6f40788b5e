"""Memory for records that cannot fragment.

Records of about the same size lie in cells of one size, packed from the start. When one is freed,
the last of its size moves into the hole, and pages that empty go back to the kernel at once. So
the resident memory is the sum of the cells, whatever came before.
"""

import mmap
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from pannier_sidecar.cache.l1.slots import Slots

_CHUNK_BYTES: Final = 1 << 20
_OWNER: Final = struct.Struct("=I")
"""The end of a cell names its slot, so that it can be moved."""


def cell_bytes(record_bytes: int) -> int:
    """Rounds up to one of 16 sizes per doubling, which wastes 3% on average."""
    needed = record_bytes + _OWNER.size
    step = 16 if needed < 512 else 1 << needed.bit_length() - 5
    return needed + -needed % step


@dataclass(slots=True)
class _SizeClass:
    chunk_ids: list[int] = field(default_factory=list)
    chunk_bytes: int = 0
    end: int = 0
    """How much of the last chunk is in use. With no chunk, it counts as full."""


class Arena:
    def __init__(self, slots: Slots) -> None:
        self.chunks: dict[int, mmap.mmap] = {}
        self.chunk_ids = slots.column("I")
        self.offsets = slots.column("I")
        self._cell_bytes = slots.column("I")
        self._classes: defaultdict[int, _SizeClass] = defaultdict(_SizeClass)
        self._unused_ids: list[int] = []

    def locate(self, slot: int) -> tuple[mmap.mmap, int]:
        return self.chunks[self.chunk_ids[slot]], self.offsets[slot]

    def write(self, slot: int, record: bytes) -> None:
        size = cell_bytes(len(record))
        if size == self._cell_bytes[slot]:
            chunk, offset = self.locate(slot)
        else:
            if self._cell_bytes[slot]:
                self.free(slot)
            cells = self._classes[size]
            if cells.end == cells.chunk_bytes:
                self._add_chunk(cells, size)
            self.chunk_ids[slot] = chunk_id = cells.chunk_ids[-1]
            self.offsets[slot] = offset = cells.end
            self._cell_bytes[slot], cells.end, chunk = size, offset + size, self.chunks[chunk_id]
            _OWNER.pack_into(chunk, cells.end - _OWNER.size, slot)
        chunk[offset : offset + len(record)] = record

    def free(self, slot: int) -> None:
        size, self._cell_bytes[slot] = self._cell_bytes[slot], 0
        cells = self._classes[size]
        last_chunk, end = self.chunks[cells.chunk_ids[-1]], cells.end
        start = cells.end = end - size
        (last,) = _OWNER.unpack_from(last_chunk, end - _OWNER.size)
        if last != slot:
            chunk_id = self.chunk_ids[last] = self.chunk_ids[slot]
            offset = self.offsets[last] = self.offsets[slot]
            self.chunks[chunk_id][offset : offset + size] = last_chunk[start:end]
        if not start:
            self._unmap_last(cells)
        elif (first_empty_page := start + -start % mmap.PAGESIZE) < end:
            last_chunk.madvise(mmap.MADV_DONTNEED, first_empty_page, end - first_empty_page)

    def set_owner(self, slot: int) -> None:
        chunk, offset = self.locate(slot)
        _OWNER.pack_into(chunk, offset + self._cell_bytes[slot] - _OWNER.size, slot)

    def _add_chunk(self, cells: _SizeClass, size: int) -> None:
        cells.chunk_bytes, cells.end = max(1, _CHUNK_BYTES // size) * size, 0
        chunk = mmap.mmap(-1, cells.chunk_bytes, flags=mmap.MAP_PRIVATE)
        # Huge pages would make the unused end of a chunk resident. Not every kernel has them.
        with suppress(AttributeError, OSError):
            chunk.madvise(mmap.MADV_NOHUGEPAGE)
        chunk_id = self._unused_ids.pop() if self._unused_ids else len(self.chunks)
        self.chunks[chunk_id] = chunk
        cells.chunk_ids.append(chunk_id)

    def _unmap_last(self, cells: _SizeClass) -> None:
        chunk_id = cells.chunk_ids.pop()
        self.chunks.pop(chunk_id).close()
        self._unused_ids.append(chunk_id)
        cells.end = cells.chunk_bytes
