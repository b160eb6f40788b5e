"""`pannier demo`: real sidecars in front of a slow example origin.

It runs on an origin, sidecars and perhaps Redis, all stopped by one exit stack.
"""

import argparse
import asyncio
import json
import os
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
from aiohttp import web

from pannier.v1.cache_pb2 import GetRequest, GetResponse, InvalidateRequest, Tier
from pannier.v1.cache_pb2_grpc import CacheServiceStub
from pannier_sidecar.config.load import VARIABLE_PREFIX
from pannier_sidecar.tasks import wait_at_most
from pannier_sidecar.terminal import CommandError, Exit

HOST = "127.0.0.1"
NAMESPACE = "products"
ORIGIN_DELAY = 0.3
_START_TIMEOUT = 60
_STOP_TIMEOUT = 5
_POLL_INTERVAL = 0.02


class Shop:
    """The example origin: a slow price list that counts its reads."""

    def __init__(self) -> None:
        self.prices = {"saddle": 40, "bell": 8, "lamp": 25}
        self.loads: Counter[str] = Counter()

    def describe(self, name: str) -> bytes:
        return json.dumps({"name": name, "price": self.prices[name]}).encode()

    async def answer(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        self.loads[name] += 1
        await asyncio.sleep(ORIGIN_DELAY)
        if name not in self.prices:
            raise web.HTTPNotFound
        return web.Response(body=self.describe(name))


class DemoSidecar:
    def __init__(self, name: str, address: str, channel: grpc.aio.Channel) -> None:
        self.name = name
        self.address = address
        self.api = CacheServiceStub(channel)


class Playground:
    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(TemporaryDirectory(prefix="pannier-demo-")))

    async def start_origin(self, shop: Shop) -> str:
        app = web.Application()
        app.router.add_get("/products/{name}", shop.answer)
        runner = web.AppRunner(app, shutdown_timeout=1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, HOST, 0).start()
        return f"http://{HOST}:{runner.addresses[0][1]}/products/{{key}}"

    async def start_redis(self, program: str) -> str:
        port = self._reserve_port()
        options = ["--bind", HOST, "--port", str(port), "--save", "", "--dir", str(self._folder)]
        await self._start("redis", [program, *options], port, b"PING\r\n", b"+PONG")
        return f"redis://{HOST}:{port}"

    async def start_sidecar(self, name: str, origin_url: str, redis_url: str | None) -> DemoSidecar:
        api_port, ops_port = self._reserve_port(), self._reserve_port()
        address, ops_address = f"{HOST}:{api_port}", f"{HOST}:{ops_port}"
        settings = {
            "listen": address,
            "ops_listen": ops_address,
            "redis": redis_url and {"url": redis_url},
            "namespaces": {NAMESPACE: {"origin": {"type": "http", "url": origin_url}}},
        }
        path = self._folder / f"{name}.yaml"
        path.write_text(json.dumps(settings))
        command = [sys.executable, "-m", "pannier_sidecar", "serve", "--config", str(path)]
        health_check = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        await self._start(f"sidecar {name}", command, ops_port, health_check, b" 200")
        channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        await self._stack.enter_async_context(channel)
        await channel.channel_ready()
        _show(f"sidecar {name}", f"{address}, http://{ops_address}/metrics")
        return DemoSidecar(name, address, channel)

    def _reserve_port(self) -> int:
        """Binds a port without listening, so that only a server which names it can have it."""
        reservation = self._stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("0.0.0.0", 0))
        return int(reservation.getsockname()[1])

    async def _start(
        self, name: str, command: list[str], port: int, question: bytes, answer: bytes
    ) -> None:
        log = self._folder / f"{name}.log"
        # The user's own settings must not point the demo at a real Redis or origin.
        environ = {
            variable: value
            for variable, value in os.environ.items()
            if not variable.startswith(VARIABLE_PREFIX)
        }
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environ
            )
        self._stack.callback(_stop, process)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT):
                while process.poll() is None:
                    if answer in await _first_line(port, question):
                        return
                    await asyncio.sleep(_POLL_INTERVAL)
        raise CommandError(f"{name} did not start:\n{log.read_text(errors='replace')}", Exit.FAILED)


