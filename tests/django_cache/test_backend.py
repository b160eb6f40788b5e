"""What the backend promises beyond Django's own tests."""

import asyncio
import json
import signal
import subprocess
import sys
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.cache import CacheKeyWarning, caches
from django.core.cache.utils import make_template_fragment_key
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_finished
from django.http import HttpResponse
from django.test import RequestFactory, override_settings
from django.views.decorators.cache import cache_page
from django.views.decorators.vary import vary_on_headers

import pannier
from pannier.django import PannierCache, misses
from pannier.testing import Sidecar
from tests.transactions.support import elsewhere, set_up_django

OPTIONS = {"timeout": 30, "wait_for_fleet": True}


def cache_at(address, **options):
    set_up_django()
    return PannierCache(address, {"OPTIONS": OPTIONS | options})


@pytest.fixture
def cache(fleet):
    cache = cache_at(fleet[0].address)
    cache.clear()
    cache.close()
    return cache


@pytest.fixture
def other(fleet):
    return cache_at(fleet[1].address)


CHANGES = {
    "delete": lambda cache: cache.delete("a"),
    "delete_many": lambda cache: cache.delete_many(["a"]),
    "clear": lambda cache: cache.clear(),
    "expire": lambda cache: cache.set("a", "new", 0),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


@each_change
@pytest.mark.parametrize("read", ["get", "has_key", "get_many"])
def test_a_value_that_was_read_before_a_change_is_not_cached(cache, other, change, read):
    assert not getattr(cache, read)(["a"] if read == "get_many" else "a")
    elsewhere(change, other)
    cache.set("a", "old")
    assert cache.get("a") is None
    cache.set("a", "new")
    assert cache.get("a") == other.get("a") == "new"


@each_change
def test_a_set_applies_just_after_a_change(cache, other, change):
    elsewhere(change, other)
    cache.set("a", 1)
    assert other.get("a") == 1
    change(cache)
    assert cache.get("a") is None
    change(cache)
    cache.set("a", 2)
    assert other.get("a") == 2


def test_a_reader_does_not_replace_a_writer_s_value(cache, other):
    assert cache.get_many(["a", "b"]) == {}
    elsewhere(other.set, "a", "new")
    assert cache.set_many({"a": "old", "b": "old"}) == []
    assert cache.get_many(["a", "b"]) == {"a": "new", "b": "old"}


@pytest.mark.parametrize("end", ["hit", "request", "close", "time", "others"])
def test_a_miss_is_forgotten(cache, other, end, monkeypatch):
    monkeypatch.setattr(misses, "MAX_MISSES", 3)
    assert cache.get("a") is None
    elsewhere(other.set, "a", 1)
    {
        "hit": lambda: cache.get("a"),
        "request": lambda: request_finished.send(None),
        "close": cache.close,
        "time": lambda: monkeypatch.setattr(misses, "LIFETIME_SECONDS", 0),
        "others": lambda: [cache.get(key) for key in "bcd"],
    }[end]()
    cache.set("a", 2)
    assert other.get("a") == 2


def test_all_the_misses_of_one_batch_are_remembered(cache, other, monkeypatch):
    monkeypatch.setattr(misses, "MAX_MISSES", 3)
    assert cache.get_many("abcdef") == {}
    elsewhere(other.clear)
    cache.set_many(dict.fromkeys("abcdef", "old"))
    assert cache.get_many("abcdef") == {}


async def test_each_task_has_its_own_miss(cache, other):
    async def read(has_missed, may_set, value):
        assert await cache.aget("a") is None
        has_missed.set()
        await may_set.wait()
        await cache.aset("a", value)

    assert await cache.aget("b") is None
    gates = [[asyncio.Event(), asyncio.Event()] for _ in range(2)]
    early = asyncio.create_task(read(*gates[0], "old"))
    await gates[0][0].wait()
    await other.adelete("a")
    late = asyncio.create_task(read(*gates[1], "new"))
    await gates[1][0].wait()
    for task, (_, may_set) in zip([early, late], gates, strict=True):
        may_set.set()
        await task
    assert await cache.aget("a") == "new"


def test_a_miss_follows_its_request_between_sync_and_async_code(cache, other):
    async def view():
        assert await cache.aget("a") is await sync_to_async(cache.get)("b") is None
        elsewhere(other.clear)
        await cache.aset("b", "old")

    async_to_sync(view)()
    cache.set("a", "old")
    assert cache.get_many("ab") == {}


def test_a_page_that_was_rendered_before_a_clear_is_not_served(fleet, cache, other):
    """Django looks up only the page's headers, which another language's page then restores."""
    texts = iter(["old", "new", "new"])

    @cache_page(60)
    @vary_on_headers("X-Language")
    def view(request):
        if (text := next(texts)) == "old":
            elsewhere(other.clear)
        return HttpResponse(text)

    def get(language):
        return view(RequestFactory().get("/", headers={"X-Language": language})).content

    backend = {"BACKEND": "pannier.django.PannierCache", "LOCATION": fleet[0].address}
    with override_settings(CACHES={"default": backend}, ALLOWED_HOSTS=["*"]):
        assert isinstance(caches["default"], PannierCache)
        assert [get(each) for each in ["en", "fr", "en", "en"]] == [b"old", *[b"new"] * 3]


async def test_async_methods_start_no_thread_and_count_atomically(cache, other):
    threads = threading.active_count()
    assert await cache.aadd("count", 0)
    counts = await asyncio.gather(*(each.aincr("count") for each in [cache, other] * 50))
    assert sorted(counts) == list(range(1, 101))
    await cache.aset_many({"a": 1, "b": 2})
    assert await cache.atouch("a") and await cache.ahas_key("a") and await cache.adelete("a")
    assert await cache.aincr_version("b") == 2
    await cache.adelete_many("ab")
    await cache.aclear()
    assert await cache.aget_many("ab", version=2) == {}
    assert threading.active_count() <= threads


async def test_aget_or_set_awaits_one_load_for_the_fleet(cache, other):
    loads = []

    async def load():
        loads.append(await cache.aget("a"))
        return len(loads)

    results = await asyncio.gather(*(each.aget_or_set("a", load) for each in [cache, other] * 10))
    assert (results, loads) == ([1] * 20, [None])


def test_get_or_set_passes_a_failure_on_and_caches_nothing_old(cache, other):
    def fail():
        raise pannier.Unavailable("the loader's own")

    with pytest.raises(pannier.Unavailable, match="loader's own"):
        cache.get_or_set("a", fail)
    assert cache.get_or_set("a", lambda: elsewhere(other.delete, "a") or "old") == "old"
    assert cache.get_or_set("a", "brief", 0) == "brief"
    assert cache.get_or_set("a", 0, None) == 0
    assert other.incr("a") == 1


def test_a_get_does_not_wait_for_another_caller_s_load(cache, other):
    def load():
        return [elsewhere(each.get, "a", "miss") for each in (cache, other)]

    assert cache.get_or_set("a", load) == ["miss", "miss"]


def test_a_batch_may_set_a_key_that_another_caller_is_loading(cache):
    def fill():
        assert cache.get_many("a") == {}
        return cache.set_many({"a": 1})

    assert cache.get_or_set("a", lambda: elsewhere(fill)) == []
    assert cache.get("a") == 1


def test_callers_share_no_mutable_value(cache):
    cache.set("a", [1])
    for _ in range(3):
        cache.get("a").append(2)
    assert cache.get("a") == [1]


def test_long_keys_and_large_integers(cache):
    keys = ["é" * 5000 + end for end in "ab"]
    with pytest.warns(CacheKeyWarning):
        cache.set_many(dict(zip(keys, [10**5000, -1], strict=True)))
        assert list(cache.get_many(keys).values()) == [10**5000, -1]


@pytest.mark.parametrize("megabytes", [2, 20])
def test_a_value_that_is_too_large_removes_only_an_old_copy(cache, other, megabytes, caplog):
    large = b"x" * (megabytes << 20)
    cache.get_or_set("a", "a copy")
    cache.set("c", "an original")
    assert cache.set_many({"a": large, "b": 1, "c": large}) == ["a", "c"]
    assert other.get_many("abc") == {"b": 1, "c": "an original"}
    other.set("a", large)
    assert cache.get_or_set("a", large) == large
    assert not cache.add("a", large)
    assert "a" not in cache
    assert "'default'" in caplog.text


def test_inspect_says_that_a_value_was_too_large(fleet):
    cache = cache_at(fleet[0].address)
    assert cache.get("huge") is None
    cache.set("huge", b"x" * (20 << 20))
    inspect = ["-m", "pannier_sidecar", "inspect", "--address", fleet[0].address]
    told = subprocess.run([sys.executable, *inspect, cache.make_key("huge")], capture_output=True)
    assert b"too large" in told.stdout


def test_a_namespace_can_hold_large_pages(fleet):
    pages = [cache_at(each.address, namespace="pages") for each in fleet]
    pages[0].set("a", large := "x" * (5 << 20))
    assert pages[1].get("a") == large


class Json:
    dumps, loads = staticmethod(json.dumps), staticmethod(json.loads)


@pytest.mark.parametrize("kind", [Json, Json(), "django.core.cache.backends.redis.RedisSerializer"])
def test_redis_cache_s_serializers_work(fleet, kind):
    cache = cache_at(fleet[0].address, serializer=kind)
    cache.set_many({"a": {"b": "é"}, "count": 1})
    assert (cache.get("a"), cache.incr("count"), cache.get("count")) == ({"b": "é"}, 2, 2)


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        ("redis://:secret@127.0.0.1:6379/1", {}, "sidecar's settings"),
        (["127.0.0.1:1", "127.0.0.1:2"], {}, "one sidecar's address"),
        ("nowhere", {}, "host:port"),
        ("127.0.0.1:1", {"pool_class": "x"}, "no option 'pool_class'"),
    ],
)
def test_what_is_left_of_redis_s_settings_is_named(location, options, message):
    with pytest.raises(ImproperlyConfigured, match=message) as raised:
        cache_at(location, **options)
    assert "secret" not in str(raised.value)


