"""Changes that a plain trigger on the followed table would miss, or record under another key."""

from pathlib import Path

import asyncpg
import pytest

from pannier_sidecar.config.settings import Settings
from pannier_sidecar.tools.doctor import examine
from tests.postgres.test_outbox import DRAINING, FOREVER, OUTBOX, QUERY, flushes

THINGS = "CREATE TABLE things (id text, body text);"
CHILD = "CREATE TABLE child () INHERITS (things); INSERT INTO child VALUES ('a', 'old');"
PARTITIONED = "CREATE TABLE things (id text, body text) PARTITION BY LIST (id);"
PARTITION = "CREATE TABLE child PARTITION OF things DEFAULT; INSERT INTO child VALUES ('a', 'old');"
UPDATE = "UPDATE things SET body = 'new'"
ASKED = "SELECT asked AS key, body AS value FROM unnest($1::text[]) AS asked JOIN things ON "
CASELESS = (
    "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);"
)


@pytest.fixture
def start(world, postgres):
    async def start(query=QUERY, outbox=OUTBOX):
        pod = await world.sidecar(None, postgres.settings(query), {"outbox": outbox, **FOREVER})
        await pod.reaches(DRAINING, 1)
        return pod

    return start


async def complaints(postgres, query=QUERY, outbox=OUTBOX):
    namespace = {"origin": postgres.settings(query), "outbox": outbox}
    found = await examine(Settings(namespaces={"things": namespace}), {})
    return "\n".join(
        each.message for each in found["namespaces.things.outbox"] if each.level != "ok"
    )


async def test_children_at_any_depth_are_followed_key_by_key(postgres, start):
    await postgres.execute(THINGS + "CREATE TABLE middle () INHERITS (things);")
    await postgres.execute(CHILD.replace("(things)", "(middle)"))
    await postgres.set_up_outbox(OUTBOX)
    assert await complaints(postgres) == ""
    pod = await start()
    assert await pod.value("a") == b"old"
    await postgres.execute(f"SET session_replication_role = replica; {UPDATE}")
    await pod.serves("a", b"new")
    assert await flushes([pod]) == 1
    for sql, value in [
        ("ALTER TABLE child NO INHERIT middle", None),
        ("ALTER TABLE child INHERIT things", b"new"),
        ("ALTER TABLE things ALTER body TYPE text USING upper(body)", b"NEW"),
        ("TRUNCATE child", None),
    ]:
        await postgres.execute(sql)
        await pod.serves("a", value)


@pytest.mark.parametrize(
    ("tables", "later", "cause"),
    [
        (THINGS, CHILD, "on child are missing"),
        (PARTITIONED + PARTITION, "ALTER TABLE child DISABLE TRIGGER USER", "on child are missing"),
        (THINGS + CHILD, "ALTER TABLE child ENABLE TRIGGER USER", "session_replication_role"),
        (THINGS + CHILD, "DROP SCHEMA pannier_outbox CASCADE", "does not exist"),
    ],
)
async def test_a_gap_is_named_and_keeps_no_old_value(postgres, start, tables, later, cause):
    await postgres.execute(tables)
    await postgres.set_up_outbox(OUTBOX)
    pod = await start()
    await postgres.execute(later)
    await pod.reaches(DRAINING, 0)
    assert cause in await complaints(postgres)
    for value in "xy":
        await postgres.execute(
            f"SET session_replication_role = replica; UPDATE child SET body = '{value}'"
        )
        await pod.serves("a", value.encode())
    await postgres.set_up_outbox(OUTBOX)
    await pod.reaches(DRAINING, 1)
    assert await complaints(postgres) == ""


async def test_a_partition_that_is_added_later_needs_no_setup(postgres, start):
    await postgres.execute(PARTITIONED)
    await postgres.set_up_outbox(OUTBOX)
    pod = await start()
    for sql, value in [(PARTITION, b"old"), (UPDATE, b"new"), ("TRUNCATE child", None)]:
        await postgres.execute(sql)
        await pod.serves("a", value)
    assert await complaints(postgres) == ""


@pytest.mark.parametrize(
    ("column", "stored", "query", "key"),
    [
        ("text", "'Ab'", QUERY.replace("id", "lower(id)"), "ab"),
        ("text", "'Ab'", QUERY.replace("things", "lowered"), "ab"),
        ("text", "NULL", QUERY.replace("id", "coalesce(id, 'none')"), "none"),
        ("text", "'01'", QUERY.replace("id", "id::int"), "1"),
        ("int", "1", ASKED + "id = asked::int", "01"),
        ("uuid", f"'{'a' * 32}'", ASKED + "id = asked::uuid", "A" * 32),
        ("char(3)", "'a'", ASKED + "id = asked::bpchar", "a "),
        ("citext", "'Ab'", ASKED + "id = asked::citext", "aB"),
        ("text COLLATE caseless", "'Ab'", ASKED + "id = asked", "aB"),
        ("text", "'Ab'", ASKED + "id = asked COLLATE caseless", "aB"),
        ("text", "'b'", ASKED + "id = asked OR id = 'b'", "0"),
        ("date", "'2020-01-02'", QUERY.replace("id", "id::text"), "2020-01-02"),
    ],
)
async def test_a_key_with_another_spelling_keeps_no_old_value(
    postgres, start, column, stored, query, key
):
    await postgres.execute(f"""
        CREATE EXTENSION citext; {CASELESS}
        CREATE TABLE things (id {column}, body text); INSERT INTO things VALUES ({stored}, 'old');
        CREATE VIEW lowered AS SELECT lower(id::text) AS id, body FROM things""")
    await postgres.set_up_outbox(OUTBOX)
    assert "each change invalidates the whole namespace" in await complaints(postgres, query)
    pod = await start(query)
    assert await pod.value(key) == b"old"
    await postgres.execute(f"SET datestyle = German; {UPDATE}")
    await pod.serves(key, b"new")


