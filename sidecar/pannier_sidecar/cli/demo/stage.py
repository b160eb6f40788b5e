"""What the demo runs on: an origin, sidecars and perhaps Redis, all stopped by one exit stack."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
from aiohttp import web

from pannier.v1.cache_pb2_grpc import CacheServiceStub
from pannier_sidecar.cli.connection import CHANNEL_OPTIONS
from pannier_sidecar.cli.errors import CommandError, Exit
from pannier_sidecar.config.load import VARIABLE_PREFIX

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


@dataclass
class Sidecar:
    name: str
    address: str
    ops_address: str
    channel: grpc.aio.Channel

    def __post_init__(self) -> None:
        self.api = CacheServiceStub(self.channel)


class Stage:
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

    async def start_sidecar(self, name: str, origin_url: str, redis_url: str | None) -> Sidecar:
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
        channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        await self._stack.enter_async_context(channel)
        await channel.channel_ready()
        return Sidecar(name, address, ops_address, channel)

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
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                while process.poll() is None:
                    if answer in await _first_line(port, question):
                        return
                    await asyncio.sleep(_POLL_INTERVAL)
        except TimeoutError:
            pass
        raise CommandError(f"{name} did not start:\n{log.read_text(errors='replace')}", Exit.FAILED)


async def _first_line(port: int, question: bytes) -> bytes:
    try:
        reader, writer = await asyncio.open_connection(HOST, port)
        try:
            writer.write(question)
            return await reader.readline()
        finally:
            writer.close()
    except ConnectionError:
        return b""


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Blocks, so that a second Ctrl-C cannot cut it short."""
    process.terminate()
    try:
        process.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
