"""HTTP origins for the long runs."""

import asyncio
import functools
import struct
import zlib
from contextlib import suppress

from aiohttp import web

SIZES = {"small": 100, "medium": 2000, "large": 1_000_000}


async def serve_origin(world, handler):
    """Returns the settings of an HTTP origin that answers with `handler`."""
    app = web.Application()
    app.add_routes([web.get("/{key}", handler), web.put("/{key}", handler)])
    # Idle connections close soon, so that a sidecar at rest has a fixed number of descriptors.
    runner = web.AppRunner(
        app, access_log=None, keepalive_timeout=2, shutdown_timeout=0.01, handler_cancellation=True
    )
    await runner.setup()
    world.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return {"type": "http", "url": f"http://127.0.0.1:{runner.addresses[0][1]}/{{key}}"}


async def misbehave(request):
    """The key's first word says how."""
    kind = request.match_info["key"].partition("-")[0]
    if kind in SIZES:
        return web.Response(body=bytes(SIZES[kind]))
    if kind == "busy":
        return web.Response(status=429, headers={"Retry-After": "30"})
    if kind == "slow":
        await asyncio.sleep(4)
        return web.Response(body=b"v")
    if kind == "late":
        await asyncio.sleep(1)
        return web.Response(body=bytes(SIZES["large"]))
    if kind == "hang":
        await asyncio.Event().wait()
    response = web.StreamResponse(headers={"Content-Encoding": "gzip"} if kind == "gzip" else {})
    await response.prepare(request)
    with suppress(ConnectionError):
        if kind == "gzip":
            await response.write(compressed_zeros(1024))
            return response
        if kind == "stall":
            await response.write(bytes(4_000_000))
        while True:
            await response.write(bytes(65_536 if kind == "endless" else 1))
            await asyncio.sleep(0 if kind == "endless" else 0.05)
    return response


@functools.cache
def compressed_zeros(mebibytes):
    """After a full flush each mebibyte compresses to the same bytes, so one is enough."""
    packer, zeros, checksum = zlib.compressobj(wbits=31), bytes(2**20), 0
    first, other = (packer.compress(zeros) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    for _ in range(mebibytes):
        checksum = zlib.crc32(zeros, checksum)
    end = packer.flush()[:-8] + struct.pack("<II", checksum, (mebibytes << 20) % 2**32)
    return first + other * (mebibytes - 1) + end