@pytest.mark.parametrize("shape", ["", "PARTITION BY LIST (id)"])
@pytest.mark.parametrize("planner", ["", "&options=-c%20enable_seqscan%3Doff"])
async def test_plain_keys_are_recognised_in_any_plan(postgres, shape, planner):
    await postgres.execute(f"""
        CREATE TABLE things (id varchar(9) PRIMARY KEY, "N" int, body text) {shape};
        CREATE TABLE notes (thing varchar(9), "N" int, note text); CREATE INDEX ON notes (thing);
        CREATE VIEW seen AS SELECT * FROM things WHERE body <> '('""")
    if shape:
        await postgres.execute(
            "CREATE TABLE one PARTITION OF things FOR VALUES IN ('a');"
            "CREATE TABLE rest PARTITION OF things DEFAULT"
        )
    postgres.dsn += planner
    one, both = {"things": "id"}, {"things": "id", "notes": "thing"}
    joined = QUERY.replace("body", "body || note").replace("things", "things JOIN notes ON {}")
    notes = "(SELECT string_agg(note, ',') FROM notes WHERE thing = id)"
    pair = """id || '/' || things."N" """
    pairs = {"things": "{id}/{N}", "notes": "{thing}/{N}"}
    for query, tables, is_exact in [
        (QUERY + ";", one, True),
        (QUERY.replace("things", "seen") + " ORDER BY body -- why not", one, True),
        (QUERY.replace("body", "to_json(things)"), one, True),
        (QUERY.replace("body", "max(body)") + " GROUP BY id", one, True),
        (QUERY.replace("id", '"N"'), {"things": "N"}, True),
        (QUERY.replace("id", '"N"'), one, False),
        (ASKED + "id = asked", one, True),
        (joined.format("thing = id"), both, True),
        (joined.format("thing = id").replace("JOIN", "LEFT JOIN"), both, True),
        (joined.format("lower(thing) = id"), both, False),
        (QUERY.replace("body", notes), both, True),
        (QUERY.replace("body", "(SELECT max(body) FROM things AS other)"), one, False),
        (f"{QUERY} UNION ALL SELECT thing, note FROM notes WHERE thing = ANY($1)", both, True),
        (f"{QUERY} UNION ALL {QUERY.replace('id', 'lower(id)')}", one, False),
        (QUERY.replace("id", pair), {"things": "{id}/{N}"}, True),
        (QUERY.replace("id", pair), {"things": "{id}:{N}"}, False),
        (joined.replace("id", pair).format('thing = id AND notes."N" = things."N"'), pairs, True),
    ]:
        await postgres.set_up_outbox(outbox := {"tables": tables})
        assert (await complaints(postgres, query, outbox) == "") == is_exact, query


async def test_a_query_can_be_vouched_for_and_an_unfollowed_table_is_named(postgres):
    await postgres.execute(f"""{THINGS} CREATE TABLE other (LIKE things);
        CREATE FUNCTION hidden(text[]) RETURNS TABLE (key text, value text) LANGUAGE plpgsql
        AS $$ BEGIN RETURN QUERY {QUERY}; END $$""")
    await postgres.set_up_outbox(OUTBOX)
    hidden = "SELECT * FROM hidden($1)"
    assert "not seen to read things" in await complaints(postgres, hidden)
    assert await complaints(postgres, hidden, OUTBOX | {"trust_keys": True}) == ""
    assert "reads public.other" in await complaints(postgres, QUERY.replace("things", "other"))


async def test_a_redefined_view_keeps_no_old_value(postgres, start):
    await postgres.execute(f"""{THINGS} INSERT INTO things VALUES ('a', 'old');
        CREATE FUNCTION shown(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT $1';
        CREATE VIEW inner_view AS SELECT id, body FROM things;
        CREATE VIEW outer_view AS SELECT id, shown(body) AS body FROM inner_view""")
    await postgres.set_up_outbox(OUTBOX)
    pod = await start(QUERY.replace("things", "outer_view"))
    assert await pod.value("a") == b"old"
    for sql, value in [
        ("VIEW inner_view AS SELECT id, body || '1' AS body FROM things", b"old1"),
        ("VIEW outer_view AS SELECT id, shown(body || '2') AS body FROM inner_view", b"old12"),
        (
            "FUNCTION shown(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT upper($1)'",
            b"OLD12",
        ),
    ]:
        await postgres.execute(f"CREATE OR REPLACE {sql}")
        await pod.serves("a", value)


async def test_the_setup_refuses_a_view(postgres):
    await postgres.execute("CREATE VIEW things AS SELECT 'a' id")
    with pytest.raises(asyncpg.RaiseError, match="things is a view"):
        await postgres.set_up_outbox(OUTBOX)


@pytest.mark.parametrize(
    "tables", [THINGS + "INSERT INTO things VALUES ('a', 'old')", PARTITIONED + PARTITION]
)
async def test_an_outbox_that_0_1_0_set_up_goes_on_working(postgres, start, tables):
    await postgres.execute(tables)
    await postgres.execute((Path(__file__).parent / "outbox_of_0_1_0.sql").read_text())
    assert await complaints(postgres) == ""
    pod = await start()
    assert await pod.value("a") == b"old"
    await postgres.execute(UPDATE)
    await pod.serves("a", b"new")
    assert await flushes([pod]) == 1
    await postgres.set_up_outbox(OUTBOX)
    await postgres.execute("DELETE FROM things")
    await pod.serves("a", None)
