import asyncio
import random
import sys

import pytest
from pydantic import ValidationError

from pannier.v1.cache_pb2 import CacheRecord
from pannier_sidecar.cache.model import Code, Record
from tests.origins.checks import failure_of, listing, load, load_all, load_once_it_works
from tests.support.waiting import eventually
from tests.write_behind.support import DURABLE, behind, put

QUERY = "SELECT id AS key, body AS value FROM things WHERE id = ANY($1)"
UPSERT = """
INSERT INTO things (id, body) VALUES ($1, $2)
ON CONFLICT (id) DO UPDATE SET body = $2, version = things.version + 1
RETURNING id AS key, version
"""
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
SLEEPING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


@pytest.fixture
def things(postgres, gateway_to):
    async def things(rows="('a', 'one')", key="text", body="text", query=QUERY, **more):
        await postgres.execute(
            f"CREATE TABLE things (id {key} PRIMARY KEY, body {body}, version int DEFAULT 1);"
            + (f"INSERT INTO things VALUES {rows}" if rows else "")
        )
        return gateway_to(**postgres.settings(query, **more))

    return things


async def values(gateway, keys):
    return [record.value for record in await load_all(gateway, keys)]


@pytest.mark.parametrize(
    ("kind", "key", "misfits"),
    [
        ("text", "ünï ' \" , {x} \\", ["nul\0", "NULL", "'); DROP TABLE things; --"]),
        ("varchar(3)", "abc", ["abcd"]),
        ("char(5)", "ab", ["abcdefg"]),
        ("smallint", "-32768", ["32768", "x"]),
        ("integer", "10", ["2147483648", "1_0", "١٠", "10.0", " 10", "10\n", "9" * 1000]),  # noqa: RUF001
        ("bigint", "9223372036854775807", ["9223372036854775808"]),
        ("uuid", UUID, ["x", UUID[:-1], UUID + "0", "-" + UUID]),
    ],
)
async def test_a_key_of_the_wrong_type_is_not_found_and_fails_no_other(things, kind, key, misfits):
    gateway = await things(f"($${key}$$, 'one')", key=kind)
    assert await load_all(gateway, [*misfits, key]) == [
        *[Record(None)] * len(misfits),
        Record(b"one"),
    ]
    assert gateway.requests == 1


@pytest.mark.parametrize(
    ("kind", "key", "other"), [("int", "7", "007"), ("uuid", UUID, UUID.upper())]
)
async def test_another_spelling_of_a_key_is_read_but_never_cached_or_written(
    things, kind, key, other
):
    gateway = await things(f"('{key}', 'one')", key=kind, write_query=UPSERT)
    assert await load_all(gateway, [key, other]) == [Record(b"one"), Record(b"one", no_store=True)]
    assert (await failure_of(gateway.write(other, Record(b"")))).code is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("bytea", b"\0\xff"),
        ("text", "é".encode()),
        ("text", b""),
        ("json", b'{"a":1}'),
        ("jsonb", b'{"a": 1}'),
    ],
)
async def test_a_value_comes_back_as_it_was_written(things, kind, value):
    gateway = await things(None, body=kind, write_query=UPSERT)
    assert [(await gateway.write("a", Record(value))).version for _ in range(2)] == [1, 2]
    assert await values(gateway, ["a"]) == [value]


async def test_versions_and_tags_are_written_and_read(postgres, gateway_to):
    await postgres.execute("CREATE TABLE t (key text, value bytea, version bigint, tags text[])")
    write = "INSERT INTO t VALUES ($1, $2, $3, $4) RETURNING key"
    gateway = gateway_to(
        **postgres.settings("SELECT * FROM t WHERE key = ANY($1)", write_query=write)
    )
    record = Record(b"v", 5, ("x", "y,z"))
    results = await gateway.write_many({"a": record, "huge": Record(b"", 2**63)})
    assert (results["a"].version, results["huge"].code) == (0, Code.INVALID_ARGUMENT)
    await postgres.execute(
        "INSERT INTO t VALUES ('null', NULL, NULL, '{NULL}'), ('twice', '', 1, NULL), "
        "('twice', '', 2, NULL), ('minus', '', -1, NULL)"
    )
    found, null, twice, minus = await load_all(gateway, ["a", "null", "twice", "minus"])
    assert (found, null) == (record, Record(None))
    assert "several rows" in twice.message
    assert "below 0" in minus.message


@pytest.mark.parametrize(
    ("query", "named"),
    [
        (QUERY.replace("body", "bodie"), '"bodie" does not exist'),
        (QUERY.replace("things", "thongs"), '"thongs" does not exist'),
        (QUERY.replace("FROM", "FORM"), "syntax error"),
        (QUERY.replace(" AS value", ""), "a column named value; it returns key, body"),
        (QUERY.replace(" FROM", ", 1 AS verison FROM"), "unknown column verison"),
        (QUERY.replace("body", "now()"), "the column value as timestamptz"),
        (QUERY.replace("ANY($1)", "$1"), "an array of keys"),
        (QUERY.replace("id = ", "now()::date = "), "each key of $1 as date"),
        (QUERY.replace("id AS", "upper(id) AS"), "none of the keys"),
    ],
)
async def test_a_wrong_query_is_reported_by_name(things, query, named):
    error = await failure_of(load(await things(query=query), "a"))
    assert error.code is Code.FAILED_PRECONDITION
    assert error.message.startswith("origin.query")
    assert named in error.message


