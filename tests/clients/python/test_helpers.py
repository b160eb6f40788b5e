import asyncio
import subprocess
import sys

import pytest
import sqlalchemy
from django.db import transaction
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

import pannier
import pannier.django
import pannier.sqlalchemy
from pannier.testing import Sidecar
from tests.adapters.transactions.support import set_up_django
from tests.support.waiting import free_port


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar({"namespaces": {"things": {"set_hold_off": 0}}}) as sidecar:
        yield sidecar


@pytest.fixture
def things(sidecar):
    with pannier.Client(sidecar.address, timeout=30) as client:
        things = client.namespace("things", pannier.codecs.JSON)
        things.invalidate(all=True)
        things.set("a", 1)
        yield things


@pytest.fixture
def away():
    return pannier.Client(f"127.0.0.1:{free_port()}", connect_wait=0).namespace("things")


def test_django_invalidates_after_the_outermost_commit(things, away):
    set_up_django()
    with transaction.atomic():
        pannier.django.invalidate_on_commit(things, "a")
        transaction.set_rollback(True)
    with transaction.atomic():
        with transaction.atomic():
            pannier.django.invalidate_on_commit(things, "a")
        assert things.get("a") == 1
    assert things.get("a") is None
    things.set("a", 1)
    with pytest.raises(pannier.Unreachable), transaction.atomic():
        pannier.django.invalidate_on_commit(away, "a")
        pannier.django.invalidate_on_commit(things, "a")
    assert things.get("a") is None


def test_django_refuses_a_namespace_that_nobody_would_await():
    with pytest.raises(TypeError, match=r"pannier\.Client"):
        pannier.django.invalidate_on_commit(pannier.AsyncClient().namespace("things"), "a")


async def test_a_set_reconnects_after_a_restart_that_the_loop_has_not_seen(sidecar):
    async with pannier.AsyncClient(sidecar.address, timeout=30) as client:
        things = client.namespace("things")
        await things.get("a")
        sidecar.stop()
        sidecar.start()
        assert (await things.set("a", b"1")).applied


def test_sqlalchemy_invalidates_after_the_outermost_commit(things):
    with Session(sqlalchemy.create_engine("sqlite://")) as session:
        for end in (session.rollback, session.close):
            with session.begin_nested():
                pannier.sqlalchemy.invalidate_on_commit(session, things, "a")
            end()
            session.commit()
        with session.begin_nested():
            pannier.sqlalchemy.invalidate_on_commit(session, things, "a")
        session.begin_nested().rollback()
        assert things.get("a") == 1
        session.commit()
        assert things.get("a") is None


def test_sqlalchemy_reports_a_failure_and_sends_the_rest(things, away):
    with Session(sqlalchemy.create_engine("sqlite://")) as session:
        session.execute(sqlalchemy.text("create table t as select 1"))
        pannier.sqlalchemy.invalidate_on_commit(session, away, "a")
        pannier.sqlalchemy.invalidate_on_commit(session, things, "a")
        with pytest.raises(pannier.Unreachable):
            session.commit()
        assert things.get("a") is None
        assert session.scalar(sqlalchemy.text("select * from t")) == 1


@pytest.mark.parametrize("is_scoped", [False, True])
async def test_sqlalchemy_async_sessions(sidecar, things, is_scoped):
    engine = create_async_engine("sqlite+aiosqlite://")
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    session = scoped if is_scoped else scoped()
    async with pannier.AsyncClient(sidecar.address) as client, scoped():
        async with session.begin():
            await session.execute(sqlalchemy.text("select 1"))
            pannier.sqlalchemy.invalidate_on_commit(session, client.namespace("things"), "a")
            assert things.get("a") == 1
        assert things.get("a") is None
    await engine.dispose()


FORKING = """
import asyncio, os, sys, threading, pannier
things = pannier.Client(sys.argv[1], timeout=30).namespace("things")
awaited = pannier.AsyncClient(sys.argv[1], timeout=30).namespace("things")

def churn(name):
    for n in range(50):
        things.set(name, b"%d" % n)
        assert things.get(name) == things.get(name) == b"%d" % n

loop = asyncio.new_event_loop()
assert things.get("a") == loop.run_until_complete(awaited.get("a")) == b"1"
busy = threading.Thread(target=churn, args=["parent"])
busy.start()
children = []
for n in range(4):
    if not (pid := os.fork()):
        churn(f"child {n}")
        for _ in "ab":
            assert asyncio.run(awaited.read(f"child {n}", no_admit=True)).value == b"49"
        things.invalidate("a")
        sys.exit()
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
busy.join()
assert things.get("a") is None and loop.run_until_complete(awaited.get("a")) is None
"""


def test_forked_workers_share_a_preloaded_client(sidecar, things):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, sidecar.address]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (run.returncode, run.stderr) == (0, "")
