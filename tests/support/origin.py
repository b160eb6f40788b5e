import asyncio
from collections import Counter, defaultdict, deque
from urllib.parse import quote, unquote

from aiohttp import web

from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.config.namespace_settings import NamespaceSettings


class Gate:
    """Holds one load, after it has read its value."""

    def __init__(self):
        self.reached = asyncio.Event()
        self.opened = asyncio.Event()

    def open(self):
        self.opened.set()


class Origin:
    """A real HTTP origin whose values a test sets, and whose replies it can hold."""

    def __init__(self):
        self.loads = Counter()
        self.status = None
        self.delay = 0
        self.in_flight = self.most_in_flight = 0
        self.listings = 0
        self.listing_gate = None
        self._values = {}
        self._gates = defaultdict(deque)
        self._write_gates = defaultdict(deque)

    async def start(self, port=0):
        app = web.Application()
        app.add_routes(
            [web.get("/keys", self._list), web.get(r"/values/{key:[\s\S]*}", self._load)]
        )
        app.add_routes([web.put(r"/values/{key:[\s\S]*}", self._write)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    def settings(self, **more):
        url = self.url + "/values/{key}"
        return {"type": "http", "url": url, "keeps_encoded_slashes": True, **more}

    @property
    def schema(self):
        """What the names of a value's fields in Redis end with, under the plain `settings`."""
        return schema_of(NamespaceSettings(origin=self.settings()))

    def put(self, key, value, *, version=None, tags=None, cache_control=None, headers=None):
        headers = {
            "Pannier-Version": version and str(version),
            "Cache-Tag": tags and ",".join(tags),
            "Cache-Control": cache_control,
        } | (headers or {})
        self._values[key] = value, {name: text for name, text in headers.items() if text}

    def delete(self, key):
        del self._values[key]

    def hold(self, key):
        """The key's next load that is not held already."""
        self._gates[key].append(Gate())
        return self._gates[key][-1]

    def hold_write(self, key):
        """The key's next write: before it takes effect, and before it is answered."""
        self._write_gates[key].append((Gate(), Gate()))
        return self._write_gates[key][-1]

    def value(self, key):
        return self._values[key][0]

    async def close(self):
        await self._runner.cleanup()

    async def _load(self, request):
        key = unquote(request.raw_path.removeprefix("/values/"))
        self.loads[key] += 1
        value, headers = self._values.get(key, (None, {}))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if self._gates.get(key):
                await self._pass(self._gates[key].popleft())
            if self.delay:
                await asyncio.sleep(self.delay)
        finally:
            self.in_flight -= 1
        status = self.status or (404 if value is None else 200)
        return web.Response(status=status, body=value, headers=headers)

    async def _write(self, request):
        key, value = unquote(request.raw_path.removeprefix("/values/")), await request.read()
        gates = self._write_gates[key].popleft() if self._write_gates.get(key) else None
        if gates:
            await self._pass(gates[0])
        self.put(key, value, version=request.headers.get("Pannier-Version"))
        if gates:
            await self._pass(gates[1])
        return web.Response(status=204)

    async def _list(self, request):
        self.listings += 1
        text = "".join(quote(key, safe="") + "\n" for key in self._values)
        if self.listing_gate:
            await self._pass(self.listing_gate)
        return web.Response(text=text)

    async def _pass(self, gate):
        gate.reached.set()
        await gate.opened.wait()