async def test_a_row_that_breaks_the_query_fails_alone_and_is_not_quoted(things):
    query = QUERY.replace("body", "body::int::text")
    gateway = await things("('a', '1'), ('b', 'secret'), ('c', '3')", query=query)
    a, b, c = await load_all(gateway, "abc")
    assert (a.value, c.value) == (b"1", b"3")
    assert "InvalidTextRepresentation" in b.message
    assert "secret" not in b.message


async def test_a_bad_record_fails_alone(things, postgres):
    gateway = await things(None, key="int", body="jsonb CHECK (body <> '0')", write_query=UPSERT)
    bad = {"x": b"1", "-1": b"\xff", "-2": b"{secret", "-3": b"0", "-4": b'"\0"'}
    records = [(key, Record(value)) for key, value in bad.items()]
    records += [(str(number), Record(b"1")) for number in range(250)]
    random.Random(1).shuffle(records)
    results = await gateway.write_many(dict(records))
    errors = {key: results.pop(key) for key in bad}
    assert {error.code for error in errors.values()} == {Code.INVALID_ARGUMENT}
    assert "things_body_check" in errors["-3"].message
    assert "secret" not in errors["-2"].message
    # Version 1 shows that a failed batch left nothing behind.
    assert [written.version for written in results.values()] == [1] * 250
    assert await postgres.value("SELECT count(*) FROM things") == 250


@pytest.mark.parametrize(
    ("state", "code"),
    [
        ("45000", Code.INVALID_ARGUMENT),
        ("U0001", Code.INVALID_ARGUMENT),
        ("42501", Code.FAILED_PRECONDITION),
        ("55000", Code.UNAVAILABLE),
        ("57000", Code.UNAVAILABLE),
    ],
)
async def test_what_a_function_raises_fails_one_key_and_is_not_quoted(
    things, postgres, state, code
):
    await postgres.execute(f"""
        CREATE FUNCTION checked(body text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
          IF body = 'secret' THEN RAISE 'bad: %', body USING ERRCODE = '{state}'; END IF;
          RETURN body;
        END $$""")
    gateway = await things(
        "('a', 'one'), ('b', 'secret')",
        query=QUERY.replace("body", "checked(body)"),
        write_query=UPSERT.replace("$2", "checked($2)"),
    )
    a, b = await load_all(gateway, "ab")
    written = await gateway.write_many({"c": Record(b"fine"), "d": Record(b"secret")})
    assert (a, written["c"].version) == (Record(b"one"), 1)
    for error in b, written["d"]:
        assert error.code is code
        assert state in error.message and "secret" not in error.message


async def test_a_write_that_changes_no_row_is_refused(things, postgres, gateway_to):
    update = "UPDATE things SET body = $2 WHERE id = $1"
    gateway = await things(write_query=f"{update} RETURNING id AS key")
    results = await gateway.write_many({"a": Record(b"two"), "b": Record(b"two")})
    assert (results["a"].version, results["b"].code) == (0, Code.FAILED_PRECONDITION)
    silent = gateway_to(**postgres.settings(QUERY, write_query=update))
    assert "column named key" in (await failure_of(silent.write("a", Record(b"three")))).message
    assert await values(gateway, ["a"]) == [b"two"]


@pytest.mark.parametrize(
    ("loaded", "returned", "tags"),
    [("", "", ()), ("", "x", ()), ("x", "", None), ("x", "x", ("x",))],
)
async def test_a_write_knows_the_tags_that_a_load_would_give(things, loaded, returned, tags):
    column = ", ARRAY['x'] AS tags"
    gateway = await things(
        query=QUERY.replace(" FROM", f"{loaded and column} FROM"),
        write_query=UPSERT + (returned and column),
    )
    assert (await gateway.write("a", Record(b"two"))).tags == tags


async def test_a_write_under_another_key_is_not_called_unwritten(things):
    gateway = await things(write_query=UPSERT.replace("$1", "lower($1)"))
    assert "another key than $1" in (await failure_of(gateway.write("A", Record(b"two")))).message


