"""A driver's process, as the scenarios see it: an application with one client."""

import asyncio
import itertools
import json
import subprocess
import sys
import threading
from base64 import b64decode, b64encode
from contextlib import suppress

import pytest

from tests.support.sidecar import NAMESPACE, TIMEOUT
from tests.support.waiting import eventually


class CallError(Exception):
    """Its text begins with the error's name in the protocol."""


def fails(error):
    return pytest.raises(CallError, match=f"^{error}:")


class Call:
    """A call under way. Awaiting it gives its result."""

    def __init__(self, application, id, result_of):
        self._application, self._id, self._result_of = application, id, result_of
        self._loop = asyncio.get_running_loop()
        self._reply = self._loop.create_future()
        self._loads_at_once = None
        self.has_loaded = False
        """Whether the client has called this call's loader."""

    def __await__(self):
        return self._result().__await__()

    async def loading(self):
        """Waits until the loader runs. It is held until `finish` or `fail`."""
        await eventually(lambda: self.has_loaded or self._reply.done())
        assert self.has_loaded, self._reply.result()
        return self

    def finish(self, value):
        """The loader returns this, now or whenever it runs."""
        self._loads_at_once = {"op": "loaded", "value": _text_of(value)}
        if self.has_loaded:
            self._application.send(id=self._id, **self._loads_at_once)
        return self

    def fail(self):
        self._application.send(id=self._id, op="load_failed")
        return self

    def cancel(self):
        self._application.send(id=self._id, op="cancel")
        return self

    def receive(self, message):
        """Takes a message from another thread. The call's test may be over."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._take, message)

    def _take(self, message):
        if message.get("load"):
            self.has_loaded = True
            if self._loads_at_once:
                self._application.send(id=self._id, **self._loads_at_once)
        elif not self._reply.done():
            self._reply.set_result(message)

    async def _result(self):
        reply = await asyncio.wait_for(self._reply, TIMEOUT)
        if "error" in reply:
            raise CallError(f"{reply['error']}: {reply['message']}")
        return self._result_of(reply)


class Application:
    """It outlives each test and its event loop, since some languages are slow to start."""

    def __init__(self, command):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        self.log = []
        """The lines that it has written to stderr."""
        self._ids, self._calls = itertools.count(1), {}
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read, self._read_log)
        ]
        for reader in self._readers:
            reader.start()

    async def connect(self, sidecar, *, timeout=TIMEOUT, connect_wait=TIMEOUT):
        await self._call(
            "connect",
            address=getattr(sidecar, "address", sidecar),
            timeout_ms=round(timeout * 1000),
            connect_wait_ms=round(connect_wait * 1000),
        )

    def get(self, key, namespace=NAMESPACE):
        return self._call("get", _value_in, namespace=namespace, key=key)

    def read(self, key):
        """Gives the value, and whether a miss is unsure."""

        def result_of(reply):
            return _value_in(reply), reply["unsure"]

        return self._call("read", result_of, namespace=NAMESPACE, key=key)

    def get_many(self, keys):
        """Gives the values that were found, and the failed keys' errors."""

        def result_of(reply):
            values = {key: b64decode(text) for key, text in reply["values"].items()}
            return values, reply["failures"]

        return self._call("get_many", result_of, namespace=NAMESPACE, keys=keys)

    def get_or_load(self, key, tags=(), namespace=NAMESPACE):
        return self._call("get_or_load", _value_in, namespace=namespace, key=key, tags=tags)

    def set(self, key, value, tags=()):
        return self._call("set", namespace=NAMESPACE, key=key, value=_text_of(value), tags=tags)

    def invalidate(self, *keys, tags=(), all=False, wait_for_fleet=False):
        options = {"tags": tags, "all": all, "wait_for_fleet": wait_for_fleet}
        return self._call("invalidate", namespace=NAMESPACE, keys=keys, **options)

    def prewarm(self, keys):
        def result_of(reply):
            return reply["loaded"], reply["not_found"], reply["failed"]

        return self._call("prewarm", result_of, namespace=NAMESPACE, keys=keys)

    def send(self, **message):
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        self._process.stdin.flush()

    def close(self):
        self._process.kill()
        for reader in self._readers:
            reader.join()
        self._process.communicate()

    def _call(self, op, result_of=lambda reply: None, **fields):
        id = next(self._ids)
        self._calls[id] = call = Call(self, id, result_of)
        self.send(id=id, op=op, **fields)
        return call

    def _read(self):
        for line in self._process.stdout:
            message = json.loads(line)
            find = self._calls.get if message.get("load") else self._calls.pop
            find(message["id"]).receive(message)

    def _read_log(self):
        for line in self._process.stderr:
            self.log.append(line.decode(errors="replace"))
            sys.stderr.write(self.log[-1])


async def hold_near(application, sidecar, key):
    """Reads until the sidecar no longer sees the reads, and returns the value."""

    async def reads_seen():
        return [await sidecar.metric(f"cache_l1_{kind}_total") for kind in ("hit", "miss")]

    for _ in range(20):
        await application.get(key)
        before = await reads_seen()
        value = await application.get(key)
        if await reads_seen() == before:
            return value
    raise AssertionError(f"{key} never reached the near cache")


async def has_waiter(sidecar):
    """Waits until a call waits there for a load."""
    await eventually(lambda: sidecar.metric("cache_waiting_calls"))


def _text_of(value):
    return None if value is None else b64encode(value).decode()


def _value_in(reply):
    return None if reply["value"] is None else b64decode(reply["value"])