def test_with_the_address_off_nothing_is_cached(caplog):
    cache = cache_at("off")
    assert cache.get("a") is cache.set("a", 1) is cache.get("a") is cache.clear() is None
    assert (cache.get_or_set("a", 2), cache.get_many("a"), cache.add("a", 1)) == (2, {}, True)
    assert cache.get_many("bc") == {} and cache.set_many(dict.fromkeys("bcd", 1)) == []
    assert not caplog.text


USERS_TESTS = """
import django.conf, pytest
from django.core.cache import cache
backend = {"BACKEND": "pannier.django.PannierCache", "LOCATION": "unix:///nowhere"}
django.conf.settings.configure(CACHES={"default": backend})

@pytest.mark.parametrize("value", [1, 2])
def test_it(pannier_sidecar, value):
    assert cache.get("a") is cache.set("a", value) is None
    assert cache.get("a") == cache.get("a") == value
"""


def test_the_testing_fixture_serves_the_cache(tmp_path):
    (tmp_path / "test_it.py").write_text(USERS_TESTS)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pannier.testing"], cwd=tmp_path, check=True
    )


def test_an_unknown_namespace_is_no_miss(fleet):
    with pytest.raises(pannier.InvalidRequest, match="nowhere"):
        cache_at(fleet[0].address, namespace="nowhere").get("a")


