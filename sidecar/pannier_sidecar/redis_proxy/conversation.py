"""Follows one connection's commands and replies, to know its state and when a write has returned.

It does no I/O. The state changes only with replies, since only Redis knows what it has accepted.
Whatever cannot be followed makes the connection opaque: its bytes still pass, but none is answered
from L1, and any reply may be that of a write.
"""

import re
from collections import deque
from typing import Final

import hiredis

from pannier_sidecar.redis_proxy.commands import Command, Kind
from pannier_sidecar.redis_proxy.copies import Copies
from pannier_sidecar.redis_proxy.framer import ARRAY, ERROR, INCOMPLETE, PUSH, Framer

DEFAULT_USER: Final = b"default"
PING: Final = b"*1\r\n$4\r\nPING\r\n"
# Past this much in unanswered commands, further ones are only counted.
_MAX_REMEMBERED_BYTES: Final = 256 << 10
_COMMAND_BYTES: Final = 300
_KEY_BYTES: Final = 80
# Enough of a reply to tell what it is, and all of a subscription's.
_HEAD_BYTES: Final = 2048
_MAX_SUBSCRIPTIONS: Final = 10_000
_MAX_QUEUED_KEYS: Final = 1000
_FIRST_WORD: Final = re.compile(rb"[*>][34]\r\n\$[0-9]+\r\n([a-z]+)\r\n")
_MESSAGES: Final = (b"message", b"pmessage", b"smessage")
# Redis says these as it turns a connection away, whatever it was sent.
_FAREWELLS: Final = (b"-ERR max number of clients", b"-DENIED")
_QUEUED: Final = b"+QUEUED\r\n"
# Commands that were only counted have no name.
_NEEDS_NO_LOGIN: Final = (b"", b"AUTH", b"HELLO", b"QUIT", b"RESET")


