from contextlib import AsyncExitStack

from tests.support.origin import Origin
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.sidecar import EmbeddedSidecar, SidecarProcess, settings_of
from tests.support.waiting import free_port


class World(AsyncExitStack):
    """Starts servers, and stops them in reverse order."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    async def redis(self, *config, **options):
        server = RedisServer(self.folder, *config, **options)
        self.push_async_callback(server.close)
        return await server.start()

    async def proxy(self, target):
        proxy = await Proxy(target.port).start()
        self.push_async_callback(proxy.close)
        return proxy

    async def origin(self, port=0):
        origin = await Origin().start(port or free_port())
        self.push_async_callback(origin.close)
        return origin

    async def sidecar(self, redis=None, origin=None, namespace=None, *, join=True, **more):
        settings = settings_of(redis, origin, namespace, **_reserved_addresses() | more)
        sidecar = await EmbeddedSidecar().start(settings)
        return await self._keep(sidecar, join and redis is not None)

    async def sidecar_process(
        self, redis=None, origin=None, namespace=None, *, join=True, launch=None, **more
    ):
        settings = settings_of(redis, origin, namespace, **_reserved_addresses() | more)
        sidecar = await SidecarProcess().start(settings, self.folder, **(launch or {}))
        return await self._keep(sidecar, join and redis is not None)

    async def _keep(self, sidecar, join):
        self.push_async_callback(sidecar.stop)
        if isinstance(sidecar, EmbeddedSidecar):
            self.callback(sidecar.drop_grace)
        if join:
            await sidecar.joined()
        return sidecar


def _reserved_addresses():
    """With port 0, another process's server could answer for a sidecar that has stopped."""
    return {"listen": [f"127.0.0.1:{free_port()}"], "ops_listen": f"127.0.0.1:{free_port()}"}