def test_what_changed_while_the_sidecar_was_away_does_not_come_back(fleet, other, caplog):
    with Sidecar(dict(fleet[0].settings, listen=[f"{fleet[0].address}2"])) as sidecar:
        cache = cache_at(sidecar.address, connect_wait=0)
        other.clear()
        other.get_or_set("a", 1)
        other.set_many(dict.fromkeys("bcs", 1))
        sidecar.stop()
        cache.set_many({"a": 2, "s": 2})
        assert cache.delete("b") is cache.touch("c") is cache.add("d", 1) is False
        with pytest.raises(ValueError):
            cache.incr("c")
        assert (cache.get("d", "miss"), cache.get_many("ce")) == ("miss", {})
        assert cache.get_or_set("f", lambda: 3) == 3
        sidecar.start()
        cache.set("d", "of unknown age")
        assert cache.get_many("abcds") == {"c": 1, "s": 1}
    assert caplog.text.count("a call to the cache 'default' failed") == 1


async def test_nothing_raises_and_nothing_old_returns_while_redis_is_away(world, redis):
    proxy = await world.proxy(redis)
    sidecar = await world.sidecar({"url": f"redis://127.0.0.1:{proxy.port}"})
    cache = cache_at(sidecar.address, namespace="things")
    await cache.aget_or_set("a", 1)
    await cache.aset("b", 1)
    proxy.cut()
    await sidecar.reaches("cache_redis_connected", 0)
    assert await cache.aset_many({"a": 2}) == ["a"]
    assert await cache.adelete("b") is await cache.aadd("c", 1) is await cache.atouch("c") is False
    assert await cache.aget_many("ab") == {}
    assert await cache.aget_or_set("d", 3) == 3
    proxy.restore()
    await sidecar.joined()
    assert await cache.aget_many("ab") == {}


