"""What one kind of origin implements, and what the kinds share: errors, connections and escapes.

The gateway adds queueing, limits and timeouts.
"""

import asyncio
import random
import re
import string
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Final, Generic, Protocol, TypeVar
from urllib.parse import quote

from mypy_extensions import mypyc_attr

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import OnPage, Written
from pannier_sidecar.config.settings import LimitSettings

# What a Get reply needs beside its value.
ENVELOPE_BYTES: Final = 256
_MAX_VERSION: Final = 2**64 - 1
# A name is looked up only for a new connection, so a busy one would keep its address for ever.
MAX_CONNECTION_SECONDS = 60.0

Results = Mapping[str, "Record | SourceError"]
Versions = Mapping[str, "Written | SourceError"]


class SourceError(CacheError):
    """A request failed, or one of its keys did."""

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        is_outage: bool = False,
        is_refused_connection: bool = False,
        may_split: bool = False,
        retry_after: float = 0,
    ) -> None:
        super().__init__(code, message)
        self.is_outage = is_outage
        """The origin may be down or overloaded, so the breaker counts it."""
        self.is_refused_connection = is_refused_connection
        """Nothing listens at the origin's address, so asking again costs it nothing."""
        self.may_split = may_split
        """Fewer keys at a time may succeed."""
        self.retry_after = retry_after
        """The seconds for which the origin has asked to be left alone."""


Abort = Callable[[SourceError | None], None]
"""Gives a request up. It ends at once with the error, or with None in silence."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Source(ABC):
    batch_keys = 1
    """The most keys that the next request should carry."""
    write_batch_keys = 1

    @abstractmethod
    async def fetch(self, keys: Sequence[str]) -> Results:
        """Makes one request for distinct keys. Returns a result for each, or raises SourceError."""

    async def store(self, records: Mapping[str, Record]) -> Versions:
        """Makes one request. Returns a result for each key, or raises SourceError.

        INVALID_ARGUMENT and FAILED_PRECONDITION mean that the origin refused the write.
        """
        raise SourceError(Code.FAILED_PRECONDITION, "the origin is read-only")

    async def list_keys(self, on_page: OnPage) -> None:
        """Hands over every key. Raises SourceError unless the listing is whole."""
        raise SourceError(Code.FAILED_PRECONDITION, "this type of origin does not list its keys")

    @abstractmethod
    async def close(self) -> None: ...


@mypyc_attr(allow_interpreted_subclasses=True)
class DirectSource(Source):
    """A source of single keys that can spare a load the cost of a task."""

    @abstractmethod
    def start(self, key: str, on_end: Callable[[Record | SourceError], None]) -> Abort:
        """Makes one request. `on_end` is called once, and not from inside this call."""


def connection_lifetime() -> float:
    """Seconds for which a new connection takes requests. They vary, so that few end together."""
    return MAX_CONNECTION_SECONDS * random.uniform(0.75, 1)


def outage(message: str, cause: OSError | None = None) -> SourceError:
    is_refused = isinstance(cause, ConnectionRefusedError)
    return SourceError(Code.UNAVAILABLE, message, is_outage=True, is_refused_connection=is_refused)


def surprise(error: BaseException, code: Code) -> SourceError:
    """Names only the type, since a library's message may quote a URL, a header or a body."""
    message = f"the request to the origin failed with {type(error).__name__}"
    return SourceError(code, message, is_outage=True)


def parse_version(text: str) -> int | None:
    is_version = re.fullmatch("[0-9]{1,20}", text) and int(text) <= _MAX_VERSION
    return int(text) if is_version else None


def largest_value(limits: LimitSettings) -> int:
    return limits.max_message_bytes - ENVELOPE_BYTES


def too_large(limits: LimitSettings, *, may_split: bool = False) -> SourceError:
    return SourceError(
        Code.RESOURCE_EXHAUSTED,
        f"the origin's value does not fit limits.max_message_bytes ({limits.max_message_bytes})",
        may_split=may_split,
    )


# Lets the namespaces that have one origin share their connections to it.


class Closable(Protocol):
    async def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Shared(Generic[T]):
    """Keeps one object for each key, and closes it when its last user has let go."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, T] = {}
        self._users = Counter[T]()

    def acquire(self, key: Hashable, create: Callable[[], T]) -> T:
        key = asyncio.get_running_loop(), key
        if key not in self._by_key:
            self._by_key[key] = create()
        self._users[self._by_key[key]] += 1
        return self._by_key[key]

    async def release(self, shared: T) -> None:
        self._users[shared] -= 1
        if not self._users[shared]:
            del self._users[shared]
            self._by_key = {key: it for key, it in self._by_key.items() if it is not shared}
            await shared.close()


# How a key's part stays text inside a URL or a header.


# Left out: the escape itself, and what quotes or separates the items of a header.
_SAFE_IN_HEADER: Final = " " + "".join(sorted(set(string.punctuation) - set('%,;"\\')))
_is_plain: Final = re.compile(r"[A-Za-z0-9_-]+").fullmatch


def escape_for_url(part: str) -> str:
    return part if _is_plain(part) else quote(part, safe="")


def escape_for_header(part: str) -> str:
    # A server trims the spaces around a value.
    is_padded = part.startswith(" ") or part.endswith(" ")
    return quote(part, safe=_SAFE_IN_HEADER.strip() if is_padded else _SAFE_IN_HEADER)
