"""Transactions on one pod, while changes reach the fleet through another or through the outbox."""

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import pannier
from tests.adapters.transactions.support import Price, url_of
from tests.support.postgres import Database
from tests.support.waiting import eventually


@pytest.fixture
async def session(shop):
    engine = create_async_engine(url_of(shop.port, "asyncpg"), isolation_level="REPEATABLE READ")
    async with AsyncSession(engine) as session:
        yield session
    await engine.dispose()


def loader_of(session):
    return lambda key: session.scalar(sqlalchemy.select(Price.price).filter_by(sku=key))


@pytest.mark.parametrize("purge", [{"keys": ["a"]}, {"tags": ["owner"]}, {"all": True}])
async def test_a_purge_on_another_pod_outlasts_an_old_snapshot(world, redis, shop, session, purge):
    here, there = [await world.sidecar(redis) for _ in "ab"]
    async with pannier.AsyncClient(here.address, timeout=30) as client:
        things, load = client.namespace("things", pannier.codecs.JSON), loader_of(session)
        await client.moment()
        await load("b")
        shop.reprice(2)
        await there.call("Invalidate", wait_for_fleet=True, **purge)
        assert await things.get_or_load("a", load, tags="owner") == 1
        assert (await things.get("a"), (await there.get("a")).value) == (None, b"")
        await session.rollback()
        await load("b")
        assert await things.get_or_load("a", load, tags="owner") == 2
        assert await there.value("a") == b"2"


async def test_with_the_outbox_the_application_calls_nothing(world, redis, shop, session):
    database = Database(shop.port, "postgres")
    outbox = {"tables": {"prices": "sku"}, "dsn": database.dsn}
    await database.set_up_outbox(outbox)
    sidecar = await world.sidecar(redis, namespace={"outbox": outbox})
    async with pannier.AsyncClient(sidecar.address, timeout=30) as client:
        things, load = client.namespace("things", pannier.codecs.JSON), loader_of(session)

        async def is_cached_as(price):
            loaded = await things.get_or_load("a", load)
            await session.rollback()
            return loaded == await things.get("a") == price

        await session.execute(sqlalchemy.update(Price).values(price=2))
        assert (await things.get_or_load("a", load), await things.get("a")) == (2, None)
        await session.rollback()
        await eventually(lambda: is_cached_as(1))
        await session.execute(sqlalchemy.update(Price).values(price=3))
        await session.commit()
        await eventually(lambda: is_cached_as(3))
