import pytest

from pannier.statements import Effect, effect_of

STATEMENTS = {
    Effect.READS: [
        'SELECT COUNT(*) AS "__count" FROM "t" WHERE ("t"."update" IN (%s, %s))',
        "(select 1) union (select last_update from t for no key update);",
        "-- delete\nWITH a AS (SELECT 'it''s; drop') /* insert */ SELECT * FROM a",
        'SAVEPOINT "s1"',
        "SET LOCAL statement_timeout = 5",
    ],
    Effect.CALLS: ["SELECT charge(1)", 'SELECT * FROM shop."Charge" (1)'],
    Effect.WRITES: [
        "INSERT INTO t VALUES (1)",
        "select '--'; truncate t",
        "SELECT 1 INTO t",
        "WITH a AS (SELECT 1 FOR UPDATE) UPDATE t SET n = 1",
        "EXPLAIN ANALYZE DELETE FROM t",
        "CALL charge()",
        "{call charge}",
    ],
}


@pytest.mark.parametrize(
    ("sql", "effect"), [(sql, effect) for effect, texts in STATEMENTS.items() for sql in texts]
)
def test_the_effect_of_a_statement(sql, effect):
    assert effect_of(sql) is effect
