"""No key reaches another route of an HTTP origin than the one that its URL names."""

import socket
import subprocess
import sys

import pytest
from pydantic import ValidationError

from pannier.v1.cache_pb2 import CacheRecord
from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from tests.origins.checks import failure_of, load
from tests.support.statuses import fails_with

SETTING = "origin.keeps_encoded_slashes"
APP = """
def app(environ, start_response):
    start_response("200 OK", [])
    return [f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}".encode("latin-1")]
"""


@pytest.fixture(scope="module")
def gunicorn(tmp_path_factory):
    """Its URL. It answers with the path by which a framework would route, and the query."""
    folder = tmp_path_factory.mktemp("shop")
    (folder / "shop.py").write_text(APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", "shop:app"]
        with subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.terminate()


@pytest.mark.parametrize(
    ("template", "path", "key"),
    [
        *((None, "/products/{key}", key) for key in ("boots/cost", "boots/", "/", "boots\\cost")),
        (None, "/products/{key}.json?also={key}", "boots/cost"),
        ("{tenant}/{sku}", "/{tenant}/products/{sku}", "acme/boots/cost"),
        ("{tenant}:{sku}", "/{tenant}/products/{sku}", "acme/admin:boots"),
    ],
)
async def test_a_slash_in_the_path_is_refused(gunicorn, gateway_to, template, path, key):
    gateway = gateway_to(type="http", key=template, url=gunicorn + path, writable=True)
    for call in (load(gateway, key), gateway.write(key, Record(b"v"))):
        error = await failure_of(call)
        assert (error.code, SETTING in error.message) == (Code.INVALID_ARGUMENT, True)
    assert gateway.requests == 0


@pytest.mark.parametrize(
    ("path", "key"),
    [
        *(("/a/{key}/b", key) for key in (".", "..", "../admin", "x/..", "x\\..\\y")),
        ("/a/.{key}", "."),
        ("/a/%2e{key}", "."),
    ],
)
async def test_a_dot_segment_is_refused_whatever_the_origin_keeps(gunicorn, gateway_to, path, key):
    gateway = gateway_to(type="http", url=gunicorn + path, keeps_encoded_slashes=True)
    error = await failure_of(load(gateway, key))
    assert (error.code, ".. segment" in error.message) == (Code.INVALID_ARGUMENT, True)


@pytest.mark.parametrize(
    ("template", "path", "key", "seen"),
    [
        (None, "/products?id={key}", "../boots/cost", "/products?id=..%2Fboots%2Fcost"),
        ("{tenant}/{sku}", "/{tenant}/products/{sku}", "acme/boots", "/acme/products/boots?"),
        ("{tenant}/{sku}", "/{tenant}?sku={sku}", "acme/a/b", "/acme?sku=a%2Fb"),
        (None, "/products/{key}", "boots%2Fcost", "/products/boots%2Fcost?"),
        (None, "/products/{key}", "a..b?c#d", "/products/a..b?c#d?"),
        (None, "/products/{key}", "...", "/products/...?"),
        (None, "/products/{key}.json", ".", "/products/..json?"),
    ],
)
async def test_a_key_that_stays_on_its_route_loads(gunicorn, gateway_to, template, path, key, seen):
    gateway = gateway_to(type="http", key=template, url=gunicorn + path)
    assert (await load(gateway, key)).value.decode() == seen


async def test_an_origin_that_keeps_encoded_slashes_gets_them(world, origin):
    origin.put("boots/cost", b"v")
    sidecar = await world.sidecar(origin=origin.settings(keeps_encoded_slashes=True))
    assert await sidecar.value("boots/cost") == b"v"


def test_a_template_whose_every_key_would_be_refused_is_refused_itself():
    origin = {"type": "http", "url": "http://shop/products/{key}"}
    with pytest.raises(ValidationError, match=SETTING):
        NamespaceSettings(key="{tenant}/{sku}", origin=origin)


@pytest.mark.parametrize("mode", ["around", "through", "behind"])
async def test_a_set_is_refused_before_it_is_queued(world, gunicorn, mode):
    redis = await world.redis("appendonly yes")
    origin = {"type": "http", "url": gunicorn + "/products/{key}", "writable": True}
    sidecar = await world.sidecar(redis, origin, {"write_mode": mode})
    await sidecar.call("Set", key="boots", record=CacheRecord(value=b"v"))
    with fails_with("INVALID_ARGUMENT", SETTING):
        await sidecar.call("Set", key="boots/cost", record=CacheRecord(value=b"v"))
    with fails_with("INVALID_ARGUMENT", SETTING):
        await sidecar.get("boots/cost")


async def test_only_the_fallback_of_a_redis_origin_refuses_a_slash(world, redis, gunicorn):
    fallback = {"type": "http", "url": gunicorn + "/products/{key}"}
    sidecar = await world.sidecar(redis, {"type": "redis", "key": "{key}", "fallback": fallback})
    await redis.client.set("in/redis", b"v")
    assert await sidecar.value("in/redis") == b"v"
    with fails_with("INVALID_ARGUMENT", SETTING):
        await sidecar.get("boots/cost")
