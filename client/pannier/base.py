"""What Client and AsyncClient share: their settings and their counts."""

import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakKeyDictionary

from pannier.errors import PannierError
from pannier.health import NEEDS_ANSWER
from pannier.io import forks
from pannier.io.runtime import Runtime, Target, parse_address
from pannier.link import LAST_TRY_SECONDS, Resender, SidecarLink, resender_of
from pannier.near import NearCache
from pannier.off import OFF, turned_off
from pannier.values import Stats

if TYPE_CHECKING:
    from ssl import SSLContext

DEFAULT_ADDRESS = "127.0.0.1:7420"

# For `pannier.testing`, which leads an application's clients to each test's sidecar.
links: WeakKeyDictionary[SidecarLink, type[Runtime]] = WeakKeyDictionary()
on_new_link: list[Callable[[SidecarLink], None]] = []


class BaseClient:
    _runtime: ClassVar[type[Runtime]]

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float = 5,
        load_timeout: float = 60,
        connect_wait: float = 2,
        near_cache_bytes: int = 32 << 20,
        token: str | None = None,
        tls: "SSLContext | None" = None,
    ) -> None:
        """Connects on first use. Times are in seconds.

        address: `host:port` or `unix:///path`; by default $PANNIER_ADDRESS, or 127.0.0.1:7420.
        With `off` the client caches nothing, and needs no sidecar.
        timeout: for each request to the sidecar.
        load_timeout: how long `get_or_load` waits for another caller's load.
        connect_wait: how long calls wait for a sidecar that is starting. For one that is
        restarting they wait half of that, or an eighth if they can fall back.
        near_cache_bytes: the near cache's bound; 0 turns it off.
        token, tls: for a `host:port` that asks for them. The token defaults to $PANNIER_TOKEN.
        """
        if not (timeout > 0 and load_timeout > 0):
            raise ValueError("timeout and load_timeout must be more than 0")
        if not (connect_wait >= 0 and near_cache_bytes >= 0):
            raise ValueError("connect_wait and near_cache_bytes must be 0 or more")
        address = (address or os.environ.get("PANNIER_ADDRESS") or DEFAULT_ADDRESS).strip()
        runtime, resender = route_to(address, self._runtime, token, tls)
        near = NearCache(near_cache_bytes)
        self._link = SidecarLink(
            address, runtime, near, resender, timeout, load_timeout, connect_wait
        )
        links[self._link] = self._runtime
        for callback in on_new_link:
            callback(self._link)

    @property
    def address(self) -> str:
        return self._link.address

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    @property
    def near_cache_used_bytes(self) -> int:
        return self._link.near.used_bytes

    def stats(self) -> Stats:
        """The client's counts, for your own metrics. It asks the sidecar nothing."""
        forks.notice()
        link = self._link
        counts, backlog, is_on = link.counts, link.resender.backlog, link.address.lower() != OFF
        return Stats(
            near_hits=link.near.hits,
            sidecar_hits=counts.sidecar_hits,
            loads=counts.loads,
            # A client that is off loads as if its sidecar were away, which is no failure.
            fallbacks=counts.fallbacks if is_on else 0,
            errors=counts.errors if is_on else 0,
            too_large=counts.too_large,
            lost_invalidations=backlog.lost,
            kept_invalidations=len(backlog),
            connected=is_on and link.health.is_connected,
        )

    async def _moment(self, *, timeout: float | None = None) -> int:
        """The present moment. Take it before reading a value, and pass it to `set` as `as_of`."""
        return await self._link.clock.now(timeout, NEEDS_ANSWER)

    async def _close(self) -> None:
        """Closes the connections and empties the near cache. A later call connects again.

        Kept invalidations get one more try, and the process goes on keeping those that fail it.
        """
        link = self._link
        forks.notice()
        try:
            if link.resender.backlog.unsent:
                with suppress(PannierError):
                    await link.resender.send(link, monotonic() + LAST_TRY_SECONDS, NEEDS_ANSWER)
        finally:
            link.clock.stop_asking()
            link.health.forget_trouble()
            link.near.clear()
            try:
                await link.report_near_hits()
            finally:
                await link.runtime.close()


def route_to(
    address: str, runtime: type[Runtime], token: str | None = None, tls: "SSLContext | None" = None
) -> tuple[Runtime, Resender]:
    token = (os.environ.get("PANNIER_TOKEN", "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("a token is printable ASCII")
    runtime, place = (
        (turned_off(runtime), "") if address.lower() == OFF else (runtime, parse_address(address))
    )
    if isinstance(place, str):
        token, tls = "", None  # A sidecar's unix socket takes neither.
    if tls is not None:
        tls.set_alpn_protocols(["h2"])
    target = Target(place, token, tls)
    return runtime(target), resender_of(target)
