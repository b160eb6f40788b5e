import threading
import time
from concurrent.futures import ThreadPoolExecutor

import django.db
import psycopg
import pytest
import sqlalchemy.exc

import pannier
from tests.adapters.transactions.support import Joined, elsewhere, rolled_back
from tests.support.waiting import free_port

DATABASE_ERRORS = (django.db.Error, sqlalchemy.exc.DBAPIError)


def ways_to_cache(things, load):
    """Each reads the price of "a" under a key of its own, and returns the price and the key."""
    function = pannier.cached(things, name="price")(lambda: load("a"))
    yield things.get_or_load("a", load), "a"
    yield things.get_or_load_many(["many"], lambda keys: {"many": load("a")})["many"], "many"
    yield function(), function.key()
    things.set("set", price := load("a"))
    yield price, "set"


@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "as-with-the-outbox"])
def test_what_was_never_committed_is_not_cached(app, shop, things, is_marked):
    with rolled_back(app.transaction()):
        app.reprice(2)
        if is_marked:
            app.invalidate_on_commit(things, "a")
        results = list(ways_to_cache(things, app.price))
        assert [(price, shop.cached(key)) for price, key in results] == [(2, None)] * 4
    assert things.get_or_load("a", shop.price) == shop.cached() == 1


def test_a_row_that_was_deleted_and_restored_is_not_cached_as_absent(app, shop, things):
    with rolled_back(app.transaction()):
        app.run("DELETE FROM prices")
        assert things.get_or_load("a", lambda key: app.run("SELECT max(price) FROM prices")) is None
    assert things.get_or_load("a", shop.price) == 1


@pytest.mark.parametrize(
    "write",
    [
        "SELECT reprice(2)",
        "WITH changed AS (UPDATE prices SET price = 2 RETURNING 1) SELECT count(*) FROM changed",
        "/* SELECT */ update prices set price = 2",
    ],
)
def test_a_write_that_looks_like_a_read_is_noticed(app, shop, things, write):
    with rolled_back(app.transaction()):
        app.run(write)
        assert (things.get_or_load("a", app.price), shop.cached()) == (2, None)


def test_a_savepoint_that_is_rolled_back_leaves_nothing_cached(app, shop, things):
    with app.transaction(), rolled_back(app.savepoint()):
        app.reprice(2)
        assert things.get_or_load("a", app.price) == 2
    assert shop.cached() is None


def test_a_loader_that_writes_is_cached_only_if_it_commits(app, shop, things):
    def load(block):
        prices = []
        with block:
            app.reprice(2)
            prices.append(app.price())
        return prices[0]

    def load_in_savepoint(key):
        with app.transaction():
            return load(rolled_back(app.savepoint()))

    for undone in (lambda key: load(rolled_back(app.transaction())), load_in_savepoint):
        assert (things.get_or_load("a", undone), shop.cached()) == (2, None)
    assert things.get_or_load("a", lambda key: load(app.transaction())) == shop.cached() == 2


@pytest.mark.parametrize("is_away", [False, True])
def test_a_waiter_is_not_handed_what_was_never_committed(app, shop, things, is_away):
    if is_away:
        away = pannier.Client(f"127.0.0.1:{free_port()}", connect_wait=0)
        things = away.namespace("things", things.codec)
    waiter = []

    def load(key):
        waiter.append(pool.submit(things.get_or_load, key, shop.price))
        app.reprice(2)
        return app.price()

    with ThreadPoolExecutor(1) as pool, rolled_back(app.transaction()):
        assert things.get_or_load("a", load) == 2
        assert waiter[0].result(30) == 1


def test_a_transaction_that_has_written_keeps_nobody_waiting(app, shop, things):
    with rolled_back(app.transaction()):
        app.reprice(2)
        assert things.get_or_load("a", lambda key: shop.warm() or app.price()) == 2
        assert shop.cached() == 1


def test_a_set_is_invalidated_again_at_the_commit(app, shop, things):
    with app.transaction():
        app.reprice(2)
        assert not things.set("a", 2).applied
        shop.warm()
    assert shop.cached() is None


@pytest.mark.parametrize("marks", [{"keys": ["a"]}, {"tags": ["found"]}, {"all": True}])
def test_a_transaction_reads_what_it_has_marked_from_the_database(app, shop, things, marks):
    things.get_or_load("a", lambda key: pannier.Record(1, tags=["found"]))
    assert [things.read("a").tier for _ in "ab"][-1] == "near"
    with app.transaction():
        app.reprice(2)
        options = dict(marks)
        app.invalidate_on_commit(things, *options.pop("keys", []), **options)
        assert things.get_or_load("a", app.price) == 2
        both = things.get_or_load_many(["a", "b"], lambda keys: {k: app.price(k) for k in keys})
        assert both == {"a": 2, "b": 1}
        assert elsewhere(things.get_or_load, "a", shop.price) == 1
    assert things.get_or_load("a", shop.price) == shop.cached() == 2


