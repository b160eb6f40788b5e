"""The address `off`."""

import asyncio
from contextlib import aclosing

import pytest
import sqlalchemy.orm

import pannier
from pannier.sqlalchemy import invalidate_on_commit


@pytest.fixture(autouse=True)
def off(monkeypatch):
    monkeypatch.setenv("PANNIER_ADDRESS", "off")


async def test_every_method_works_and_nothing_is_kept(connect, caplog):
    things = connect(None, pannier.codecs.JSON)
    assert not (await things.set("a", 1)).applied
    assert not (await things.set("a", 1, authoritative=True)).applied
    assert await things.add("a", 1)
    assert [await things.increment("n", 2), await things.increment("n", 2)] == [2, 2]
    assert await things.increment("n", create=False) is None
    assert [await things.get_or_load("a", lambda _, n=n: (n,)) for n in (1, 2)] == [[1], [2]]
    assert await things.get_or_load_many(["a", "b"], lambda _: {"b": 3}) == {"b": 3}
    assert (await things.get("a"), await things.get_many(["a", "b"])) == (None, {})
    assert (await things.read("a")).outcome == (await things.read_many("b"))["b"].outcome == "miss"
    assert not (await things.touch("a") or await things.delete("a"))
    receipt = await things.invalidate("a", tags=["t"], all=True, wait_for_fleet=True)
    assert await things.get("a", consistency_token=receipt.consistency_token) is None
    assert await things.prewarm(["a", "b"]) == (2, 0, 0, {})
    async with aclosing(things.watch()) as changes:
        assert (await anext(changes)).missed
    with pytest.raises(pannier.CodecError):
        await things.set("a", {1})
    assert not caplog.records


async def test_a_watch_stays_open_and_quiet():
    async with aclosing(pannier.AsyncClient().namespace("things").watch()) as changes:
        await anext(changes)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(changes), 0.2)


def test_the_decorator_and_transactions_work():
    cache, loads = pannier.Client(), []
    things = cache.namespace("things")

    @pannier.cached(things, key="page/{id}")
    def page(id):
        loads.append(id)
        return pannier.Record(b"page", ["menu"])

    with sqlalchemy.orm.Session(sqlalchemy.create_engine("sqlite://")) as session, session.begin():
        session.execute(sqlalchemy.text("SELECT 1"))
        assert page(1) == b"page"
        session.execute(sqlalchemy.text("CREATE TABLE pages (id int)"))
        invalidate_on_commit(session, things, page.key(2))
        assert page(1) == page(2) == b"page"
    page.invalidate(1), page.invalidate_all()
    assert not things.set("a", b"one", as_of=cache.moment()).applied
    assert (page(1), loads) == (b"page", [1, 1, 2, 1])
