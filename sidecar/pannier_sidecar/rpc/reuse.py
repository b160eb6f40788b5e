"""Lets near caches reuse replies, and takes that back when an invalidation comes.

A grant reads the L1 entry and its stamps in one synchronous step, and an invalidation removes the
entry and raises a stamp in one. So a reply either is new, or names a stamp that has since risen.

A tag has no stamp. Its invalidation raises the stamps of the keys that were granted with that tag.
"""

import asyncio
import ctypes
import fcntl
import mmap
import os
import secrets
import socket
import stat
import struct
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from urllib.parse import quote

import structlog

from pannier.stamps import (
    ALIVE_WORD,
    AS_OF_WORD,
    HEADER_WORDS,
    ID_WORD,
    INODE_WORD,
    LOCK_WORD,
    MAGIC,
    SOCKET_SUFFIX,
    WORD_BYTES,
)
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import ANY_TAG
from pannier_sidecar.cache.ports import Invalidation
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import Trust
from pannier_sidecar.config.fields import UNIX_SCHEME
from pannier_sidecar.config.settings import NearCacheSettings
from pannier_sidecar.rpc.transport.listeners import listen

log = structlog.get_logger()

# Enough reads to set a hot key apart from one that is asked for once per grant.
MAX_COUNTED_NEAR_HITS: Final = 16
MAX_FOR_MS: Final = 2**32 - 1
# About 30 MB. Past it, any tag's invalidation ends the namespace's copies for a while.
MAX_TAGGED_GRANTS: Final = 100_000


@dataclass(slots=True)
class _TaggedGrants:
    """The grants for tagged entries that were made during one `max_reuse`."""

    ends_at: float
    key_slots: dict[tuple[str, str], set[int]] = field(default_factory=dict)
    """By namespace and tag."""
    count: int = 0
    unlisted_namespaces: set[str] = field(default_factory=set)


class Grants:
    def __init__(self, settings: NearCacheSettings, trust: Trust) -> None:
        self.file: StampFile | None = None
        self.opened = asyncio.Event()
        """Set once a killed predecessor's grants have been taken back."""
        self._settings = settings
        self._trust = trust
        self._is_granting = False
        self._older, self._newer = _TaggedGrants(0), _TaggedGrants(0)

    def open(self, addresses: Sequence[str]) -> None:
        path = self._settings.stamp_file
        self._is_granting = self._settings.enabled
        if self._is_granting:
            try:
                self.file = StampFile(Path(path)) if path else open_default(addresses)
            except OSError as error:
                log.warning(
                    "no stamp file, so near caches are off; see near_cache.stamp_file",
                    reason=str(error),
                )
        self.advanced(self._trust.as_of)
        self.opened.set()

    def close(self) -> None:
        self._is_granting = False
        if self.file is not None:
            self.file.close()
            self.file = None

    def grant(self, store: Store, key: str, reply: bytes, near_hits: int) -> bytes:
        """The bytes to append to an entry's `reply`; none unless L1 would still serve it."""
        if not self._is_granting or (entry := store.get(key)) is None or entry.reply != reply:
            return b""
        for _ in range(min(near_hits, MAX_COUNTED_NEAR_HITS)):
            store.table.touch(key)
        # Ending where early refresh begins sends the reads that decide on it to the sidecar.
        until = min(store.freshness.serve_until(entry), self._trust.until)
        now = store.context.clock()
        seconds = min(until - now, self._settings.max_reuse)
        if seconds < 0.001:
            return b""
        terms = pb.GetResponse()
        reuse = terms.reuse
        reuse.for_ms = min(int(seconds * 1000), MAX_FOR_MS)
        if (file := self.file) is not None:
            reuse.file_id = file.id
            reuse.key_slot = slot = key_slot(store.name, key)
            reuse.key_stamp = file.hand_out(slot)
            if entry.tags:
                self._note_tags(store.name, entry.tags, slot, now)
            reuse.namespace_slot = slot = namespace_slot(store.name)
            reuse.namespace_stamp = file.hand_out(slot)
        return terms.SerializeToString()

    def invalidated(self, invalidation: Invalidation) -> None:
        name = invalidation.namespace
        if self.file is None:
            return
        if invalidation.all:
            self.missed(name)
        self.file.raise_stamps([key_slot(name, key) for key in invalidation.keys])
        for grants in (self._older, self._newer) if invalidation.tags else ():
            if name in grants.unlisted_namespaces:
                grants.unlisted_namespaces.remove(name)
                self.missed(name)
            for tag in (*invalidation.tags, ANY_TAG):
                self.file.raise_stamps(grants.key_slots.pop((name, tag), ()))

    def missed(self, namespace: str) -> None:
        if self.file is not None:
            self.file.raise_stamps((namespace_slot(namespace),))

    def advanced(self, as_of: int) -> None:
        if self.file is not None:
            self.file.set_as_of(as_of)

    def _note_tags(self, namespace: str, tags: Sequence[str], slot: int, now: float) -> None:
        if now >= self._newer.ends_at:
            self._older, self._newer = self._newer, _TaggedGrants(now + self._settings.max_reuse)
        grants = self._newer
        grants.count += len(tags)
        if grants.count > MAX_TAGGED_GRANTS:
            grants.unlisted_namespaces.add(namespace)
            return
        for tag in tags:
            grants.key_slots.setdefault((namespace, tag), set()).add(slot)


