"""The blocking client."""

from collections.abc import Generator
from typing import Any, Self, TypeVar, overload

from pannier.base import BaseClient
from pannier.codecs import BYTES, Codec
from pannier.io.runtime import blocking, finish
from pannier.io.threads import Threads
from pannier.namespace import BaseNamespace
from pannier.values import Change

T = TypeVar("T")


class Namespace(BaseNamespace[T]):
    def get(
        self, key: str, *, consistency_token: str = "", timeout: float | None = None
    ) -> T | None:
        """The key's value, or None if it is not found or not cached."""
        if consistency_token:
            return self.read(key, consistency_token=consistency_token, timeout=timeout).value
        if (copy := self._near_hit(key)) is None:
            return finish(self._get(key, timeout))
        return copy.value if self._is_raw else self._decode(copy.value)  # type: ignore[return-value]

    read = blocking(BaseNamespace[T]._read)
    get_many = blocking(BaseNamespace[T]._get_many)
    read_many = blocking(BaseNamespace[T]._read_many)
    get_or_load = blocking(BaseNamespace[T]._get_or_load)
    get_or_load_many = blocking(BaseNamespace[T]._get_or_load_many)
    set = blocking(BaseNamespace[T]._set)
    set_many = blocking(BaseNamespace[T]._set_many)
    add = blocking(BaseNamespace[T]._add)
    increment = blocking(BaseNamespace[T]._increment)
    touch = blocking(BaseNamespace[T]._touch)
    delete = blocking(BaseNamespace[T]._delete)
    invalidate = blocking(BaseNamespace[T]._invalidate)
    prewarm = blocking(BaseNamespace[T]._prewarm)

    def watch(self) -> Generator[Change]:
        """Yields invalidations for good. It begins with `missed`, as it does after any break."""
        changes = self._watch()
        try:
            while True:
                yield finish(changes.asend(None))
        finally:
            finish(changes.aclose())


class Client(BaseClient):
    """Make one for the process: it is safe across threads and `fork`."""

    _runtime = Threads

    @overload
    def namespace(self, name: str) -> Namespace[bytes]: ...
    @overload
    def namespace(self, name: str, codec: Codec[T]) -> Namespace[T]: ...
    def namespace(self, name: str, codec: Codec[Any] = BYTES) -> Namespace[Any]:
        return Namespace(self._link, name, codec)

    moment = blocking(BaseClient._moment)
    close = blocking(BaseClient._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
