import asyncio

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import pannier
from pannier.sqlalchemy import invalidate_on_commit
from tests.adapters.transactions.support import Price, elsewhere, url_of

REPRICE = sqlalchemy.update(Price).values(price=2)


@pytest.fixture
def engine(sqlalchemy_app):
    return sqlalchemy_app.engine.execution_options(isolation_level="READ COMMITTED")


@pytest.fixture(params=["asyncpg", "psycopg"])
async def async_engine(request, shop):
    engine = create_async_engine(url_of(shop.port, request.param))
    yield engine
    await engine.dispose()


@pytest.fixture
async def awaited(sidecar, things):
    async with pannier.AsyncClient(sidecar.address, timeout=30) as client:
        yield client.namespace("things", things.codec)


def loader_of(session):
    return lambda key: session.get(Price, key).price


@pytest.mark.parametrize("transactions", [0, 1, 3])
def test_a_row_that_the_session_holds_does_not_restore_the_old_value(
    engine, shop, things, transactions
):
    with Session(engine, expire_on_commit=False) as session:
        row = session.get(Price, "a")
        shop.reprice(2)
        for _ in range(transactions):
            session.scalar(sqlalchemy.select(1))
            session.commit()
        for load in (loader_of(session), lambda key: row.price):
            assert (things.get_or_load("a", load), shop.cached()) == (1, None)
        assert not things.set("a", row.price).applied
        assert things.get_or_load("b", loader_of(session)) == shop.cached("b") == 1
    assert things.get_or_load("a", shop.price) == shop.cached() == 2


@pytest.mark.parametrize("how", ["add", "merge"])
def test_a_row_from_another_session_does_not_restore_the_old_value(engine, shop, things, how):
    with Session(engine) as first:
        row = first.get(Price, "a")
    shop.reprice(2)
    with Session(engine) as session:
        row = session.merge(row, load=False) if how == "merge" else session.add(row) or row
        assert (things.get_or_load("a", loader_of(session)), shop.cached()) == (1, None)
        session.commit()
        assert things.get_or_load("a", loader_of(session)) == shop.cached() == 2


@pytest.mark.parametrize("how", ["AUTOCOMMIT", "COMMIT"])
def test_a_write_that_outlasts_a_rollback_is_invalidated(sqlalchemy_app, shop, things, how):
    shop.warm()
    engine = sqlalchemy_app.engine
    if how == "AUTOCOMMIT":
        engine = engine.execution_options(isolation_level=how)
    with Session(engine) as session:
        session.execute(REPRICE)
        invalidate_on_commit(session, things, "a")
        if how == "COMMIT":
            session.execute(sqlalchemy.text(how))
    assert (shop.price(), shop.cached()) == (2, None)


async def test_an_async_session_under_autocommit_invalidates_as_it_closes(
    async_engine, shop, awaited
):
    shop.warm()
    async with AsyncSession(
        async_engine.execution_options(isolation_level="AUTOCOMMIT")
    ) as session:
        await session.execute(REPRICE)
        invalidate_on_commit(session, awaited, "a")
    assert (shop.price(), shop.cached()) == (2, None)


def test_a_session_fills_the_cache_again_once_its_rows_have_expired(engine, shop, things):
    with Session(engine) as session:
        row = session.get(Price, "a")
        row.price = 2
        invalidate_on_commit(session, things, "a")
        session.commit()
        assert things.get_or_load("a", lambda key: row.price) == shop.cached() == 2


def test_a_session_is_followed_from_thread_to_thread(engine, shop, things):
    with elsewhere(Session, engine) as session:
        row = elsewhere(session.get, Price, "a")
        shop.reprice(2)
        assert elsewhere(things.get_or_load, "a", loader_of(session)) == row.price == 1
        assert shop.cached() is None


def test_another_thread_s_transaction_holds_back_no_fill(engine, shop, things):
    with Session(engine) as session:
        session.execute(REPRICE)
        shop.warm()
        assert shop.cached() == 1


def test_a_change_that_is_not_flushed_is_not_cached(engine, shop, things):
    with Session(engine) as session:
        row = session.get(Price, "a")
        row.price = 2
        assert (things.get_or_load("a", loader_of(session)), shop.cached()) == (2, None)
        assert not things.set("a", 2).applied
        shop.warm()
        session.commit()
    assert shop.cached() is None


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
@pytest.mark.parametrize("is_used", [True, False])
def test_a_joined_session_invalidates_when_the_connection_commits(
    engine, shop, things, mode, is_used
):
    shop.warm()
    with engine.connect() as connection:
        for end, cached in ((connection.rollback, 1), (connection.commit, None)):
            connection.begin()
            with Session(connection, join_transaction_mode=mode) as session:
                (session if is_used else connection).execute(REPRICE)
                invalidate_on_commit(session, things, "a")
                session.commit()
            assert (things.get_or_load("a", lambda key: 2), shop.cached()) == (2, 1)
            end()
            assert shop.cached() == cached