# Stamps: words of shared memory that tell near caches when a copy has been invalidated.
#
# Touching a mapped page that its file no longer has kills a process with SIGBUS, and any file with
# a name can be truncated. So the stamps live in a memfd that is sealed against shrinking, and
# clients take it from a unix socket. For clients that cannot, every word is also written to the
# stamp file.
#
# The sidecar never maps that file or takes a stamp from it. No stamp is 0, so a part of the file
# that is lost ends copies and revives none. docs/near-cache.md has the format.


NAMESPACE_SLOTS: Final = 496
# Keys share slots, so 1,000 invalidations a second cost 3% of other keys' one-second copies.
KEY_SLOTS: Final = 32_256
FIRST_KEY_SLOT: Final = HEADER_WORDS + NAMESPACE_SLOTS
FILE_WORDS: Final = FIRST_KEY_SLOT + KEY_SLOTS
FILE_BYTES: Final = FILE_WORDS * WORD_BYTES
_WORD: Final = struct.Struct("Q")
SUFFIX: Final = ".stamps"
# An application may run as any user, but only reads.
MEMORY_MODE: Final = 0o444
FILE_MODE: Final = 0o644
FOLDER_MODE: Final = 0o711
SHARED_MEMORY: Final = Path("/dev/shm")
REPAIR_SECONDS: Final = 1
# A client that reads the file looks this often at whether the file is still in its place.
READERS_CHECK_SECONDS: Final = 0.001

# From pthread.h, in glibc and in musl.
_PTHREAD_PROCESS_SHARED = _PTHREAD_MUTEX_ROBUST = 1
# From Linux's memfd.h and fcntl.h. A Python that was built for an old glibc, as conda's are, lacks
# these and `os.memfd_create`.
_MFD_CLOEXEC_AND_SEALING: Final = 1 | 2
_F_ADD_SEALS: Final = 1033
_SEALS_AGAINST_ANY_RESIZING: Final = 1 | 2 | 4
_libc = ctypes.CDLL(None, use_errno=True)

FolderGuard = Callable[[], AbstractContextManager[object]]
"""Makes a folder fit to create files in, for the length of a `with` block."""


def namespace_slot(namespace: str) -> int:
    return HEADER_WORDS + hash(namespace) % NAMESPACE_SLOTS


def key_slot(namespace: str, key: str) -> int:
    return FIRST_KEY_SLOT + hash((namespace, key)) % KEY_SLOTS


class StampFile:
    """The stamps, with the file and the socket that give them to clients."""

    def __init__(self, path: Path, guard_folder: FolderGuard = nullcontext) -> None:
        """Opens the stamps. Raises OSError if the path is unfit. Later damage is repaired."""
        self.id = secrets.randbits(62) + 1
        self._path = path
        self._guard_folder = guard_folder
        self._problems: dict[str, str] = {}
        self._is_handed_out = bytearray(FILE_WORDS)
        with ExitStack() as stack:
            self.words, descriptor = stack.enter_context(_sealed_memory(self.id))
            with guard_folder():
                self._mirror = _Mirror(path, self.words)
            stack.callback(self._mirror.close)
            self._handout = _Handout(_socket_beside(path), descriptor)
            stack.callback(self._handout.close)
            self._keep_repaired()
            self._resources = stack.pop_all()
        # If a predecessor's file was deleted, its readers notice before any call is answered.
        time.sleep(READERS_CHECK_SECONDS)

    @property
    def description(self) -> pb.StampFile:
        """Where the stamps are. Damage is repaired first, since a client looks only once."""
        self._repair()
        status = self._mirror.status
        return pb.StampFile(
            path=str(self._path), id=self.id, device=status.st_dev, inode=status.st_ino
        )

    def hand_out(self, slot: int) -> int:
        """Returns the slot's stamp, for a grant."""
        self._is_handed_out[slot] = True
        return self.words[slot]

    def raise_stamps(self, slots: Iterable[int]) -> None:
        """Ends the slots' copies. A stamp that no grant has named has none, and so stays."""
        for slot in slots:
            if self._is_handed_out[slot]:
                self._is_handed_out[slot] = False
                self.words[slot] += 1
                self._mirror.copy_word(slot)

    def set_as_of(self, as_of: int) -> None:
        if self.words[AS_OF_WORD] != as_of:
            self.words[AS_OF_WORD] = as_of
            self._mirror.copy_word(AS_OF_WORD)

    def close(self) -> None:
        """Ends every copy."""
        self._timer.cancel()
        self._resources.close()

    def _keep_repaired(self) -> None:
        self._repair()
        self._timer = asyncio.get_running_loop().call_later(REPAIR_SECONDS, self._keep_repaired)

    def _repair(self) -> None:
        for name, part in (("file", self._mirror), ("socket", self._handout)):
            try:
                if not part.is_intact():
                    with self._guard_folder():
                        part.restore()
                self._problems.pop(name, None)
            except OSError as error:
                if self._problems.get(name) != str(error):
                    self._problems[name] = str(error)
                    log.warning(
                        f"no stamp {name}, so some near caches are off; see near_cache.stamp_file",
                        reason=str(error),
                    )


