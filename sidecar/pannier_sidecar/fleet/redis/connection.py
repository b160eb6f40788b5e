"""One connection to one Redis server.

A connection never reconnects and never resends a command that may have run. Whoever holds one
therefore knows that it still speaks to the same server process, which makes a restart or a failover
impossible to miss.

A command on an idle connection is written at once. While replies are awaited, the commands of one
turn of the loop are written together.
"""

import asyncio
import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Final, TypeVar, cast

import hiredis

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.redis.scripts import Script

Address = tuple[str, int]
Argument = str | bytes | int
Reply = asyncio.Future[Any]
Row = tuple[list[bytes | None], int]
"""A hash's fields, and its server's clock in µs just after they were read."""
OnReplies = Callable[[list[Any]], None]
Result = TypeVar("Result")

HUNG_UP: Final = "the server closed the connection"
# Silence is counted in several ticks, so that a pause of this process is not blamed on Redis.
TICKS_PER_TIMEOUT: Final = 4

_TIME: Final = b"*1\r\n$4\r\nTIME\r\n"
_INCOMPLETE: Final = object()
_FORBIDDEN: Final = re.compile(
    r"NOPERM|permission|can't run|unknown (redis )?command|not (allowed|supported)|unsupported",
    re.IGNORECASE,
)


class Refused(Unavailable):
    """Redis answered with an error. The connection goes on."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.is_full = ": OOM " in message
        self.is_forbidden = bool(_FORBIDDEN.search(message))
        """Whether the server or its user does not allow the command, rather than being busy."""


class Unsent(Unavailable):
    """The command's server is away, so it has not run and never will."""


class Redirected(Refused):
    """A Cluster node does not serve the key."""

    def __init__(self, error: str) -> None:
        kind, _, address = error.split(" ", 2)
        super().__init__(f"the key's slot is at {address}, another node of a Cluster")
        host, _, port = address.rpartition(":")
        self.address: Address = host, int(port)
        self.is_permanent = kind == "MOVED"


class CrossSlot(Refused):
    """The command's keys are in different slots of a sharded Redis, so it has not run."""


class _UnknownScript(Refused):
    """Redis has forgotten the script, and so has not run it."""


