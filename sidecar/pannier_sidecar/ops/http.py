"""The read-only HTTP port: /metrics and /healthz."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from pannier_sidecar.config.fields import split_host_port

# A scrape writes this many lines in one turn of the loop, which takes about a millisecond.
LINES_PER_TURN = 1000


class OpsServer:
    def __init__(self, metric_lines: Callable[[], Iterator[str]]) -> None:
        self._metric_lines = metric_lines
        self._turn = asyncio.Lock()
        app = web.Application()
        app.add_routes([web.get("/healthz", self._health), web.get("/metrics", self._metrics)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start(self, address: str) -> str:
        """Returns the address that it is bound to."""
        await self._runner.setup()
        await web.TCPSite(self._runner, *split_host_port(address)).start()
        return f"{address.rpartition(':')[0]}:{self._runner.addresses[0][1]}"

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _health(self, request: web.Request) -> web.Response:
        # Asking Redis or an origin here would let their outage take every pod out of service.
        return web.Response(text="ok\n")

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        await response.prepare(request)
        lines = self._metric_lines()
        with suppress(ConnectionError):  # The scraper gave up.
            while request.method == "GET" and (text := await self._take_slice(lines)):
                await response.write(text.encode())
        return response

    async def _take_slice(self, lines: Iterator[str]) -> str:
        """However many scrapes are under way, a turn of the loop renders one slice."""
        async with self._turn:
            await asyncio.sleep(0)
            return "".join(islice(lines, LINES_PER_TURN))
