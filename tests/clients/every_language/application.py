"""A driver's process, as the scenarios see it: an application with one client."""

import asyncio
import itertools
import json
import subprocess
import sys
import threading
from base64 import b64decode, b64encode
from contextlib import suppress
from operator import itemgetter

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
        self._source = None
        self.batches = []
        """The keys of each call of a batch's loader."""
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
        """The loader returns this, now or whenever it runs. A batch's takes its keys from it."""
        self._source = (value,)
        if self.has_loaded:
            self._send_loaded()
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
            self.batches += [message["keys"]] if "keys" in message else []
            if self._source:
                self._send_loaded()
        elif not self._reply.done():
            self._reply.set_result(message)

    def _send_loaded(self):
        (source,) = self._source
        if self.batches:
            result = {"values": {k: _text_of(source[k]) for k in self.batches[-1] if k in source}}
        else:
            result = {"value": _text_of(source)}
        self._application.send(id=self._id, op="loaded", **result)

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

    async def connect(self, sidecar, *, timeout=TIMEOUT, connect_wait=TIMEOUT, shape=""):
        await self._call(
            "connect",
            address=getattr(sidecar, "address", sidecar),
            timeout_ms=round(timeout * 1000),
            connect_wait_ms=round(connect_wait * 1000),
            shape=shape,
        )

    def get(self, key, namespace=NAMESPACE, traceparent=""):
        return self._call("get", _value_in, namespace=namespace, key=key, traceparent=traceparent)

    def read(self, key):
        """Gives the value, and whether a miss is unsure."""

        def result_of(reply):
            return _value_in(reply), reply["unsure"]

        return self._on_things("read", result_of, key=key)

    def moment_of_miss(self, key):
        return self._on_things("read", lambda reply: int(reply["as_of"]), key=key)

    def get_many(self, keys, traceparent=""):
        """Gives the values that were found, and the failed keys' errors."""
        return self._on_things("get_many", _values_in, keys=keys, traceparent=traceparent)

    def get_or_load(self, key, tags=(), namespace=NAMESPACE, traceparent=""):
        fields = {"key": key, "tags": tags, "traceparent": traceparent}
        return self._call("get_or_load", _value_in, namespace=namespace, **fields)

    def get_or_load_many(self, keys, tags=()):
        return self._on_things("get_or_load_many", _values_in, keys=keys, tags=tags)

    def set(self, key, value, tags=(), *, as_of=0, **options):
        """Gives whether it was applied."""
        fields = {"key": key, "value": _text_of(value), "tags": tags, "as_of": str(as_of)}
        fields |= {"ttl_ms": 0, "version": 0, "authoritative": False, "exact_ttl": False}
        return self._on_things("set", itemgetter("applied"), **fields | options)

    def set_many(self, values, tags=(), *, authoritative=False):
        """Gives the failed keys' errors."""
        fields = {"values": {key: _text_of(value) for key, value in values.items()}, "tags": tags}
        fields["authoritative"] = authoritative
        return self._on_things("set_many", itemgetter("failures"), **fields)

    def add(self, key, value, ttl_ms=0):
        fields = {"key": key, "value": _text_of(value), "ttl_ms": ttl_ms}
        return self._on_things("add", itemgetter("added"), **fields)

    def increment(self, key, delta=1, *, create=True, ttl_ms=0):
        fields = {"key": key, "delta": delta, "create": create, "ttl_ms": ttl_ms}
        return self._on_things("increment", itemgetter("count"), **fields)

    def touch(self, key, ttl_ms=0):
        return self._on_things("touch", itemgetter("existed"), key=key, ttl_ms=ttl_ms)

    def delete(self, key):
        return self._on_things("delete", itemgetter("existed"), key=key)

    def invalidate(self, *keys, namespace=NAMESPACE, **options):
        defaults = {"tags": (), "all": False, "wait_for_fleet": False, "min_versions": {}}
        return self._call("invalidate", namespace=namespace, keys=keys, **defaults | options)

    def stats(self):
        return self._call("stats", lambda reply: {k: v for k, v in reply.items() if k != "id"})

    def prewarm(self, keys):
        def result_of(reply):
            return reply["loaded"], reply["not_found"], reply["failed"]

        return self._on_things("prewarm", result_of, keys=keys)

    def send(self, **message):
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        self._process.stdin.flush()

    async def logs(self, *words):
        """Waits until a line has all of these words. Returns how many lines do."""
        return await eventually(lambda: sum(all(w in line for w in words) for line in self.log))

    async def exit(self):
        self._process.stdin.close()
        await eventually(lambda: self._process.poll() is not None)

    def close(self):
        self._process.kill()
        for reader in self._readers:
            reader.join()
        with self._process:
            pass

    def _on_things(self, op, result_of, **fields):
        return self._call(op, result_of, namespace=NAMESPACE, **fields)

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


def _values_in(reply):
    return {key: b64decode(text) for key, text in reply["values"].items()}, reply["failures"]
