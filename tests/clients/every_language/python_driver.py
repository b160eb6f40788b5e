"""The Python client's driver. __init__.py has the protocol."""

import asyncio
import json
import sys
from base64 import b64decode, b64encode
from contextlib import nullcontext

import pannier


class LoaderError(Exception):
    pass


ERRORS = {
    pannier.InvalidRequest: "invalid_request",
    pannier.LimitExceeded: "limit_exceeded",
    pannier.DeadlineExceeded: "deadline_exceeded",
    pannier.Unreachable: "unreachable",
    pannier.Unavailable: "unavailable",
    pannier.CodecError: "codec",
    asyncio.CancelledError: "cancelled",
    LoaderError: "loader",
}


def write(**message):
    print(json.dumps(message), flush=True)


def text_of(value):
    return None if value is None else b64encode(value).decode()


def bytes_of(text):
    return None if text is None else b64decode(text)


def ttl_of(ttl_ms):
    return ttl_ms / 1000 or None


def codec_of(shape):
    def decode(data):
        if not data.startswith(shape):
            raise ValueError("another shape")
        return data.removeprefix(shape)

    return pannier.Codec(lambda value: shape + value, decode) if shape else pannier.codecs.BYTES


def span_of(traceparent):
    if not traceparent:
        return nullcontext()
    from opentelemetry import propagate, trace

    return trace.use_span(trace.get_current_span(propagate.extract({"traceparent": traceparent})))


async def parts_of(batch):
    """A batch's results, and its failed keys' errors."""
    try:
        return await batch, {}
    except pannier.PartialResult as partial:
        failures = {key: ERRORS.get(type(e), "other") for key, e in partial.failures.items()}
        return partial.found, failures


async def reply_of(batch):
    found, failures = await parts_of(batch)
    return {"values": {key: text_of(value) for key, value in found.items()}, "failures": failures}


class Driver:
    def __init__(self):
        self.client = self.codec = None
        self.calls, self.loads = {}, {}

    def take(self, id, op, traceparent="", **fields):
        if op == "loaded":
            self.loads[id].set_result(fields)
        elif op == "load_failed":
            self.loads[id].set_exception(LoaderError("the source is down"))
        elif op == "cancel":
            self.calls[id].cancel()
        else:
            if "namespace" in fields:
                fields["namespace"] = self.client.namespace(fields["namespace"], self.codec)
            call = getattr(self, op)(id, **fields)
            self.calls[id] = asyncio.create_task(self.answer(id, call, traceparent))

    async def answer(self, id, call, traceparent):
        try:
            with span_of(traceparent):
                write(id=id, **await call or {})
        except (Exception, asyncio.CancelledError) as error:
            write(id=id, error=ERRORS.get(type(error), "other"), message=repr(error))

    def ask_for_load(self, id, **fields):
        self.loads[id] = asyncio.get_running_loop().create_future()
        write(id=id, load=True, **fields)
        return self.loads[id]

    async def close(self):
        if self.client:
            await self.client.close()

    async def connect(self, id, address, timeout_ms, connect_wait_ms, shape):
        await self.close()
        self.codec = codec_of(shape.encode())
        self.client = pannier.AsyncClient(
            address, timeout=timeout_ms / 1000, connect_wait=connect_wait_ms / 1000
        )

    async def stats(self, id):
        return self.client.stats()._asdict()

    async def get(self, id, namespace, key):
        return {"value": text_of(await namespace.get(key))}

    async def read(self, id, namespace, key):
        reply = await namespace.read(key)
        return {"value": text_of(reply.value), "unsure": reply.unsure, "as_of": str(reply.as_of)}

    async def get_many(self, id, namespace, keys):
        return await reply_of(namespace.get_many(keys))

    async def get_or_load(self, id, namespace, key, tags):
        async def load(key):
            return bytes_of((await self.ask_for_load(id))["value"])

        return {"value": text_of(await namespace.get_or_load(key, load, tags=tags))}

    async def get_or_load_many(self, id, namespace, keys, tags):
        async def load(keys):
            loaded = await self.ask_for_load(id, keys=keys)
            return {key: bytes_of(text) for key, text in loaded["values"].items()}

        return await reply_of(namespace.get_or_load_many(keys, load, tags=tags))

    async def set(self, id, namespace, key, value, ttl_ms, as_of, **options):
        options |= {"ttl": ttl_of(ttl_ms), "as_of": int(as_of)}
        return {"applied": (await namespace.set(key, bytes_of(value), **options)).applied}

    async def set_many(self, id, namespace, values, **options):
        values = {key: bytes_of(text) for key, text in values.items()}
        return {"failures": (await parts_of(namespace.set_many(values, **options)))[1]}

    async def add(self, id, namespace, key, value, ttl_ms):
        return {"added": await namespace.add(key, bytes_of(value), ttl=ttl_of(ttl_ms))}

    async def increment(self, id, namespace, key, delta, create, ttl_ms):
        return {"count": await namespace.increment(key, delta, create=create, ttl=ttl_of(ttl_ms))}

    async def touch(self, id, namespace, key, ttl_ms):
        return {"existed": await namespace.touch(key, ttl=ttl_of(ttl_ms))}

    async def delete(self, id, namespace, key):
        return {"existed": await namespace.delete(key)}

    async def invalidate(self, id, namespace, keys, **options):
        await namespace.invalidate(keys, **options)

    async def prewarm(self, id, namespace, keys):
        totals = await namespace.prewarm(keys)
        failed = len(totals.failures)
        return {"loaded": totals.loaded, "not_found": totals.not_found, "failed": failed}


async def main():
    driver = Driver()
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        driver.take(**json.loads(line))
    await driver.close()


if __name__ == "__main__":
    asyncio.run(main())