def unheeded(future: asyncio.Future[Result]) -> asyncio.Future[Result]:
    """Lets a future fail quietly if nobody awaits it."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


class Connection(asyncio.Protocol):
    """Replies come in the order of the calls. Cancelling one harms nothing."""

    _transport: asyncio.Transport

    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.failure: Unavailable | None = None
        self.on_close: Callable[[Unavailable], object] | None = None
        self.on_message: Callable[[bytes, bytes], object] | None = None
        """Takes the channel and the message. Set it before subscribing."""
        self.on_cross_slot: Callable[[], object] = lambda: None
        self.after_replies: Callable[[], object] | None = None
        """Called once the replies that came together have been handed over."""
        self.repeats = 0
        """How often a script that Redis had forgotten was sent again."""
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(replyError=partial(_refusal, name), notEnoughData=_INCOMPLETE)
        self._awaited: deque[tuple[int, OnReplies]] = deque()
        """For each pipeline that was sent, how many replies it has and who takes them."""
        self._replies: list[Any] = []
        self._unsent: list[bytes] | None = None
        """A list while commands are being gathered for one write."""
        self._known_scripts: set[Script] = set()
        self._silent_ticks = 0
        self._watchdog: asyncio.TimerHandle | None = None

    def call(self, *command: Argument) -> Reply:
        reply = self._loop.create_future()
        self._send(pack_command(command), 1, partial(_settle, reply))
        return reply

    def run(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Reply:
        """Runs a script.

        If Redis has forgotten the script, it runs after the commands that were sent since.
        """
        reply = self._loop.create_future()
        self._evaluate(script, [(len(keys), *keys, *arguments)], partial(_settle, reply))
        return reply

    def read_hashes(
        self, keys: Sequence[str], fields: Sequence[str]
    ) -> asyncio.Future[list[Row | Unavailable]]:
        """Each key's row, or its failure. The future itself never fails.

        To put a command in front, such as a replica's XRANGE, `call` it first within one
        `with connection.pipeline()`. Its reply is done by the time that this future is.
        """
        rows = self._loop.create_future()
        before, after = _hmget_around_key(tuple(fields))
        commands = [
            b"%b%d\r\n%b%b" % (before, len(key), key, after) for key in map(str.encode, keys)
        ]
        commands.append(_TIME)
        self._send(b"".join(commands), len(commands), partial(_settle_rows, rows))
        return rows

    def run_on_keys(
        self,
        script: Script,
        keys: Sequence[str],
        common: Sequence[Argument],
        each: Sequence[Sequence[Argument]],
        *,
        one_by_one: bool = False,
        in_full: bool = False,
    ) -> asyncio.Future[list[Any]]:
        """Each key's reply, or its Unavailable. The future itself never fails.

        ARGV is `common` and then each key's arguments. The script returns an array with a reply for
        each key, where an error stands for that key alone. With `one_by_one`, which a Cluster
        needs, each key has a call of its own. With `in_full`, each call carries the script's
        source, so none has to be sent again and they run in order.
        """
        results = self._loop.create_future()
        if not keys:
            results.set_result([])
            return results
        if one_by_one:
            calls = [(1, key, *common, *own) for key, own in zip(keys, each, strict=True)]
        else:
            calls = [(len(keys), *keys, *common, *[argument for own in each for argument in own])]
        on_replies = partial(_settle_keys, results, len(keys) // len(calls))
        self._evaluate(script, calls, on_replies, in_full)
        return results

    @contextmanager
    def pipeline(self) -> Iterator[None]:
        """Writes the block's commands together as soon as it ends. It must not await."""
        self._unsent = self._unsent or []
        try:
            yield
        finally:
            self._flush()

    def follow_ask(self) -> None:
        """Lets the next command into a slot that this Cluster node is still importing."""
        self.call("ASKING")
        # ASKING covers one command, so a script has no second chance and must go in full.
        self._known_scripts.clear()

    def close(self, reason: object = "the connection was closed") -> None:
        if self.failure is not None:
            return
        self.failure = Unavailable(f"Redis at {self.name}: {reason}")
        self._transport.abort()
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._replies.clear()
        while self._awaited:
            count, on_replies = self._awaited.popleft()
            on_replies([Unavailable(self.failure.message)] * count)
        if self.on_close is not None:
            self.on_close(self.failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(exc or HUNG_UP)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            received = list(iter(self._reader.gets, _INCOMPLETE))
        except (hiredis.ProtocolError, ValueError, TypeError):
            self.close("its answer is not in Redis's protocol")
            return
        if self.on_message is not None:
            received = _without_messages(received, self.on_message)
        if not received:
            return
        self._silent_ticks = 0
        replies, awaited = self._replies, self._awaited
        replies += received
        while awaited and len(replies) >= awaited[0][0]:
            count, on_replies = awaited.popleft()
            own = replies[:count]
            del replies[:count]
            on_replies(own)
        if replies and not awaited:
            # A server that turns a connection away says why before it is asked anything.
            is_refusal = isinstance(replies[0], Refused)
            self.close(replies[0].message if is_refusal else "it answered what nobody asked")
        if self.after_replies is not None:
            self.after_replies()

    def _send(self, commands: bytes, count: int, on_replies: OnReplies) -> None:
        if self.failure is None and self._transport.is_closing():
            self.connection_lost(None)
        if self.failure is not None:
            on_replies([Unavailable(self.failure.message)] * count)
            return
        self._awaited.append((count, on_replies))
        if self._unsent is not None:
            self._unsent.append(commands)
        elif len(self._awaited) == 1:
            self._transport.write(commands)
        else:
            self._unsent = [commands]
            self._loop.call_soon(self._flush)
        if self._watchdog is None:
            self._silent_ticks = 0
            self._watchdog = self._loop.call_later(self._timeout / TICKS_PER_TIMEOUT, self._watch)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, None
        if unsent and not self._transport.is_closing():
            self._transport.write(b"".join(unsent))

    def _evaluate(
        self,
        script: Script,
        calls: list[tuple[Argument, ...]],
        on_replies: OnReplies,
        in_full: bool = False,
    ) -> None:
        commands = []
        for call in calls:
            if script in self._known_scripts and not in_full:
                commands.append(pack_command(("EVALSHA", script.sha, *call)))
            else:
                commands.append(pack_command(("EVAL", script.source, *call)))
                self._known_scripts.add(script)

        def repeat_unknown(replies: list[Any]) -> None:
            if type(replies[0]) is CrossSlot:
                self.on_cross_slot()
            unknown = [at for at, reply in enumerate(replies) if type(reply) is _UnknownScript]
            if not unknown:
                on_replies(replies)
                return

            def merge(repeated: list[Any]) -> None:
                for at, reply in zip(unknown, repeated, strict=True):
                    replies[at] = reply
                on_replies(replies)

            self.repeats += 1
            # Behind one address, each call may be for another shard that lacks the script.
            self._evaluate(script, [calls[at] for at in unknown], merge, in_full=True)

        self._send(b"".join(commands), len(commands), repeat_unknown)

    def _watch(self) -> None:
        self._watchdog = None
        self._silent_ticks += 1
        if self._awaited and self._silent_ticks > TICKS_PER_TIMEOUT:
            self.close(f"no answer within {self._timeout:g} s")
        elif self._awaited:
            self._watchdog = self._loop.call_later(self._timeout / TICKS_PER_TIMEOUT, self._watch)


def pack_command(command: tuple[Argument, ...]) -> bytes:
    """Encodes a command. Compiled, this takes a quarter of the time of hiredis's encoder."""
    parts = [b"*%d\r\n" % len(command)]
    for argument in command:
        if isinstance(argument, str):
            data = argument.encode()
        else:
            data = argument if isinstance(argument, bytes) else b"%d" % argument
        parts.append(b"$%d\r\n%b\r\n" % (len(data), data))
    return b"".join(parts)


def _refusal(name: str, error: str) -> Refused:
    if error.startswith(("MOVED ", "ASK ")):
        return Redirected(error)
    kind = _UnknownScript if error.startswith("NOSCRIPT ") else Refused
    if error.removeprefix("ERR ").startswith("CROSSSLOT"):
        kind = CrossSlot
    # Redis quotes an unknown command's arguments, which may hold a value or a password.
    reason = error.partition(", with args beginning with")[0]
    return kind(f"Redis at {name} refused a command: {reason[:200]}")


def _without_messages(received: list[Any], hear: Callable[[bytes, bytes], object]) -> list[Any]:
    replies = []
    for item in received:
        if type(item) is list and len(item) == 3 and item[0] == b"message":
            hear(item[1], item[2])
        else:
            replies.append(item)
    return replies


@lru_cache(maxsize=4096)
def _hmget_around_key(fields: tuple[str, ...]) -> tuple[bytes, bytes]:
    """An HMGET's bytes before its key's length, and after its key."""
    before, _, after = pack_command(("HMGET", "", *fields)).partition(b"$0\r\n")
    return before + b"$", after


def _settle(reply: Reply, replies: list[Any]) -> None:
    if reply.done():
        return
    if isinstance(replies[0], Unavailable):
        reply.set_exception(replies[0])
        reply.exception()  # Marks it as seen, since not every reply is awaited.
    else:
        reply.set_result(replies[0])


def _settle_rows(rows: Reply, replies: list[Any]) -> None:
    if rows.done():
        return
    time = replies.pop()
    try:
        now_us = int(time[0]) * 1_000_000 + int(time[1])
    except (TypeError, ValueError, LookupError):
        failure = time if isinstance(time, Unavailable) else Unavailable("Redis gave no time")
        rows.set_result([failure] * len(replies))
    else:
        rows.set_result([(row, now_us) if type(row) is list else row for row in replies])


def _settle_keys(results: Reply, keys_per_call: int, replies: list[Any]) -> None:
    if results.done():
        return
    by_key: list[Any] = []
    for reply in replies:
        by_key += [reply] * keys_per_call if isinstance(reply, Unavailable) else reply
    results.set_result(by_key)


# Pauses between attempts, drawn at random so that a fleet does not return all at once.


FIRST_PAUSE: Final = 0.1
LONGEST_PAUSE: Final = 1.0


class Backoff:
    def __init__(self) -> None:
        self._ceiling = FIRST_PAUSE

    def reset(self) -> None:
        self._ceiling = FIRST_PAUSE

    def pause(self) -> float:
        ceiling, self._ceiling = self._ceiling, min(2 * self._ceiling, LONGEST_PAUSE)
        return random.uniform(ceiling / 10, ceiling)