@contextmanager
def _sealed_memory(file_id: int) -> Iterator[tuple[memoryview, int]]:
    """Yields the words of a new memfd, and a descriptor that can only read them."""
    with ExitStack() as stack:
        if (writable := _libc.memfd_create(b"pannier-stamps", _MFD_CLOEXEC_AND_SEALING)) < 0:
            raise OSError(error := ctypes.get_errno(), f"no memfd: {os.strerror(error)}")
        stack.callback(os.close, writable)
        os.ftruncate(writable, FILE_BYTES)
        os.fchmod(writable, MEMORY_MODE)
        fcntl.fcntl(writable, _F_ADD_SEALS, _SEALS_AGAINST_ANY_RESIZING)
        readable = os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
        stack.callback(os.close, readable)

        memory = stack.enter_context(mmap.mmap(writable, FILE_BYTES))
        words = stack.enter_context(memoryview(memory).cast("Q"))
        memory[: len(MAGIC)] = MAGIC
        words[ID_WORD] = file_id
        # Stamps count up from the id, so none is 0 and none is one that a predecessor gave out.
        words[HEADER_WORDS:] = array("Q", [file_id]) * (FILE_WORDS - HEADER_WORDS)
        stack.enter_context(_robust_lock(memory, LOCK_WORD * WORD_BYTES))
        words[ALIVE_WORD] = words[LOCK_WORD]
        yield words, readable


@contextmanager
def _robust_lock(memory: mmap.mmap, offset: int) -> Iterator[None]:
    """Holds a robust mutex there. The kernel changes its first word if this process dies.

    That ends a killed sidecar's copies, whose memory no successor can reach.
    See pthread_mutexattr_setrobust(3).
    """
    mutex = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory, offset)))
    attributes = ctypes.byref(ctypes.c_uint64())
    if error := (
        _libc.pthread_mutexattr_init(attributes)
        or _libc.pthread_mutexattr_setpshared(attributes, _PTHREAD_PROCESS_SHARED)
        or _libc.pthread_mutexattr_setrobust(attributes, _PTHREAD_MUTEX_ROBUST)
        or _libc.pthread_mutex_init(mutex, attributes)
        or _libc.pthread_mutex_lock(mutex)
    ):
        raise OSError(error, f"cannot hold a robust mutex: {os.strerror(error)}")
    try:
        yield
    finally:
        _libc.pthread_mutex_unlock(mutex)


