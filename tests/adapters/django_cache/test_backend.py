"""What the backend promises beyond Django's own tests."""

import asyncio
import hashlib
import json
import re
import subprocess
import sys
import threading
from urllib.request import ProxyHandler, build_opener

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.sessions.backends import cache as cache_sessions
from django.core.cache import CacheKeyWarning, caches
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_finished
from django.http import HttpResponse
from django.middleware.cache import CacheMiddleware
from django.test import RequestFactory, override_settings
from django.views.decorators.cache import cache_page
from django.views.decorators.vary import vary_on_headers

import pannier
from pannier.django import PannierCache, misses
from tests.adapters.transactions.support import elsewhere, set_up_django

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


def command(sidecar, name, key):
    arguments = ["-m", "pannier_sidecar", name, "--address", sidecar.address, "--django", key]
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stdout


def not_cached(sidecar, reason):
    with build_opener(ProxyHandler({})).open(f"http://{sidecar.ops_address}/metrics") as reply:
        text = reply.read().decode()
    return sum(map(float, re.findall(rf'^cache_not_cached_total.*"{reason}".* (.+)', text, re.M)))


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


@pytest.mark.parametrize("read", ["get", "has_key", "get_many"])
@pytest.mark.parametrize("write", ["set", "set_many"])
def test_a_set_replaces_what_another_caller_set_after_its_miss(cache, other, read, write):
    assert not getattr(cache, read)(["a"] if read == "get_many" else "a")
    elsewhere(other.set, "a", "queued")
    getattr(cache, write)(*([{"a": "done"}] if write == "set_many" else ["a", "done"]))
    assert other.get("a") == "done"


@each_change
def test_an_add_of_what_was_read_before_a_change_is_refused(cache, other, change):
    """django-waffle fills its cache with `add`."""
    assert cache.get("a") is None
    elsewhere(change, other)
    assert (cache.add("a", "old"), other.get("a"), cache.add("a", "new")) == (False, None, True)


def test_the_refusal_has_a_metric_and_a_reason(fleet, cache, other):
    before = not_cached(fleet[0], "deleted_since_miss")
    assert cache.get("a") is None
    elsewhere(other.delete, "a")
    elsewhere(other.set, "a", "later")
    cache.set("a", "old")
    assert "deleted" in command(fleet[0], "inspect", "a")
    assert not_cached(fleet[0], "deleted_since_miss") == before + 1
    assert other.get("a") is None


@pytest.mark.parametrize("end", ["hit", "request", "close", "time", "others"])
def test_a_miss_is_forgotten(cache, other, end, monkeypatch):
    monkeypatch.setattr(misses, "MAX_NAMES", 3)
    assert cache.get("a") is None
    elsewhere(other.delete, "a")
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
    monkeypatch.setattr(misses, "MAX_NAMES", 3)
    assert cache.get_many("abcdef") == {}
    elsewhere(other.clear)
    cache.set_many(dict.fromkeys("abcdef", "old"))
    assert cache.get_many("abcdef") == {}


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("call", [("aset", "a", "running"), ("adelete", "a"), ("aclear",)])
async def test_a_child_task_uses_its_parent_s_miss_up(cache, other, call, is_deleted):
    assert await cache.aget("a") is None
    if is_deleted:
        elsewhere(other.delete, "a")
    await asyncio.create_task(getattr(cache, call[0])(*call[1:]))
    await cache.aset("a", "done")
    assert await cache.aget("a") == "done"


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


def hashed(key, prefix, version):
    return hashlib.sha256(f"{prefix}:{version}:{key}".encode()).hexdigest()


@pytest.mark.parametrize("key_function", [None, hashed])
def test_a_page_that_was_rendered_before_a_clear_is_not_served(fleet, cache, other, key_function):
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
    backend["KEY_FUNCTION"] = key_function
    with override_settings(CACHES={"default": backend}, ALLOWED_HOSTS=["*"]):
        assert isinstance(caches["default"], PannierCache)
        assert [get(each) for each in ["en", "fr", "en", "en"]] == [b"old", *[b"new"] * 3]