def test_a_cached_function_reads_what_its_transaction_has_marked(app, things):
    price = pannier.cached(things, name="price")(app.price)
    with app.transaction():
        assert [price("a") for _ in "abc"] == [1] * 3
        app.reprice(2)
        app.invalidate_on_commit(things, price.key("a"))
        assert price("a") == 2


def test_an_old_snapshot_does_not_restore_the_old_value(app, shop, things):
    with app.transaction():
        app.price("b")
        shop.reprice(2)
        things.invalidate(all=True)
        results = list(ways_to_cache(things, app.price))
        assert [(price, shop.cached(key)) for price, key in results] == [(1, None)] * 4
    assert things.get_or_load("a", shop.price) == shop.cached() == 2


def test_a_read_only_transaction_fills_the_cache(app, shop, things):
    with app.transaction():
        app.run("SELECT length(sku) FROM prices WHERE sku <> 'update; delete'")
        app.run("SELECT price FROM prices FOR UPDATE")
        things.invalidate("another", tags=["unrelated"])
        with app.savepoint():
            results = list(ways_to_cache(things, app.price))
    assert [(price, shop.cached(key)) for price, key in results] == [(1, 1)] * 4


def test_a_transaction_asks_for_its_moment_when_there_is_no_stamp_file(app, shop, monkeypatch):
    monkeypatch.setattr("pannier.link.ASK_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr("pannier.link.Clock._read_stamp_file", lambda clock: 0)
    with app.transaction():
        app.price("b")
        shop.reprice(2)
        assert shop.things.get_or_load_many(["a"], lambda keys: {"a": app.price()}) == {"a": 1}
        assert shop.things.get_or_load("b", app.price) == 1
    assert (shop.cached("a"), shop.cached("b")) == (None, 1)


def test_an_earlier_hook_that_raises_loses_no_invalidation(app, shop, things):
    shop.warm()
    with pytest.raises(ZeroDivisionError), app.transaction():
        app.on_commit(lambda: 1 / 0)
        app.reprice(2)
        app.invalidate_on_commit(things, "a")
    # The hook runs before the outer connection's commit, and so prevents it.
    assert (shop.price(), shop.cached()) == ((1, 1) if isinstance(app, Joined) else (2, None))


def test_an_earlier_hook_reads_no_old_value(app, shop, things):
    shop.warm()
    seen = []
    with app.transaction():
        app.on_commit(lambda: seen.append((things.get_or_load("a", shop.price), shop.cached())))
        app.reprice(2)
        app.invalidate_on_commit(things, "a")
    assert seen == [(1, 1) if isinstance(app, Joined) else (2, 2)]


@pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")
def test_a_failed_invalidation_is_raised_after_the_commit(app, shop, things, client):
    shop.warm()
    with pytest.raises(pannier.InvalidRequest), app.transaction():
        app.reprice(2)
        app.invalidate_on_commit(client.namespace("unknown"), "a")
        app.invalidate_on_commit(things, "a")
    assert (shop.price(), shop.cached()) == (2, None)


def test_a_commit_that_is_refused_invalidates_nothing(app, shop, things):
    shop.warm()
    with pytest.raises(DATABASE_ERRORS), app.transaction():
        app.run("UPDATE prices SET code = 1")
        app.invalidate_on_commit(things, "a")
    assert shop.cached() == 1
    assert things.get_or_load("b", shop.price) == shop.cached("b") == 1


def test_a_commit_with_no_answer_invalidates_at_once_and_again(app, shop, things, monkeypatch):
    def lose_the_answer():
        raise psycopg.OperationalError("the connection was lost")

    def gated(work, interval):
        return repeat(lambda: go_on.wait(30) and work(), 0.001)

    runtime, go_on = things._link.runtime, threading.Event()
    repeat = runtime.repeat
    shop.warm()
    things.set("session", 1, authoritative=True)
    with monkeypatch.context() as patch, pytest.raises(DATABASE_ERRORS), app.transaction():
        app.reprice(2)
        app.invalidate_on_commit(things, "a", "session")
        app.driver_connection().commit = lose_the_answer
        patch.setattr(runtime, "repeat", gated)
    assert shop.cached() is shop.cached("session") is None
    things.set("session", 2, authoritative=True)
    # A reader comes before the commit takes effect.
    shop.warm()
    threads = set(threading.enumerate())
    go_on.set()
    deadline = time.monotonic() + 30
    while shop.cached() is not None:
        assert time.monotonic() < deadline
    for thread in threads:
        if thread.name.startswith("pannier-leases"):
            thread.join(30)
    assert shop.cached("session") == 2


def test_a_commit_spares_an_original_that_followed_its_set(app, shop, things):
    with app.transaction():
        app.reprice(2)
        things.set("a", 2)
        things.set("a", 3, authoritative=True)
    assert shop.cached() == 3