async def test_write_behind_buries_only_the_record_that_a_trigger_refuses(things, postgres, world):
    await things(None)
    await postgres.execute("""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE SQLSTATE '45000'; END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON things FOR EACH ROW WHEN (new.id = 'bad')
        EXECUTE FUNCTION refuse()""")
    origin = postgres.settings(QUERY, write_query=UPSERT)
    pod = await world.sidecar(await world.redis(*DURABLE), origin, behind(batch_window=0.2))
    await asyncio.gather(*(put(pod, key, b"new") for key in ("a", "bad", "c")))
    await pod.reaches("cache_write_behind_dead_letters", 1)
    assert await postgres.fetch("SELECT id FROM things ORDER BY id") == [("a",), ("c",)]
    await pod.serves("bad", None)


async def test_a_migration_is_followed_at_once(things, postgres):
    gateway = await things("(1, 'one')", key="int")
    assert await values(gateway, ["1", "5000000000"]) == [b"one", None]
    await postgres.execute(
        "ALTER TABLE things ALTER id TYPE bigint; INSERT INTO things VALUES (5000000000, 'big')"
    )
    assert await values(gateway, ["5000000000"]) == [b"big"]


async def test_it_reconnects_after_a_restart(things, postgres_server):
    gateway = await things(write_query=UPSERT)
    await load(gateway, "a")
    postgres_server.stop()
    try:
        assert (await failure_of(gateway.write("a", Record(b"")))).code is Code.UNAVAILABLE
        assert "Connection refused" in (await failure_of(load(gateway, "a"))).message
    finally:
        postgres_server.start()
    assert (await load_once_it_works(gateway, "a")).value == b"one"


async def test_a_query_that_is_given_up_is_cancelled_in_postgres(things, postgres):
    query = QUERY + " AND (id <> 'slow' OR pg_sleep(100) IS NULL)"
    gateway = await things("('a', 'one'), ('slow', '')", query=query, max_concurrency=1, timeout=1)
    slow = load(gateway, "slow")
    await eventually(lambda: postgres.value(SLEEPING))
    assert (await failure_of(slow)).code is Code.DEADLINE_EXCEEDED
    assert await values(gateway, ["a"]) == [b"one"]
    assert await postgres.value(SLEEPING) == 0


async def test_a_silent_connection_times_out_and_is_replaced(things, postgres, world):
    proxy = await world.proxy(postgres)
    gateway = await things(dsn=postgres.dsn_at(proxy.port), max_concurrency=1, timeout=0.5)
    await load_once_it_works(gateway, "a")
    hold = proxy.hold(b"lost-key")
    assert (await failure_of(load(gateway, "lost-key"))).code is Code.DEADLINE_EXCEEDED
    assert (await load_once_it_works(gateway, "a")).value == b"one"
    hold.release()


async def test_a_wrong_login_names_its_cause_and_no_password(postgres, gateway_to):
    for dsn, cause in {
        postgres.dsn_at(postgres.port, "nobody:hunter2"): 'role "nobody" does not exist',
        postgres.dsn.replace(postgres.name, "nowhere"): 'database "nowhere" does not exist',
    }.items():
        error = await failure_of(load(gateway_to(**postgres.settings(QUERY, dsn=dsn)), "a"))
        assert cause in error.message
        assert "hunter2" not in error.message


async def test_a_missing_extra_is_named(gateway_to, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(ValidationError, match="the `postgres` extra"):
        gateway_to(type="postgres", dsn="postgresql://127.0.0.1/db", query=QUERY)


async def test_keys_are_listed_in_pages_and_leave_no_transaction(things, postgres):
    gateway = await things(None, key="int", keys_query="SELECT id AS key FROM things")
    await postgres.execute("INSERT INTO things SELECT generate_series(1, 5000)")
    assert sorted(map(int, await listing(gateway))) == list(range(1, 5001))
    idle = (
        "SELECT bool_and(state = 'idle') FROM pg_stat_activity WHERE application_name = 'pannier'"
    )
    await eventually(lambda: postgres.value(idle))


async def test_a_cold_get_many_takes_few_queries_and_connections(things, postgres, world):
    await things(None, key="int")
    await postgres.execute("INSERT INTO things SELECT n, n FROM generate_series(0, 9999) n")
    sidecar = await world.sidecar(origin=postgres.settings(QUERY))
    keys = list(map(str, range(10_000)))
    assert [reply.value.decode() for reply in await sidecar.get_many(keys)] == keys
    assert 0 < await sidecar.metric("cache_origin_request_total") < 200
    connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pannier'"
    assert await postgres.value(connections + " AND datname = current_database()") <= 4


@pytest.mark.parametrize("mode", ["around", "through"])
async def test_racing_sets_leave_the_cache_like_the_table(things, postgres, world, redis, mode):
    await things()
    origin = postgres.settings(QUERY, write_query=UPSERT)
    pods = [await world.sidecar(redis, origin, {"write_mode": mode}) for _ in range(2)]
    for number in range(10):
        await asyncio.gather(
            *(
                pod.call("Set", key="a", record=CacheRecord(value=f"{number}{pod.member}".encode()))
                for pod in pods
            )
        )
        for pod in pods:
            await pod.serves("a", (await postgres.value("SELECT body FROM things")).encode())
