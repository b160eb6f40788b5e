"""Behind PgBouncer in transaction mode."""

import asyncio
import subprocess

import pytest

from pannier_sidecar.cache.model import Record
from tests.cli.test_doctor import FIT, complaints
from tests.ops.support import yaml_of
from tests.origins.checks import failure_of, listing, load
from tests.postgres.test_origin import QUERY, UPSERT
from tests.postgres.test_outbox import DRAINING, FOREVER, OUTBOX, setup
from tests.support.postgres import binary, in_every_session, start_pooler

SESSION = """
SELECT pg_backend_pid(), ARRAY(
  SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()
  UNION ALL SELECT name FROM pg_cursors WHERE name <> ''
  UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
    AND name <> 'application_name')
"""


@pytest.fixture
async def pooled(world, postgres):
    """After the test, none of the pooler's sessions may hold anything."""
    await postgres.execute(
        "CREATE TABLE things (id int PRIMARY KEY, body text, version int DEFAULT 1);"
        "INSERT INTO things SELECT n, n FROM generate_series(0, 99) n"
    )
    pooled = await start_pooler(world, postgres)
    yield pooled
    sessions = dict(await in_every_session(pooled, SESSION))
    assert list(sessions.values()) == [[], [], []]


async def test_sidecars_with_different_queries_never_swap_rows(world, pooled):
    async def read(mark):
        query = QUERY.replace("body", f"'{mark}' || body")
        pod = await world.sidecar_process(None, pooled.settings(query))
        for key in map(str, range(100)):
            assert await pod.value(key) == f"{mark}{key}".encode()

    await asyncio.gather(read("a"), read("b"))


async def test_writes_listings_and_failures_hold_no_session(pooled, gateway_to):
    keys_query = "SELECT id AS key FROM things"
    gateway = gateway_to(**pooled.settings(QUERY, write_query=UPSERT, keys_query=keys_query))
    written = await gateway.write_many({str(n): Record(b"new") for n in range(3000)})
    assert {each.version for each in written.values()} == {1, 2}
    assert len(await listing(gateway)) == 3000
    assert "not a value" in (await failure_of(gateway.write("x", Record(b"")))).message
    wrong = gateway_to(**pooled.settings(QUERY.replace("body", "ARRAY[now()]")))
    assert "the column value" in (await failure_of(load(wrong, "1"))).message
    await pooled.execute("SET LOCAL lock_timeout = '5s'; ALTER TABLE things ADD more int")
    assert (await load(gateway, "2999")).value == b"new"


async def test_the_settings_in_a_dsn_apply_and_do_not_leak(pooled, gateway_to):
    await pooled.execute(
        "CREATE SCHEMA other; CREATE TABLE other.things AS SELECT 1 id, 'other' body"
    )
    options = (
        "&options=-c%20search_path%3Dother%20-c%20default_transaction_isolation%3Dserializable"
    )
    query = QUERY.replace("body", "body || ' ' || current_setting('transaction_isolation')")
    other = gateway_to(**pooled.settings(query, dsn=pooled.dsn + options))
    plain = gateway_to(**pooled.settings(query))
    for _ in range(4):
        assert (await load(other, "1")).value == b"other serializable"
        assert (await load(plain, "1")).value == b"1 read committed"


async def test_the_outbox_is_set_up_examined_and_followed(world, pooled, tmp_path):
    redis, origin = await world.redis(*FIT), pooled.settings(QUERY, write_query=UPSERT)
    text = yaml_of(redis, origin, {"outbox": OUTBOX})
    (tmp_path / "pannier.yaml").write_text(text)
    sql = setup("--config", tmp_path / "pannier.yaml").stdout
    psql = [binary("psql"), "-X", "-vON_ERROR_STOP=1", pooled.dsn]
    subprocess.run(psql, input=sql, text=True, check=True)
    assert await complaints(tmp_path, text) == (0, "")

    pod = await world.sidecar(redis, origin, {"outbox": OUTBOX, **FOREVER})
    await pod.reaches(DRAINING, 1)
    for value in "abcd":
        await pooled.execute(f"UPDATE things SET body = '{value}' WHERE id = 1")
        await pod.serves("1", value.encode())
    assert await pod.metric("cache_outbox_failures_total") == 0
    assert await pod.metric("cache_outbox_flushes_total") == 1
