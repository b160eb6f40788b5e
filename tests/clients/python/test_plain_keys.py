"""`@cached` with a template for its key, and the checks of keys and TTLs."""

import datetime
import enum
import itertools
import uuid
from datetime import timedelta
from types import SimpleNamespace

import pytest

import pannier
from tests.clients.python.support import Loader
from tests.clients.python.test_cached import away, sidecar, things
from tests.support.sidecar import NAMESPACE

__all__ = ["away", "sidecar", "things"]


def test_the_template_is_the_whole_key(things):
    calls = []

    @pannier.cached(things, key="{tenant}/{id}", tags=["tenant:{tenant}"], ttl=timedelta(hours=1))
    def page(tenant, id=7, *, session=None):
        calls.append(id)
        return pannier.Record([tenant, id], [f"product:{n}" for n in range(1000)])

    assert page("acme") == page(id=7, tenant="acme", session=object()) == things.get("acme/7")
    assert (page.key("acme"), page.key("a", "x" * 300), calls) == ("acme/7", "a/" + "x" * 300, [7])
    for invalidate in [
        lambda: things.invalidate("acme/7"),
        lambda: things.invalidate(tags=["tenant:acme"]),
        lambda: things.invalidate(tags=["product:999"]),
        lambda: page.invalidate("acme"),
        page.invalidate_all,
    ]:
        invalidate()
        calls.clear()
        assert (page("acme"), page("acme"), calls) == (["acme", 7], ["acme", 7], [7])


@pytest.mark.parametrize("tags", [["shop:{shop}"], lambda shop: [f"shop:{shop}"]])
async def test_a_result_from_before_the_function_had_tags_is_not_served(world, redis, tags):
    addresses = [(await world.sidecar(redis)).address for _ in range(2)]
    prices, calls = {"a": 1}, []

    async def price(shop):
        calls.append(shop)
        return prices[shop]

    def release(address, **options):
        client = pannier.AsyncClient(address)
        world.push_async_callback(client.close)
        things = client.namespace(NAMESPACE, pannier.codecs.JSON)
        return things, pannier.cached(things, key="price/{shop}", **options)(price)

    _, old = release(addresses[0])
    (things, from_l1), (_, from_l2) = (release(address, tags=tags) for address in addresses)
    for new in (from_l1, from_l2):
        await things.invalidate("price/a", wait_for_fleet=True)
        await old("a")
        prices["a"] += 1
        await things.invalidate(tags=["shop:a"], wait_for_fleet=True)
        calls.clear()
        assert [await new("a") for _ in range(3)] == [prices["a"]] * 3
        assert calls == ["a"]


def test_a_method_can_use_attributes(things):
    class Shop(SimpleNamespace):
        @pannier.cached(things, key="shop/{self.id}/{sku}", tags=lambda self, sku: [sku])
        def price(self, sku):
            return self.cost

    shop = Shop(id=1, cost=5)
    assert (shop.price("tea"), shop.price.key("tea")) == (5, "shop/1/tea")
    for invalidate in (shop.price.invalidate, lambda sku: things.invalidate(tags=sku)):
        shop.cost += 1
        invalidate("tea")
        assert shop.price("tea") == shop.cost


@pytest.mark.parametrize("template", ["{a}/{b}", "{a}//{b}", "{a}/{b}/"])
def test_calls_never_share_a_key_through_a_separator(things, caplog, template):
    pair = pannier.cached(things, key=template)(lambda a, b: pannier.Record((a, b)))
    parts = [None, "None", "", "x", "/", "x/", "/x", "x/x", "x//x"]
    for a, b in [*itertools.product(parts, parts)] * 2:
        assert pair(a, b) == [a, b]
    assert things.get(pair.key("x", "x/x")) == ["x", "x/x"]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_parts_are_spelled_as_postgres_spells_them(away):
    color, size = enum.Enum("Color", {"RED": "red"}, type=str), enum.IntEnum("Size", "S M")
    key = pannier.cached(away, key="{{{part}}}")(lambda part: b"").key
    parts = [True, -7, color.RED, size.M, uuid.UUID("A" * 32), datetime.date(2020, 1, 2)]
    spelled = ["true", "-7", "red", "2", "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", "2020-01-02"]
    assert [key(part) for part in parts] == [f"{{{text}}}" for text in spelled]
    for part in (1.0, b"a", object(), [1]):
        with pytest.raises(TypeError, match="parts are strings, integers"):
            key(part)


@pytest.mark.parametrize("tag", ["on sale:True", "on sale:true"])
def test_a_tag_is_reached_as_python_spells_it_and_as_an_outbox_does(things, tag):
    loads = itertools.count()
    page = pannier.cached(things, name="page", tags=["on sale:{flag}"])(lambda flag: next(loads))
    assert page(True) == page(True) == 0
    things.invalidate(tags=[tag])
    assert page(True) == 1


def test_a_wrong_or_a_taken_template_is_refused_when_decorated(away):
    for template, cause in [
        ("{c}", "c is no parameter"),
        ("{a}{b}", "text between"),
        ("", "text between"),
        ("{a:05}", "may hold only"),
        ("{}", "may hold only"),
    ]:
        with pytest.raises(TypeError, match=cause):
            pannier.cached(away, key=template)(lambda a, b: b"")

    def in_language(language):
        return pannier.cached(away, key="page/{id}")(lambda id: language)

    english = in_language(b"en")
    for other in (
        lambda: in_language(b"de"),
        lambda: pannier.cached(away, key="page/{slug}")(lambda slug: b""),
    ):
        with pytest.raises(TypeError, match="another function has keys like"):
            other()
    assert english(1) == in_language(b"en")(1) == b"en"


@pytest.mark.parametrize("ttl", [0, -1, timedelta(0), float("nan"), 1e30, "60"])
async def test_a_wrong_ttl_is_refused_before_anything_runs(connect, away, ttl):
    things, loader = connect("off"), Loader()
    for call in (things.get_or_load, things.get_or_load_many):
        with pytest.raises((TypeError, ValueError), match="ttl is a"):
            await call("a", loader.load, ttl=ttl)
    with pytest.raises((TypeError, ValueError), match="ttl is a"):
        pannier.cached(away, ttl=ttl)
    assert not loader.keys


async def test_a_timedelta_is_a_ttl(world, connect):
    things, brief = connect(pod := await world.sidecar()), timedelta(milliseconds=50)
    await things.set("set", b"1", ttl=brief)
    await things.get_or_load("loaded", lambda _: pannier.Record(b"1", ttl=brief))
    await things.set("long", b"1", ttl=timedelta(days=1))
    await pod.serves("set", None)
    await pod.serves("loaded", None)
    assert await things.get("long") == b"1"


@pytest.mark.parametrize("key", [7, b"a", None, uuid.uuid4()])
async def test_every_method_says_that_keys_are_strings(connect, key):
    things, loader = connect("off"), Loader()
    for method, *arguments in [
        *((name, key) for name in ("get", "read", "increment", "touch", "delete", "invalidate")),
        *((name, ["a", key]) for name in ("get_many", "read_many", "prewarm", "invalidate")),
        *((name, key, b"") for name in ("set", "add")),
        ("get_or_load", key, loader.load),
        ("get_or_load_many", [key], loader.load),
    ]:
        with pytest.raises(TypeError, match=f"tags are strings, not {type(key).__name__}"):
            await getattr(things, method)(*arguments)
    assert not loader.keys