class _Mirror:
    """The stamp file. Only the sidecar that holds its lock writes to it."""

    def __init__(self, path: Path, words: memoryview) -> None:
        self._path = path
        self._words = words
        self._descriptor, self.status = _claim(path)
        self._is_written = False

    def copy_word(self, slot: int) -> None:
        try:
            if self._is_written:
                self._write(_WORD.pack(self._words[slot]), slot * WORD_BYTES)
        except OSError:
            pass  # The next repair fails too, and logs why.

    def is_intact(self) -> bool:
        return (
            self._is_written
            and _leads_to(self._path, self.status)
            and os.pread(self._descriptor, FILE_BYTES + 1, 0) == self._words.tobytes()
        )

    def restore(self) -> None:
        if not _leads_to(self._path, self.status):
            claimed = _claim(self._path)
            self._abandon()
            self._descriptor, self.status = claimed
        self._words[INODE_WORD] = self.status.st_ino
        # The header goes last, since it tells a reader that the stamps are this sidecar's.
        self._write(self._words[HEADER_WORDS:].tobytes(), HEADER_WORDS * WORD_BYTES)
        self._write(self._words[:HEADER_WORDS].tobytes(), 0)
        os.ftruncate(self._descriptor, FILE_BYTES)
        self._is_written = True

    def close(self) -> None:
        _remove(self._path, self.status)
        self._abandon()

    def _abandon(self) -> None:
        """Ends the copies of those who still read the file. Zeros are safe for one that maps it."""
        self._is_written = False
        with suppress(OSError):
            self._write(MAGIC.ljust(FILE_BYTES, b"\0"), 0)
        os.close(self._descriptor)

    def _write(self, data: bytes, offset: int) -> None:
        """Empties the file if it cannot be written, since an old stamp would keep a copy alive."""
        try:
            while data:
                written = os.pwrite(self._descriptor, data, offset)
                data, offset = data[written:], offset + written
        except OSError:
            self._is_written = False
            os.ftruncate(self._descriptor, 0)
            raise


class _Handout:
    """The stamp socket. It sends a descriptor to whoever connects, and hangs up."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor
        self._loop = asyncio.get_running_loop()
        self._bound: tuple[socket.socket, os.stat_result] | None = None

    def is_intact(self) -> bool:
        return self._bound is not None and _leads_to(self._path, self._bound[1])

    def restore(self) -> None:
        self.close()
        (listener,) = listen([f"{UNIX_SCHEME}{self._path}"])[0].sockets
        listener.setblocking(False)
        self._bound = listener, self._path.lstat()
        self._loop.add_reader(listener.fileno(), self._answer, listener)

    def close(self) -> None:
        if self._bound is not None:
            (listener, status), self._bound = self._bound, None
            _remove(self._path, status)
            self._loop.remove_reader(listener.fileno())
            listener.close()

    def _answer(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except BlockingIOError:
            return
        except OSError:  # Out of descriptors. The next repair listens again.
            self.close()
            return
        with client, suppress(OSError):  # The client has gone.
            socket.send_fds(client, [b"\0"], [self._descriptor])


def open_default(addresses: Sequence[str]) -> StampFile:
    """Opens the default stamp file.

    The file is named after an address, so that a restarted sidecar finds it again.
    """
    for address in addresses:
        if address.startswith(UNIX_SCHEME):
            return StampFile(Path(address.removeprefix(UNIX_SCHEME) + SUFFIX))
    with _own_folder() as folder:
        for leftover in folder.glob(f"*{SUFFIX}"):
            with suppress(OSError):  # Its sidecar is alive.
                mirror = _Mirror(leftover, memoryview(b""))
                _socket_beside(leftover).unlink(missing_ok=True)
                mirror.close()
    return StampFile(folder / (quote(addresses[0], safe=":") + SUFFIX), _own_folder)


@contextmanager
def _own_folder() -> Iterator[Path]:
    """This user's folder, locked against other sidecars that are starting."""
    parent = SHARED_MEMORY if SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())
    folder = parent / f"pannier-{os.geteuid()}"
    folder.mkdir(FOLDER_MODE, exist_ok=True)
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _check_ours(os.fstat(descriptor), str(folder))
        os.fchmod(descriptor, FOLDER_MODE)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(descriptor)


def _claim(path: Path) -> tuple[int, os.stat_result]:
    """Opens and locks a new file, or the one that a killed sidecar left and clients still read."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with ExitStack() as undo:
        undo.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        _check_ours(status, "the file")
        if not _is_stamp_file(descriptor, status):
            raise OSError("something that is not a stamp file is in the way")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another sidecar is using the file") from None
        os.fchmod(descriptor, FILE_MODE)
        undo.pop_all()
    return descriptor, status


def _is_stamp_file(descriptor: int, status: os.stat_result) -> bool:
    """Whether it is one, or what truncation has left of one."""
    return (
        stat.S_ISREG(status.st_mode)
        and status.st_size <= FILE_BYTES
        and MAGIC.startswith(os.pread(descriptor, len(MAGIC), 0).rstrip(b"\0"))
    )


def _check_ours(status: os.stat_result, what: str) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
        raise OSError(f"{what} belongs to another user, or anyone can write to it")


def _socket_beside(path: Path) -> Path:
    return Path(f"{path}{SOCKET_SUFFIX}")


def _leads_to(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.lstat(), status)
    except OSError:
        return False


def _remove(path: Path, status: os.stat_result) -> None:
    """Removes the path unless something else has taken its place."""
    if _leads_to(path, status):
        with suppress(OSError):
            path.unlink()
