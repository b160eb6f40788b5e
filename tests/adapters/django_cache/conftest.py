import asyncio
import re
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import pytest

from pannier.django import misses
from pannier.testing import Sidecar
from tests.support.postgres import postgres_server
from tests.support.redis_server import RedisServer
from tests.support.waiting import eventually

__all__ = ["postgres_server"]


class Member(Sidecar):
    def start(self):
        def is_trusted():
            with build_opener(ProxyHandler({})).open(f"http://{self.ops_address}/metrics") as reply:
                return re.search(rb"^cache_trusted\S* 1", reply.read(), re.MULTILINE)

        super().start()
        asyncio.run(eventually(is_trusted))


@pytest.fixture(autouse=True)
def end_of_request():
    yield
    misses.forget_all()


@pytest.fixture(scope="package")
def redis_server(tmp_path_factory):
    async def start():
        await server.start()
        await server.client.aclose()

    server = RedisServer(tmp_path_factory.mktemp("redis"))
    asyncio.run(start())
    yield server
    server.kill()


@pytest.fixture(scope="package")
def fleet(redis_server):
    """Two sidecars. The namespace `default` has the default settings."""
    settings = {
        "redis": {"url": redis_server.url, "timeout": 5},
        "namespaces": {"default": {}, "pages": {"max_value_bytes": "6MiB"}},
    }
    with ExitStack() as stack:
        yield [stack.enter_context(Member(settings)) for _ in "ab"]
