"""`@cached`: a function's results, kept in a namespace."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from pannier.call_keys import CallKeys
from pannier.client import Namespace
from pannier.functions import Names, meaning_of, names_in, own_name
from pannier.io.runtime import finish
from pannier.methods import CachedMethod
from pannier.plain_keys import PlainKeys
from pannier.values import Receipt, Record, Ttl, expiry_of, names_of

if TYPE_CHECKING:
    from pannier.async_client import AsyncNamespace

P = ParamSpec("P")
R = TypeVar("R")
# With a plain None in its place, mypy gives up on any result whose type holds an Any.
Absent = TypeVar("Absent", bound=None)
R_co = TypeVar("R_co", covariant=True)
Done = TypeVar("Done", covariant=True)


class Cached(Protocol[P, R_co, Done]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def __get__(self, instance: object, owner: object = None) -> "Cached[..., R_co, Done]": ...

    def key(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The key of the result for these arguments."""

    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> Done:
        """Invalidates the result for these arguments."""

    def invalidate_all(self) -> Done:
        """Invalidates the results for all arguments."""


_CachedAsync: TypeAlias = Cached[P, Coroutine[Any, Any, R], Coroutine[Any, Any, Receipt]]


# Callers get a Record's value. Type checkers need an overload for each way to return one.
class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Record[R]], /) -> Cached[P, R, Receipt]: ...
    @overload
    def __call__(
        self, function: Callable[P, Record[R] | Absent], /
    ) -> Cached[P, R | Absent, Receipt]: ...
    @overload
    def __call__(self, function: Callable[P, Record[R] | R], /) -> Cached[P, R, Receipt]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R, Receipt]: ...


class _AsyncDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[Record[R]]], /) -> _CachedAsync[P, R]: ...
    @overload
    def __call__(
        self, function: Callable[P, Awaitable[Record[R] | Absent]], /
    ) -> _CachedAsync[P, R | Absent]: ...
    @overload
    def __call__(
        self, function: Callable[P, Awaitable[Record[R] | R]], /
    ) -> _CachedAsync[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, Awaitable[R]], /) -> _CachedAsync[P, R]: ...


@overload
def cached(
    namespace: Namespace[Any],
    *,
    name: str | None = None,
    key: str | Callable[..., object] | None = None,
    tags: Iterable[str] | Callable[..., Iterable[str]] = (),
    ttl: Ttl = None,
) -> _Decorator: ...
@overload
def cached(
    namespace: "AsyncNamespace[Any]",
    *,
    name: str | None = None,
    key: str | Callable[..., object] | None = None,
    tags: Iterable[str] | Callable[..., Iterable[str]] = (),
    ttl: Ttl = None,
) -> _AsyncDecorator: ...
def cached(
    namespace: Any,
    *,
    name: str | None = None,
    key: str | Callable[..., object] | None = None,
    tags: Iterable[str] | Callable[..., Iterable[str]] = (),
    ttl: Ttl = None,
) -> Any:
    """Caches a plain function in a Client's namespace, or an async one in an AsyncClient's.

    name: starts each key; by default the function's module and qualified name.
    key: takes the function's arguments and returns what tells calls apart; by default, all of them.
    A template such as "{tenant}/{id}" is the whole key instead, which an outbox can invalidate.
    tags: templates such as "user:{user_id}", or a function of the arguments.
    """
    if not (key is None or isinstance(key, str) or callable(key)):
        raise TypeError('key is a template, such as "{a}/{b}", or a function of the arguments')
    if name and isinstance(key, str):
        raise TypeError("a template is the whole key: leave name out, or start the key with it")
    expiry_of(ttl)
    tags_or_templates = tags if callable(tags) else names_of(tags)

    def decorate(function: Callable[..., Any]) -> Any:
        is_async = inspect.iscoroutinefunction(function)
        if is_async == isinstance(namespace, Namespace):
            needed = "AsyncClient" if is_async else "Client"
            raise TypeError(f"{function!r} needs a namespace of pannier.{needed}")
        keys: CallKeys
        if isinstance(key, str):
            keys = PlainKeys(namespace, function, key, tags_or_templates)
        else:
            prefix = name or own_name(function)
            keys = CallKeys(
                namespace, function, prefix, key, tags_or_templates, has_own_name=not name
            )

        def look_up(*args: Any, **kwargs: Any) -> Any:
            its_key, its_tags = keys.of(args, kwargs)
            if not its_key:
                running = _run_uncached(namespace, lambda: function(*args, **kwargs))
                return running if is_async else finish(running)
            return namespace.get_or_load(
                its_key, lambda _: function(*args, **kwargs), tags=its_tags, ttl=ttl
            )

        async def look_up_async(*args: Any, **kwargs: Any) -> Any:
            return await look_up(*args, **kwargs)

        wrapper: Any = functools.wraps(function)(look_up_async if is_async else look_up)
        wrapper._cached_keys, wrapper.key = keys, keys.key
        wrapper.invalidate = lambda *args, **kw: keys.invalidate([keys.call_name(*args, **kw)])
        wrapper.invalidate_all = lambda: namespace.invalidate(tags=[keys.function_tag])
        # With other tags it has other keys, and counts as another release of the function.
        release = meaning_of(tags_or_templates)
        names = names_in.setdefault(namespace._reader.copies, Names())
        if isinstance(keys, PlainKeys):
            # The key leaves out a closure's constants and the tags, so those must be the same.
            if not names.take_given(keys.shape, function, [key, keys.fixed], wrapper):
                raise TypeError(f"another function has keys like {key!r}: start each with a word")
        elif not (
            names.take_given((prefix, release, keys.fixed), function, key, wrapper)
            if name
            else names.take_own((prefix, release), function, key)
        ):
            raise TypeError(f"{prefix} is cached twice: pass each its own name=... to @cached")
        return CachedMethod(wrapper) if keys.may_be_method else wrapper

    return decorate


async def _run_uncached(namespace: Any, call: Callable[[], Any]) -> Any:
    """The result passes through the codec, as a cached one does."""
    fill = namespace._fill_of(await namespace._link.runtime.resolve(call()), (), None)
    return namespace._decode(fill.record.value) if fill.HasField("record") else None