def test_rows_that_outlive_the_connection_s_rollback_are_not_cached(engine, shop, things):
    with engine.connect() as connection, Session(connection, expire_on_commit=False) as session:
        connection.begin()
        row = session.get(Price, "a")
        row.price = 2
        session.commit()
        connection.rollback()
        assert (things.get_or_load("a", loader_of(session)), shop.cached()) == (2, None)


def test_a_failed_invalidation_keeps_no_other_database_from_committing(
    engine, shop, things, client, tmp_path
):
    other = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    Price.metadata.create_all(other)
    shop.warm()
    with Session(engine) as session:
        invalidate_on_commit(session, client.namespace("unknown"), "a")
        invalidate_on_commit(session, things, "a")
        session.execute(REPRICE)
        session.connection({"bind": other}).execute(sqlalchemy.insert(Price).values(["a", 2]))
        with pytest.raises(pannier.InvalidRequest):
            session.commit()
        assert session.connection({"bind": other}).scalar(sqlalchemy.select(Price.price)) == 2
    assert (shop.price(), shop.cached()) == (2, None)
    other.dispose()


@pytest.mark.parametrize("name", ["before_commit", "after_commit"])
def test_a_commit_hook_can_add_an_invalidation(engine, shop, things, name):
    shop.warm()
    with Session(engine) as session:
        sqlalchemy.event.listen(session, name, lambda _: invalidate_on_commit(session, things, "a"))
        session.execute(REPRICE)
        session.commit()
        assert shop.cached() is None


async def test_an_async_session_caches_only_what_is_committed(async_engine, shop, awaited):
    async def load(key):
        return await session.scalar(sqlalchemy.select(Price.price).filter_by(sku=key))

    async with AsyncSession(async_engine) as session:
        await asyncio.create_task(session.execute(sqlalchemy.text("SELECT reprice(2)")))
        assert not (await awaited.set("b", 2)).applied
        assert (await awaited.get_or_load("a", load), shop.cached()) == (2, None)
        await session.rollback()
        await session.execute(sqlalchemy.text("SELECT length('a')"))
        assert await awaited.get_or_load("a", load) == shop.cached() == 1
        await session.execute(REPRICE)
        invalidate_on_commit(session, awaited, "a")
        assert (await awaited.get_or_load("a", load), shop.cached()) == (2, 1)
        await session.commit()
        assert shop.cached() is None


async def test_an_async_session_s_row_does_not_restore_the_old_value(async_engine, shop, awaited):
    async def load(key):
        return (await session.get(Price, key)).price

    async with AsyncSession(async_engine, expire_on_commit=False) as session:
        row = await session.get(Price, "a")
        await session.commit()
        shop.reprice(2)
        assert await awaited.get_or_load("a", load) == row.price == 1
        assert await awaited.get_or_load("b", load) == 1
    assert (shop.cached("a"), shop.cached("b")) == (None, 1)


async def test_a_joined_async_session_invalidates_at_the_real_commit(async_engine, shop, awaited):
    shop.warm()
    async with async_engine.begin() as connection:
        async with AsyncSession(connection) as session, session.begin():
            await session.execute(REPRICE)
            invalidate_on_commit(session, awaited, "a")
        assert shop.cached() == 1
    assert shop.cached() is None


async def test_an_async_session_asks_for_its_moment_when_there_is_no_stamp_file(
    async_engine, shop, awaited, client, monkeypatch
):
    monkeypatch.setattr("pannier.link.ASK_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr("pannier.link.Clock._read_stamp_file", lambda clock: 0)
    shop.things.invalidate("b")
    client.close()
    async with AsyncSession(async_engine) as session:
        row = await session.get(Price, "a")
        shop.reprice(2)
        await awaited.get_or_load_many(["a", "b"], lambda keys: dict.fromkeys(keys, row.price))
    assert (shop.cached("a"), shop.cached("b")) == (None, 1)


@pytest.mark.parametrize("when", ["before_commit", "after_commit"])
def test_a_failed_invalidation_is_raised_once_every_listener_has_run(engine, client, when):
    unknown, ended = client.namespace("unknown"), []
    with Session(engine) as session:
        listen = sqlalchemy.event.listen
        listen(session, when, lambda _: invalidate_on_commit(session, unknown, "a"), once=True)
        listen(session, "after_transaction_end", lambda *_: ended.append(True))
        session.execute(REPRICE)
        with pytest.raises(pannier.InvalidRequest):
            session.commit()
        assert ended == [True]
        assert session.get(Price, "a").price == 2
        session.commit()


async def test_an_async_loader_s_statement_clears_an_earlier_call(async_engine, shop, awaited):
    async def load(key):
        return await session.scalar(sqlalchemy.select(Price.price).filter_by(sku=key))

    async with AsyncSession(async_engine) as session:
        await session.execute(sqlalchemy.text("SELECT md5('a')"))
        assert await awaited.get_or_load("a", load) == shop.cached() == 1
