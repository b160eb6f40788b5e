"""The backend while its sidecar, or the sidecar's Redis, is away."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import pytest
from django.contrib.sessions.backends import cache as cache_sessions
from django.core.cache.utils import make_template_fragment_key
from django.http import HttpResponse
from django.middleware.cache import CacheMiddleware
from django.test import RequestFactory, override_settings
from django.views.decorators.cache import cache_page

import pannier
from pannier import backlog
from pannier.django import PannierCache, store
from pannier.testing import Sidecar
from tests.adapters.transactions.support import set_up_django
from tests.ops.support import reload
from tests.support.waiting import eventually

FRAGMENT = make_template_fragment_key("menu")
SESSION = f"{cache_sessions.KEY_PREFIX}abc"
# Any answer to these would be made up, or would lose a session in silence.
RAISING = [
    ("add", "kept", 2),
    ("add", "kept", 2, 0),
    ("incr", "kept"),
    ("touch", "kept"),
    ("touch", "kept", 0),
    ("add", SESSION, 2),
    ("set", SESSION, 2),
    ("get", SESSION),
]


def cache_at(address, **options):
    set_up_django()
    return PannierCache(address, {"OPTIONS": {"timeout": 30, "connect_wait": 0} | options})


@pytest.fixture
def sidecar(fleet):
    """One of the fleet that a test may stop."""
    settings = {name: value for name, value in fleet[0].settings.items() if name != "listen"}
    with type(fleet[0])(settings) as sidecar:
        cache_at(sidecar.address).clear()
        yield sidecar


@pytest.fixture
def short_session_wait(monkeypatch):
    monkeypatch.setattr(store, "SESSION_WAIT_SECONDS", 0.1)


def test_while_the_sidecar_is_away(sidecar, short_session_wait, caplog):
    cache = cache_at(sidecar.address)
    cache.get_or_set("copy", 1)
    cache.set_many(dict.fromkeys(["set", "deleted", "kept", FRAGMENT, SESSION], 1))
    sidecar.stop()
    assert cache.set_many({"copy": 2, "set": 2}) == ["copy", "set"]
    assert cache.delete("deleted") is False
    for method, *args in RAISING:
        with pytest.raises(pannier.Unreachable):
            getattr(cache, method)(*args)
    assert (cache.get("new", "miss"), cache.get_many(["kept", FRAGMENT])) == ("miss", {})
    cache.set(FRAGMENT, 2)
    assert cache.get_or_set("loaded", lambda: 3) == 3
    sidecar.start()
    cache.set("new", 4)
    keys = ["copy", "set", "deleted", "kept", "loaded", "new", FRAGMENT, SESSION]
    assert cache.get_many(keys) == {"kept": 1, "new": 4, FRAGMENT: 1, SESSION: 1}
    assert caplog.text.count("a call to the cache 'default' failed") == 1


@pytest.fixture
async def behind_proxy(world, redis):
    proxy = await world.proxy(redis)
    sidecar = await world.sidecar({"url": f"redis://127.0.0.1:{proxy.port}"})
    return proxy, sidecar, cache_at(sidecar.address, namespace="things")


async def test_while_redis_is_away(behind_proxy, short_session_wait):
    proxy, sidecar, cache = behind_proxy
    await cache.aget_or_set("copy", 1)
    await cache.aset_many(dict.fromkeys(["set", "deleted", "kept", FRAGMENT, SESSION], 1))
    proxy.cut()
    await sidecar.reaches("cache_trusted", 0)
    assert await cache.aget_many(["set", FRAGMENT]) == {}
    await cache.aset_many({"copy": 2, "set": 2, FRAGMENT: 2})
    assert await cache.adelete("deleted") is False
    for method, *args in RAISING:
        with pytest.raises((pannier.Unavailable, pannier.DeadlineExceeded)):
            await getattr(cache, f"a{method}")(*args)
    assert await cache.aget_or_set("loaded", 3) == 3
    proxy.restore()
    await sidecar.joined()
    keys = ["copy", "set", "deleted", "kept", FRAGMENT, SESSION]
    assert await cache.aget_many(keys) == {"kept": 1, FRAGMENT: 1, SESSION: 1}


async def test_a_session_s_read_waits_for_redis(behind_proxy, caplog, monkeypatch):
    monkeypatch.setattr(store, "SESSION_WAIT_SECONDS", 60)
    proxy, sidecar, cache = behind_proxy
    await cache.aset(SESSION, {"user": "ann"})
    proxy.cut()
    await sidecar.reaches("cache_trusted", 0)
    reading = asyncio.create_task(cache.aget(SESSION))
    await eventually(lambda: "cannot reach Redis" in caplog.text)
    proxy.restore()
    assert await reading == {"user": "ann"}


def test_a_session_outlives_a_restart_of_the_sidecar(sidecar, caplog, monkeypatch):
    monkeypatch.setattr(store, "SESSION_WAIT_SECONDS", 60)
    backend = {
        "BACKEND": "pannier.django.PannierCache",
        "LOCATION": sidecar.address,
        "KEY_FUNCTION": lambda key, prefix, version: key[::-1],
        "OPTIONS": {"connect_wait": 0},
    }
    with override_settings(CACHES={"default": backend}), ThreadPoolExecutor(1) as request:
        session = cache_sessions.SessionStore()
        session["user"] = "ann"
        session.save()
        sidecar.stop()
        loading = request.submit(cache_sessions.SessionStore(session.session_key).load)
        asyncio.run(eventually(lambda: "no sidecar answers" in caplog.text))
        sidecar.start()
        assert loading.result() == {"user": "ann"}


async def test_a_write_that_is_cancelled_leaves_no_old_value(sidecar):
    """An ASGI server cancels the view of a client that hangs up."""
    cache = cache_at(sidecar.address, connect_wait=30)
    cache.set_many(dict.fromkeys("abc", 1))
    sidecar.stop()
    for writing in map(asyncio.create_task, [cache.adelete("a"), cache.aset("b", 2)]):
        await asyncio.sleep(0)
        assert writing.cancel()
        await asyncio.wait([writing])
    await asyncio.to_thread(sidecar.start)
    assert await cache.aget_many("abc") == {"c": 1}


def test_a_write_raises_when_no_more_invalidations_can_be_kept(sidecar, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 2 * backlog.Name("", "key", ":1:a").weight)
    cache = cache_at(sidecar.address)
    cache.get_or_set("copy", 1)
    cache.set_many(dict.fromkeys("abc", 1))
    sidecar.stop()
    cache.set_many(dict.fromkeys("ab", 2))
    for method, *args in [("set", "c", 2), ("delete", "c"), ("delete_many", "c")]:
        with pytest.raises(pannier.Unreachable, match="not kept"):
            getattr(cache, method)(*args)
    sidecar.start()
    assert cache.get_many([*"abc", "copy"]) == {"c": 1, "copy": 1}


def test_a_page_that_is_cached_twice_keeps_no_invalidation(sidecar, monkeypatch):
    """Both `cache_page` and the site-wide cache set it, after what is one miss to the backend."""
    monkeypatch.setattr(backlog, "MAX_BYTES", 0)
    backend = {"BACKEND": "pannier.django.PannierCache", "LOCATION": sidecar.address}
    backend["OPTIONS"] = {"connect_wait": 0}
    sidecar.stop()
    with override_settings(CACHES={"default": backend}, ALLOWED_HOSTS=["*"]):
        site = CacheMiddleware(cache_page(60)(lambda request: HttpResponse("page")))
        assert site(RequestFactory().get("/")).content == b"page"


JOB = """
import atexit, sys
atexit.register(print, "an earlier exit handler")
import django.conf
from django.core.cache import cache
backend = {"BACKEND": "pannier.django.PannierCache", "OPTIONS": {"connect_wait": 0}}
django.conf.settings.configure(CACHES={"default": backend})
report = open("report", "w")
report.write("never flushed")
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("code", "more", "status"),
    [
        ("cache.delete('a')", {}, 1),
        ("cache.set('a', 1); sys.exit(0)", {}, 1),
        ("cache.get('a'); cache.get_or_set('a', 1)", {}, 0),
        ("cache.clear(); sys.exit(3)", {"RUN_MAIN": "true"}, 3),
    ],
    ids=["delete", "set", "reads", "runserver's reload"],
)
def test_a_job_fails_if_it_ends_with_an_invalidation_unsent(tmp_path, code, more, status):
    environment = os.environ | more | {"PANNIER_ADDRESS": f"unix://{tmp_path}/none"}
    job = subprocess.run(
        [sys.executable, "-c", JOB, code],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (job.returncode, "may still hold old values" in job.stderr) == (status, status == 1)
    assert job.stdout == "an earlier exit handler\n"
    assert (tmp_path / "report").read_text() == "never flushed"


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


def test_a_restart_holds_up_no_call_that_can_go_on_without_the_sidecar(sidecar):
    """They share one wait, of an eighth of `connect_wait`. A call that raises would wait half."""
    cache = cache_at(sidecar.address, connect_wait=4)
    cache.set("a", 1)
    sidecar.stop()
    began_at, before = monotonic(), cache.stats()
    assert (cache.get("a"), cache.get_many("ab"), cache.get_or_set("c", 3)) == (None, {}, 3)
    after = cache.stats()
    assert (cache.set_many({"a": 2, "b": 2}), cache.delete("a")) == (["a", "b"], False)
    assert monotonic() - began_at < 1.9
    counts = [getattr(after, n) - getattr(before, n) for n in ("errors", "fallbacks", "loads")]
    assert (counts, before.connected, after.connected) == ([3, 4, 1], True, False)
    assert cache.stats().kept_invalidations == 2
    sidecar.start()
    assert cache.get("a") is None


async def test_a_limit_that_a_reload_has_raised_needs_no_restart_of_the_site(world):
    sidecar = await world.sidecar(None, None, {"max_value_bytes": 100})
    cache = cache_at(sidecar.address, namespace="things")
    await cache.aset("page", bytes(200))
    await reload(sidecar, None, None, {"max_value_bytes": 300})
    for _ in ("which finds that out", "which is stored"):
        await cache.aset("page", bytes(200))
    assert await cache.aget("page") == bytes(200)


async def test_set_many_is_one_call_and_fails_only_what_is_too_large(world, monkeypatch):
    sidecar = await world.sidecar(limits={"max_value_bytes": 100})
    cache = cache_at(sidecar.address, namespace="things")
    await cache.aset("large", "old")
    runtime, methods = cache._async_store._link.runtime, []
    call = runtime.call
    monkeypatch.setattr(runtime, "call", lambda *a: methods.append(a[0]) or call(*a))
    values = {f"key{number}": number for number in range(50)}
    assert await cache.aset_many(values | {"large": bytes(200)}) == ["large"]
    assert [method for method in methods if method.startswith("Set")] == ["SetMany"]
    assert await cache.aget_many([*values, "large"]) == values
