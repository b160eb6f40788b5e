"""The Python client's driver. __init__.py has the protocol."""

import asyncio
import json
import sys
from base64 import b64decode, b64encode

import pannier


class LoaderError(Exception):
    pass


ERRORS = {
    pannier.InvalidRequest: "invalid_request",
    pannier.LimitExceeded: "limit_exceeded",
    pannier.DeadlineExceeded: "deadline_exceeded",
    pannier.Unreachable: "unreachable",
    pannier.Unavailable: "unavailable",
    asyncio.CancelledError: "cancelled",
    LoaderError: "loader",
}


def write(**message):
    print(json.dumps(message), flush=True)


def text_of(value):
    return None if value is None else b64encode(value).decode()


class Driver:
    def __init__(self):
        self.client = None
        self.calls, self.loads = {}, {}

    def take(self, id, op, **fields):
        if op == "loaded":
            self.loads[id].set_result(fields["value"])
        elif op == "load_failed":
            self.loads[id].set_exception(LoaderError())
        elif op == "cancel":
            self.calls[id].cancel()
        else:
            if "namespace" in fields:
                fields["namespace"] = self.client.namespace(fields["namespace"])
            self.calls[id] = asyncio.create_task(self.answer(id, getattr(self, op)(id, **fields)))

    async def answer(self, id, call):
        try:
            write(id=id, **await call or {})
        except (Exception, asyncio.CancelledError) as error:
            write(id=id, error=ERRORS.get(type(error), "other"), message=repr(error))

    async def connect(self, id, address, timeout_ms, connect_wait_ms):
        if self.client:
            await self.client.close()
        self.client = pannier.AsyncClient(
            address, timeout=timeout_ms / 1000, connect_wait=connect_wait_ms / 1000
        )

    async def get(self, id, namespace, key):
        return {"value": text_of(await namespace.get(key))}

    async def read(self, id, namespace, key):
        reply = await namespace.read(key)
        return {"value": text_of(reply.value), "unsure": reply.unsure}

    async def get_many(self, id, namespace, keys):
        try:
            found, failures = await namespace.get_many(keys), {}
        except pannier.PartialResult as partial:
            found, failures = partial.found, partial.failures
        return {
            "values": {key: text_of(value) for key, value in found.items()},
            "failures": {key: ERRORS.get(type(error), "other") for key, error in failures.items()},
        }

    async def get_or_load(self, id, namespace, key, tags):
        async def load(key):
            self.loads[id] = asyncio.get_running_loop().create_future()
            write(id=id, load=True)
            text = await self.loads[id]
            return None if text is None else b64decode(text)

        return {"value": text_of(await namespace.get_or_load(key, load, tags=tags))}

    async def set(self, id, namespace, key, value, tags):
        await namespace.set(key, b64decode(value), tags=tags)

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


if __name__ == "__main__":
    asyncio.run(main())