@pytest.mark.parametrize("twist", ["site-wide cache", "many misses", "a large batch"])
def test_a_page_stays_a_copy(fleet, cache, other, twist, monkeypatch):
    monkeypatch.setattr(misses, "MAX_NAMES", 3)
    texts = iter(["old", "new"])

    @cache_page(60)
    def view(request):
        if twist == "many misses":
            assert not any(map(cache.get, "abcd"))
        elif twist == "a large batch":
            assert not cache.get_many("abcd")
        if (text := next(texts)) == "old":
            elsewhere(other.clear)
        return HttpResponse(text)

    backend = {"BACKEND": "pannier.django.PannierCache", "LOCATION": fleet[0].address}
    with override_settings(CACHES={"default": backend}, ALLOWED_HOSTS=["*"]):
        site = CacheMiddleware(view) if twist == "site-wide cache" else view
        pages = [site(RequestFactory().get("/")).content for _ in range(3)]
    assert pages == [b"old", b"new", b"new"]


def test_the_site_wide_cache_has_the_last_word_on_what_a_page_varies_by(fleet, cache):
    view = cache_page(60)(lambda request: HttpResponse(request.headers["Cookie"]))
    backend = {"BACKEND": "pannier.django.PannierCache", "LOCATION": fleet[0].address}
    with override_settings(CACHES={"default": backend}, ALLOWED_HOSTS=["*"]):
        site = CacheMiddleware(vary_on_headers("Cookie")(view))
        for user in ["ann", "bob", "ann"]:
            assert (
                site(RequestFactory().get("/", headers={"Cookie": user})).content == user.encode()
            )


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


@pytest.mark.filterwarnings("ignore::django.core.cache.CacheKeyWarning")
@pytest.mark.parametrize("key", ["a", "k" * 300, "é" * 5000], ids=len)
def test_the_commands_find_a_key_by_its_name_in_django(fleet, cache, key):
    cache.set(key, 1)
    assert re.search(r"^Redis +(?!nothing)\w", command(fleet[0], "inspect", key), re.M)
    command(fleet[0], "invalidate", key)
    assert cache.get(key) is None


@pytest.mark.parametrize("megabytes", [2, 20])
def test_a_value_that_is_too_large_is_as_if_evicted(fleet, cache, other, megabytes, caplog):
    large, before = b"x" * (megabytes << 20), not_cached(fleet[0], "max_value_bytes")
    cache.get_or_set("a", "a copy")
    cache.set("c", "an original")
    cache._store._link.warn_of_size_at.clear()
    counted = cache.stats().too_large
    assert cache.set_many({"a": large, "b": 1, "c": large}) == ["a", "c"]
    assert cache.stats().too_large == counted + 2
    assert not_cached(fleet[0], "max_value_bytes") == before + 2
    assert "too large" in command(fleet[0], "inspect", "a")
    assert other.get_many("abc") == {"b": 1}
    assert cache.get_or_set("a", large) == large
    assert (cache.add("a", large), cache.add("b", large)) == (True, False)
    assert other.get_many("abc") == {"b": 1}
    [warning] = caplog.messages
    assert "the value of ':1:a' in 'default' is too large" in warning


def test_a_session_that_is_too_large_raises(cache):
    cache.set(key := f"{cache_sessions.KEY_PREFIX}abc", "small")
    for write in (cache.set, cache.add):
        with pytest.raises(pannier.LimitExceeded, match="max_value_bytes") as raised:
            write(key, b"x" * (2 << 20))
        assert "abc" not in str(raised.value)
    assert cache.get(key) == "small"


def test_a_namespace_can_hold_large_pages(fleet):
    pages = [cache_at(each.address, namespace="pages") for each in fleet]
    pages[0].set("a", large := "x" * (5 << 20))
    assert pages[1].get("a") == large


class Json:
    dumps, loads = staticmethod(json.dumps), staticmethod(json.loads)


class Buffered(Json):
    dumps = staticmethod(lambda value: memoryview(json.dumps(value).encode()))


@pytest.mark.parametrize(
    "kind", [Json, Json(), Buffered, "django.core.cache.backends.redis.RedisSerializer"]
)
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
    assert cache.get("a") is cache.set("a", 1) is cache.get("a") is None and cache.clear()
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