async def _first_line(port: int, question: bytes) -> bytes:
    with suppress(ConnectionError):
        reader, writer = await asyncio.open_connection(HOST, port)
        with closing(writer):
            writer.write(question)
            return await reader.readline()
    return b""


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Blocks, so that a second Ctrl-C cannot cut it short."""
    process.terminate()
    try:
        process.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


# The demo's steps. Every figure that they print is measured as they run.


_CALLERS = 1000
_HITS = 200
_CALL_TIMEOUT = 30
_STAY_MINUTES = 10
_TIERS = {Tier.TIER_L1: "L1", Tier.TIER_L2: "Redis", Tier.TIER_ORIGIN: "the origin"}


def run(args: argparse.Namespace) -> int:
    return asyncio.run(_tour_until_stopped(use_redis=not args.no_redis))


async def _tour_until_stopped(*, use_redis: bool) -> int:
    tour = asyncio.create_task(_tour(use_redis))
    loop = asyncio.get_running_loop()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(stop, lambda: tour.cancelling() or tour.cancel())
    try:
        await tour
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except grpc.aio.AioRpcError as error:
        raise CommandError(f"{error.code().name}: {error.details()}", Exit.FAILED) from None
    return Exit.OK


async def _tour(use_redis: bool) -> None:
    async with AsyncExitStack() as stack:
        playground, shop = Playground(stack), Shop()
        origin_url = await playground.start_origin(shop)
        _show("origin", f"{origin_url}, which takes {_ms(ORIGIN_DELAY)} to answer")
        program = shutil.which("redis-server") if use_redis else None
        redis_url = program and await playground.start_redis(program)
        _show("redis", redis_url or "none; with redis-server, the demo runs two sidecars")
        names = "AB" if redis_url else "A"
        sidecars = [await playground.start_sidecar(name, origin_url, redis_url) for name in names]
        print()
        await _show_tiers(sidecars, shop)
        await _show_stampede(sidecars, shop)
        await _show_invalidation(sidecars, shop)
        await _offer_command(sidecars[0])
    print("Stopped everything that the demo started.")


async def _show_tiers(sidecars: list[DemoSidecar], shop: Shop) -> None:
    first, *others = sidecars
    reply, seconds = await _get(first, "saddle")
    _expect([reply], shop.describe("saddle"))
    _show("cold read", f"{_ms(seconds)} from {_TIERS[reply.tier]}: {reply.value.decode()}")
    hits = [await _get(first, "saddle") for _ in range(_HITS)]
    _expect([reply for reply, _ in hits], shop.describe("saddle"))
    median = statistics.median(seconds for _, seconds in hits)
    tiers = " and ".join(sorted({_TIERS[reply.tier] for reply, _ in hits}))
    _show("hit", f"{_ms(median)} from {tiers} (median of {_HITS}, Python's gRPC client included)")
    for other in others:
        reply, seconds = await _get(other, "saddle")
        _expect([reply], shop.describe("saddle"))
        _show(f"first read on {other.name}", f"{_ms(seconds)} from {_TIERS[reply.tier]}")


async def _show_stampede(sidecars: list[DemoSidecar], shop: Shop) -> None:
    began_at = time.perf_counter()
    calls = (_get(sidecars[caller % len(sidecars)], "bell") for caller in range(_CALLERS))
    replies = [reply for reply, _ in await asyncio.gather(*calls)]
    seconds = time.perf_counter() - began_at
    _expect(replies, shop.describe("bell"))
    loads = shop.loads["bell"]
    _show(
        "stampede",
        f"{len(replies):,} simultaneous callers of a cold key on "
        f"{' and '.join(sidecar.name for sidecar in sidecars)} caused "
        f"{loads} origin load{'' if loads == 1 else 's'}, in {_ms(seconds)}",
    )


async def _show_invalidation(sidecars: list[DemoSidecar], shop: Shop) -> None:
    first, *others = sidecars
    old_value = shop.describe("saddle")
    shop.prices["saddle"] -= 5
    reply, _ = await _get(first, "saddle")
    _show("price change", f"the origin has a new price; {first.name} has {reply.value.decode()}")
    began_at = time.perf_counter()
    request = InvalidateRequest(namespace=NAMESPACE, keys=["saddle"])
    await first.api.Invalidate(request, timeout=_CALL_TIMEOUT)
    seconds = time.perf_counter() - began_at
    watches = (_first_read_without(old_value, other) for other in others)
    (reply, _), *crossings = await asyncio.gather(_get(first, "saddle"), *watches)
    _expect([reply], shop.describe("saddle"))
    _show("invalidation", f"{_ms(seconds)} on {first.name}, which now has {reply.value.decode()}")
    for other, (reply, asked_at) in zip(others, crossings, strict=True):
        _expect([reply], shop.describe("saddle"))
        _show(
            f"crossing to {other.name}",
            f"within {_ms(asked_at - began_at)}; {other.name} now has {reply.value.decode()}",
        )


async def _first_read_without(old_value: bytes, sidecar: DemoSidecar) -> tuple[GetResponse, float]:
    """The first reply that is not the old value, and when it was asked for."""
    give_up_at = time.perf_counter() + _CALL_TIMEOUT
    while True:
        asked_at = time.perf_counter()
        reply, _ = await _get(sidecar, "saddle")
        if reply.value != old_value or asked_at > give_up_at:
            return reply, asked_at


async def _offer_command(sidecar: DemoSidecar) -> None:
    command = [*_own_command(), "get", "--address", sidecar.address, "-n", NAMESPACE, "lamp"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    if process.returncode:
        raise CommandError(f"`{shlex.join(command)}` failed", Exit.FAILED)
    print(f"\nFrom a shell:\n  $ {shlex.join(command)}\n  {output.decode()}\n")
    if sys.stdin.isatty() and sys.stdout.isatty():
        print(f"Try it in another terminal. Enter, or {_STAY_MINUTES} minutes, ends the demo.")
        await _wait_for_enter()
    else:
        print("On a terminal, the demo stays up for you to try that line.")


async def _wait_for_enter() -> None:
    loop = asyncio.get_running_loop()
    pressed = asyncio.Event()
    loop.add_reader(sys.stdin, pressed.set)
    try:
        # Ctrl-C is as good a way as any to leave a demo that has finished.
        with suppress(TimeoutError, asyncio.CancelledError):
            await wait_at_most(pressed.wait(), _STAY_MINUTES * 60)
    finally:
        loop.remove_reader(sys.stdin)


def _own_command() -> list[str]:
    """Works in another terminal too, where no virtual environment may be active."""
    script = Path(sysconfig.get_path("scripts")) / "pannier"
    return [str(script)] if script.exists() else [sys.executable, "-m", "pannier_sidecar"]


async def _get(sidecar: DemoSidecar, key: str) -> tuple[GetResponse, float]:
    began_at = time.perf_counter()
    reply = await sidecar.api.Get(GetRequest(namespace=NAMESPACE, key=key), timeout=_CALL_TIMEOUT)
    return reply, time.perf_counter() - began_at


def _expect(replies: list[GetResponse], value: bytes) -> None:
    for reply in replies:
        if reply.value != value:
            raise CommandError(f"expected {value!r}, but read {reply.value!r}", Exit.FAILED)


def _show(step: str, result: str) -> None:
    print(f"{step:17}{result}", flush=True)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.{2 if seconds < 0.01 else 0}f} ms"
