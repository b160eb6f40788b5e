"""Maps a sidecar's stamps. docs/near-cache.md has the format.

They come from the stamp socket, as memory that cannot shrink. The stamp file is never mapped, since
truncating it would then kill this process.
"""

import mmap
import os
import socket
from array import array
from collections.abc import Awaitable, Callable
from time import monotonic

from pannier.errors import DeadlineExceeded
from pannier.v1 import cache_pb2 as pb

MAGIC = b"PANNIER1"
WORD_BYTES = 8
ID_WORD = 1
# The sidecar's log position, which is the `as_of` of the present moment. 0 means unknown.
AS_OF_WORD = 2
# Tells the stamp file from a copy of it.
INODE_WORD = 3
# These two are equal until the sidecar stops or dies.
ALIVE_WORD, LOCK_WORD = 4, 5
HEADER_WORDS = 16
SOCKET_SUFFIX = ".fd"
POLL_SECONDS = 0.001

Sleep = Callable[[float], Awaitable[None]]


async def map_stamps(file: pb.StampFile, deadline: float, sleep: Sleep) -> memoryview | None:
    """The words of the stamps, or None unless this process can reach those of that very sidecar."""
    if not file.id:
        return None
    try:
        descriptor = await _receive_descriptor(file.path + SOCKET_SUFFIX, deadline, sleep)
        try:
            memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)
    except DeadlineExceeded:
        raise
    except (OSError, ValueError):
        return None
    count, odd_bytes = divmod(len(memory), WORD_BYTES)
    if memory[: len(MAGIC)] != MAGIC or odd_bytes or count <= HEADER_WORDS:
        return None
    words = memoryview(memory).cast("Q")
    return words if words[ID_WORD] == file.id else None


async def _receive_descriptor(path: str, deadline: float, sleep: Sleep) -> int:
    """Takes what the socket sends. It polls, which works alike on threads and on event loops."""
    descriptors = array("i")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(path)
        room = socket.CMSG_LEN(descriptors.itemsize)
        while True:
            try:
                _, messages, _, _ = connection.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
                break
            except BlockingIOError:
                if monotonic() >= deadline:
                    raise DeadlineExceeded("the sidecar did not send its stamps in time") from None
            await sleep(POLL_SECONDS)
    if not messages:
        raise ConnectionResetError("the sidecar hung up")
    descriptors.frombytes(messages[0][2])
    return descriptors[0]