async def test_a_set_after_a_read_that_failed_leaves_no_old_copy(world, redis):
    proxy = await world.proxy(redis)
    sidecar = await world.sidecar({"url": f"redis://127.0.0.1:{proxy.port}"})
    cache = cache_at(sidecar.address, namespace="things")
    fragment = make_template_fragment_key("menu")
    await cache.aget_or_set("basket", ["tea"])
    await cache.aset_many({"count": 5, fragment: "menu"})
    proxy.cut()
    await sidecar.reaches("cache_trusted", 0)
    assert await cache.aget_many(["basket", "count", fragment]) == {}
    await cache.aset_many({"basket": ["cups"], "count": 1, fragment: "menu"})
    proxy.restore()
    await sidecar.joined()
    assert await cache.aget_many(["basket", "count", fragment]) == {"count": 5, fragment: "menu"}


async def test_what_is_cut_short_while_the_sidecar_is_away_leaves_no_old_value(fleet, other):
    with Sidecar(dict(fleet[0].settings, listen=[f"{fleet[0].address}3"])) as sidecar:
        cache = cache_at(sidecar.address, connect_wait=0.2)
        other.clear()
        other.set_many(dict.fromkeys("ac", 1))
        other.get_or_set("b", 1)
        sidecar.stop()
        # An ASGI server cancels the view of a client that hangs up.
        deleting = asyncio.create_task(cache.adelete("a"))
        await asyncio.sleep(0)
        assert deleting.cancel()
        assert await cache.aget("b") is None
        await cache.aset("b", 2)
        sidecar.start()
        assert await cache.aget_many("abc") == {"c": 1}


def test_only_the_first_call_waits_for_a_frozen_sidecar(monkeypatch):
    with Sidecar() as sidecar:
        cache = cache_at(sidecar.address, timeout=0.5, near_cache_bytes=0)
        cache.set("a", 1)
        timeouts, call = [], cache._store._link.runtime.call
        monkeypatch.setattr(
            cache._store._link.runtime, "call", lambda *a: timeouts.append(a[2]) or call(*a)
        )
        sidecar._process.send_signal(signal.SIGSTOP)
        assert [cache.get("a") for _ in range(4)] == [None] * 4
        sidecar._process.send_signal(signal.SIGCONT)
    assert timeouts[0] == 0.5 and max(timeouts[1:]) <= 0.05
