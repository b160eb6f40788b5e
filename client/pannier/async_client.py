"""The asyncio client."""

from typing import Any, Self, TypeVar, overload

from pannier.base import BaseClient
from pannier.codecs import BYTES, Codec
from pannier.io.tasks import Tasks
from pannier.namespace import BaseNamespace

T = TypeVar("T")


class AsyncNamespace(BaseNamespace[T]):
    async def get(
        self, key: str, *, consistency_token: str = "", timeout: float | None = None
    ) -> T | None:
        """The key's value, or None if it is not found or not cached."""
        if consistency_token:
            return (
                await self._read(key, consistency_token=consistency_token, timeout=timeout)
            ).value
        if (copy := self._near_hit(key)) is None:
            return await self._get(key, timeout)
        return copy.value if self._is_raw else self._decode(copy.value)  # type: ignore[return-value]

    read = BaseNamespace[T]._read
    get_many = BaseNamespace[T]._get_many
    read_many = BaseNamespace[T]._read_many
    get_or_load = BaseNamespace[T]._get_or_load
    get_or_load_many = BaseNamespace[T]._get_or_load_many
    set = BaseNamespace[T]._set
    set_many = BaseNamespace[T]._set_many
    add = BaseNamespace[T]._add
    increment = BaseNamespace[T]._increment
    touch = BaseNamespace[T]._touch
    delete = BaseNamespace[T]._delete
    invalidate = BaseNamespace[T]._invalidate
    prewarm = BaseNamespace[T]._prewarm
    watch = BaseNamespace[T]._watch


class AsyncClient(BaseClient):
    """Make one for the process: it follows its callers across event loops, threads and `fork`."""

    _runtime = Tasks

    @overload
    def namespace(self, name: str) -> AsyncNamespace[bytes]: ...
    @overload
    def namespace(self, name: str, codec: Codec[T]) -> AsyncNamespace[T]: ...
    def namespace(self, name: str, codec: Codec[Any] = BYTES) -> AsyncNamespace[Any]:
        return AsyncNamespace(self._link, name, codec)

    moment = BaseClient._moment
    close = BaseClient._close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