class Conversation:
    def __init__(self, copies: Copies) -> None:
        self.unanswered: deque[Command] = deque()
        self.unanswered_count = 0
        """The client's own, without the proxy's probe."""
        self.unanswered_reads = 0
        self.is_opaque = False
        self.user = DEFAULT_USER
        self.database = 0
        self.is_resp3 = False
        self.is_accepted = False
        """Redis has carried out a command for this user."""
        self.probe: Command | None = None
        """A PING of the proxy's own, whose reply the client must not get."""
        self._copies = copies
        self._framer = Framer()
        self._rest = b""
        """The start of a line whose end has yet to come."""
        self._head = b""
        self._remembered_bytes = 0
        self._may_write_unseen = False
        self._may_swap_unseen = False
        """Any reply may be that of a change which Redis does not announce."""
        self._is_in_transaction = False
        self._is_watching = False
        self._tracks_keys = False
        """The client keeps a cache of its own, so Redis must see each of its reads."""
        self._transaction: Command | None = None
        """Stands for the writes that wait for an EXEC."""
        self._subscriptions: dict[bytes, set[int]] = {}
        """By the command that ends them."""

    @property
    def is_subscribed(self) -> bool:
        return bool(self._subscriptions)

    @property
    def is_plain(self) -> bool:
        """Whether a GET would only return its key's value, once what came before is answered."""
        return not (
            self.is_opaque
            or self._is_in_transaction
            or self._is_watching
            or self._tracks_keys
            or self._subscriptions
        )

    @property
    def is_between_replies(self) -> bool:
        return self._framer.is_between_messages

    def send_probe(self) -> bytes:
        self.probe = Command([b"PING"])
        self.unanswered.append(self.probe)
        return PING

    def note_sent(self, command: Command) -> None:
        kind = command.kind
        if self.is_opaque:
            self._may_write_unseen = True
            self._may_swap_unseen = self._may_swap_unseen or kind is Kind.UNANNOUNCED
            return
        if kind is Kind.OPAQUE:
            self.become_opaque(may_write=b"\0" in command.name)
            return
        self.unanswered_count += 1
        if kind is Kind.SUBSCRIPTION:
            command.replies = len(command.arguments) - 1
        elif kind is not Kind.STATE:
            command.arguments = command.arguments if command.may_block else []
            if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
                self._count_in_last(kind)
                return
        elif self._remembered_bytes > 4 * _MAX_REMEMBERED_BYTES:
            self.become_opaque(may_write=True)
            return
        self._remembered_bytes += _bytes_of(command)
        self.unanswered_reads += command.is_read
        self.unanswered.append(command)

    def become_opaque(self, *, may_write: bool) -> None:
        if not self.is_opaque:
            self._may_write_unseen = self.unanswered_count > 0
            pending = [*self.unanswered, *([self._transaction] if self._transaction else [])]
            self._may_swap_unseen = any(each.kind is Kind.UNANNOUNCED for each in pending)
        self.is_opaque = True
        self._may_write_unseen = self._may_write_unseen or may_write

    def note_unparsed(self, data: bytes) -> None:
        self.become_opaque(may_write=True)
        self._may_swap_unseen = self._may_swap_unseen or b"swapdb" in data.lower()

    def receive(self, data: bytes) -> bytes:
        """Takes Redis's bytes, and returns those that are for the client.

        By then, no copy is left of what the commands that they answer have written.
        """
        data, self._rest = self._rest + data if self._rest else data, b""
        at = 0
        while at < len(data) and (not self.is_opaque or self.probe is not None):
            end = self._framer.end_of(data, at)
            stop = self._framer.resume_at if end == INCOMPLETE else end
            if len(self._head) < _HEAD_BYTES:
                self._head += data[at : min(stop, at + _HEAD_BYTES)]
            if end == INCOMPLETE:
                data, self._rest = data[:stop], data[stop:]
                break
            head, self._head = self._head, b""
            if self._note_reply(head):
                at = end
            else:
                data = data[:at] + data[end:]
        if self._may_swap_unseen:
            self._copies.drop_all()
        elif self.is_opaque and self._may_write_unseen:
            self._copies.doubt()
        return data

    def _count_in_last(self, kind: Kind) -> None:
        """Counts a command with those before it, as one that may have written anything."""
        if self.unanswered[-1].name:
            self.unanswered.append(Command([b""]))
            self._remembered_bytes += _bytes_of(self.unanswered[-1])
        else:
            self.unanswered[-1].replies += 1
        if kind is Kind.UNANNOUNCED:
            self.unanswered[-1].kind = kind

    def _note_reply(self, head: bytes) -> bool:
        """Takes the start of a whole reply. Returns whether the client is to get it."""
        command = self.unanswered[0] if self.unanswered else None
        is_subscribing = command is not None and command.kind is Kind.SUBSCRIPTION
        may_be_news = head[0] == PUSH or (head[0] == ARRAY and not self.is_resp3)
        if may_be_news and (head[0] == PUSH or is_subscribing or self._subscriptions):
            word = match[1] if (match := _FIRST_WORD.match(head)) else b""
            if command is not None and is_subscribing and word == command.name.lower():
                self._note_subscription(command, head)
                return True
            if head[0] == PUSH or word in _MESSAGES:
                return True
        if command is None:
            return True  # Redis says why it is about to hang up.
        if head[0] != ERROR and not self.is_accepted and command.name not in _NEEDS_NO_LOGIN:
            self.is_accepted = True
        if command is self.probe:
            self.probe = None
            self.unanswered.popleft()
            return head.startswith(_FAREWELLS)
        if self._is_in_transaction and head == _QUEUED:
            self._note_queued(command)
        elif command.kind is Kind.STATE:
            self._note_state(command, head)
        else:
            self._copies.note_returned(command)
        command.replies = 0 if is_subscribing else command.replies - 1
        self._end(command)
        return True

    def _end(self, command: Command) -> None:
        """Counts one command as answered."""
        self.unanswered_count -= 1
        if command.replies <= 0:
            self.unanswered.popleft()
            self.unanswered_reads -= command.is_read
            self._remembered_bytes -= _bytes_of(command)

    def _note_subscription(self, command: Command, head: bytes) -> None:
        reader, name = hiredis.Reader(), command.name
        reader.feed(head)
        is_ending = b"UN" in name
        ending = name if is_ending else name.replace(b"SUBSCRIBE", b"UNSUBSCRIBE")
        channels = self._subscriptions.setdefault(ending, set())
        if not (parsed := reader.gets()) or len(channels) >= _MAX_SUBSCRIPTIONS:
            self.become_opaque(may_write=False)
            return
        (channels.discard if is_ending else channels.add)(hash((parsed[1],)))
        if not channels:
            del self._subscriptions[ending]
        # One that names no channel ends them all, each with a reply.
        command.replies = command.replies - 1 if len(command.arguments) > 1 else len(channels)
        if not command.replies:
            self._end(command)

    def _note_queued(self, command: Command) -> None:
        kind = command.kind
        if kind is Kind.SUBSCRIPTION or (kind is Kind.STATE and command.name != b"UNWATCH"):
            self.become_opaque(may_write=True)
        if (writes := self._transaction) is None:
            writes = self._transaction = Command([b"DEL"])
        if kind is Kind.WRITE and len(writes.keys) < _MAX_QUEUED_KEYS:
            writes.keys += command.keys
        elif kind is Kind.UNANNOUNCED:
            writes.kind = kind
        elif (kind is Kind.WRITE or kind is Kind.UNKNOWN) and writes.kind is Kind.WRITE:
            writes.kind = Kind.UNKNOWN

    def _note_state(self, command: Command, head: bytes) -> None:
        name, arguments = command.name, command.arguments
        if name == b"EXEC" and self._is_in_transaction:
            # An EXEC that is refused ends its transaction too.
            if self._transaction is not None:
                self._copies.note_returned(self._transaction)
            self._end_transaction()
        elif head[0] == ERROR:
            if name == b"HELLO" and len(arguments) > 2:
                # Its login may have taken effect before another of its options failed.
                self.user = b""
        elif name == b"MULTI":
            self._is_in_transaction = True
        elif name == b"DISCARD":
            self._end_transaction()
        elif name == b"WATCH" or name == b"UNWATCH":
            self._is_watching = name == b"WATCH"
        elif name == b"SELECT":
            self.database = int(arguments[1])
        elif name == b"AUTH":
            self.user, self.is_accepted = arguments[1] if len(arguments) > 2 else DEFAULT_USER, True
        elif name == b"HELLO":
            self._note_hello(arguments, head)
        elif name == b"RESET":
            self._end_transaction()
            self._subscriptions.clear()
            self.user, self.database = DEFAULT_USER, 0
            self.is_resp3 = self.is_accepted = self._tracks_keys = False
        elif name == b"CLIENT" and command.subcommand == b"TRACKING":
            self._tracks_keys = arguments[2].upper() != b"OFF"

    def _note_hello(self, arguments: list[bytes], head: bytes) -> None:
        # Redis refuses it unless the connection has logged in, or needs no login.
        self.is_resp3, self.is_accepted, at = head[0] != ARRAY, True, 2
        while at + 1 < len(arguments):
            if is_login := arguments[at].upper() == b"AUTH":
                self.user = arguments[at + 1]
            elif arguments[at].upper() != b"SETNAME":
                # Redis reads an option only up to a zero byte, so this may be a login too.
                self.user = b""
                return
            at += 3 if is_login else 2

    def _end_transaction(self) -> None:
        self._is_in_transaction = self._is_watching = False
        self._transaction = None


def _bytes_of(command: Command) -> int:
    size = _COMMAND_BYTES
    for key in command.keys:
        size += len(key) + _KEY_BYTES
    for argument in command.arguments:
        size += len(argument) + _KEY_BYTES
    return size
