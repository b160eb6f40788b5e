"""examples/django under gunicorn: two pods of two workers, with ATOMIC_REQUESTS."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import pytest

from tests.support.waiting import eventually

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples" / "django"
GUNICORN = "-m gunicorn shop.wsgi --preload --workers 2 --threads 4 --no-control-socket"


class Browser:
    """Each request goes to the next pod."""

    def __init__(self, pods):
        self._pods, self.cookie = cycle(pods), ""

    def request(self, path, form=None):
        headers = {"Host": "localhost", "Cookie": self.cookie}
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        with closing(HTTPConnection(*next(self._pods), timeout=60)) as connection:
            method = "GET" if form is None else "POST"
            connection.request(method, path, urlencode(form or {}), headers)
            response = connection.getresponse()
            self.cookie = response.headers.get("Set-Cookie", self.cookie).partition(";")[0]
            return response.status, response.read().decode().strip()

    def get(self, path, form=None):
        status, text = self.request(path, form)
        assert status == 200, text
        return json.loads(text) if text.startswith("{") else text

    def post(self, path, **form):
        return self.get(path, form)


@pytest.fixture(scope="module")
def environment(postgres_server):
    environment = {name: text for name, text in os.environ.items() if name != "REDIS_URL"} | {
        "DJANGO_SETTINGS_MODULE": "shop_settings",
        "PGPORT": str(postgres_server.port),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
    }
    migrate = [sys.executable, "manage.py", "migrate", "--run-syncdb"]
    subprocess.run(migrate, cwd=EXAMPLE, env=environment, check=True)
    return environment


@contextmanager
def gunicorn(environment, **more):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen(
            [sys.executable, *GUNICORN.split(), "--bind", f"fd://{listener.fileno()}"],
            cwd=EXAMPLE,
            env=environment | more,
            pass_fds=[listener.fileno()],
            process_group=0,
        )
        try:
            yield listener.getsockname()
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.fixture(scope="module")
def sites(environment, fleet):
    """Two pods for each session engine."""
    with ExitStack() as stack:
        yield {
            engine: [
                stack.enter_context(
                    gunicorn(environment, SESSIONS=engine, PANNIER_ADDRESS=sidecar.address)
                )
                for sidecar in fleet
            ]
            for engine in ("cache", "cached_db")
        }


def browser_of(pods):
    browser = Browser(pods)
    browser.post("/products/tea", price=1)
    browser.get("/clear")
    return browser


@pytest.fixture
def browser(sites):
    return browser_of(sites["cache"])


def at_once(count, call):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda _: call(), range(count)))


@pytest.mark.parametrize("login", ["/login", "/write-and-login"])
@pytest.mark.parametrize("engine", ["cache", "cached_db"])
def test_a_session_follows_its_user_from_pod_to_pod(sites, engine, login):
    browser = browser_of(sites[engine])
    browser.post("/basket", item="0")
    thief = Browser(sites[engine])
    thief.cookie = browser.cookie
    browser.post(login, user="ann")
    assert thief.get("/basket") == {"user": None, "items": []}
    for count in range(1, 12):
        expected = {"user": "ann", "items": list(map(str, range(count + 1)))}
        assert browser.post("/basket", item=count) == expected
        assert browser.get("/basket") == browser.get("/basket") == expected
    cookie = browser.cookie
    browser.post("/logout")
    for _ in range(4):
        thief.cookie = cookie
        assert thief.get("/basket")["user"] is None


def test_a_page_is_cached_just_after_a_clear_and_until_the_next(browser):
    for price in range(2, 6):
        assert browser.get("/")["tea"] == price - 1
        browser.post("/products/tea", price=price)
        assert [browser.get("/")["tea"] for _ in range(4)] == [price - 1] * 4
        browser.get("/clear")


def test_a_fragment_is_cached_just_after_its_delete(browser, postgres_server):
    database = psycopg.connect(
        host="127.0.0.1", port=postgres_server.port, user="postgres", autocommit=True
    )
    for price in range(2, 6):
        assert browser.post("/products/tea", price=price) == f"tea costs {price}"
        assert {browser.get("/products/tea") for _ in range(2)} == {f"tea costs {price}"}
        database.execute("UPDATE shop_product SET price = 0")
        assert {browser.get("/products/tea") for _ in range(4)} == {f"tea costs {price}"}
    database.close()


def test_a_rate_limit_is_exact(browser):
    for _ in range(2):
        statuses = at_once(60, lambda: browser.request("/search?q=tea")[0])
        assert Counter(statuses) == {200: 10, 429: 50}
        browser.get("/clear")


def test_get_or_set_loads_once_across_the_fleet(browser):
    assert len({report["at"] for report in at_once(16, lambda: browser.get("/report"))}) == 1


@pytest.mark.parametrize("size", [2 << 20, 20 << 20])
def test_a_page_that_is_too_large_to_cache_is_served(browser, size):
    assert [len(browser.get(f"/large/{size}")) for _ in range(3)] == [size] * 3


def test_pages_render_while_the_sidecar_is_away(sites, fleet, browser):
    away, there = (Browser([pod]) for pod in sites["cached_db"])
    away.post("/login", user="ann")
    there.cookie = away.cookie
    assert there.get("/basket")["user"] == "ann"
    assert there.get("/products/tea") == "tea costs 1"
    fleet[0].stop()
    try:
        assert away.post("/products/tea", price=2) == away.get("/products/tea") == "tea costs 2"
        assert away.get("/")["tea"] == 2 and away.get("/report")
        assert away.request("/search")[0] == 500
        assert away.post("/basket", item="tea") == {"user": "ann", "items": ["tea"]}
        assert Browser(sites["cache"]).request("/basket", {"item": "tea"})[0] == 500
        away.post("/logout")
    finally:
        fleet[0].start()
    asyncio.run(eventually(lambda: there.get("/products/tea") == "tea costs 2"))
    asyncio.run(eventually(lambda: there.get("/basket")["user"] is None))


def test_the_same_code_runs_on_redis(environment, redis_server):
    with gunicorn(environment, REDIS_URL=f"{redis_server.url}/1") as pod:
        browser = browser_of([pod])
        browser.post("/login", user="ann")
        assert browser.get("/basket")["user"] == "ann"
        assert (browser.get("/")["tea"], browser.get("/products/tea")) == (1, "tea costs 1")
