"""The outbox's tables and triggers, as `pannier postgres setup` prints them."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.config.templates import fill, placeholders

FORMAT = 1

_TABLES = f"""\
-- Pannier's outbox, format {FORMAT}. Run it as the owner of the tables. It can be run again.
BEGIN;
SET LOCAL client_min_messages = warning;
SET LOCAL lock_timeout = '5s'; -- While it waits for a table, so do the table's writers.
CREATE SCHEMA IF NOT EXISTS pannier_outbox;

CREATE TABLE IF NOT EXISTS pannier_outbox.format (version integer PRIMARY KEY);
INSERT INTO pannier_outbox.format
SELECT {FORMAT} WHERE NOT EXISTS (SELECT FROM pannier_outbox.format);
DO $$ BEGIN
  IF EXISTS (SELECT FROM pannier_outbox.format WHERE version <> {FORMAT}) THEN
    RAISE 'this database has an outbox in another format than {FORMAT}';
  END IF;
END $$;

CREATE TABLE IF NOT EXISTS pannier_outbox.changes (
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  id bigint GENERATED ALWAYS AS IDENTITY,
  feed text NOT NULL,
  key text, -- NULL stands for every key.
  PRIMARY KEY (xid, id)
);

-- Unlogged, so that a crash or a failover, which may undo commits, makes every cache start afresh.
CREATE UNLOGGED TABLE IF NOT EXISTS pannier_outbox.followers (
  name text PRIMARY KEY,
  position pg_snapshot, -- It has invalidated every change that this snapshot sees.
  triggers text,
  expires_at timestamptz NOT NULL
);
"""

_TRIGGERS = """
-- It runs with its owner's rights, so that writers need no grant.
CREATE OR REPLACE FUNCTION pannier_outbox.{name}() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS ${name}$
DECLARE
  keys text[] := '{{NULL}}';
BEGIN
  IF TG_OP <> 'TRUNCATE' THEN
    BEGIN
      keys := array_remove(ARRAY[{old_key}, {new_key}], NULL);
    EXCEPTION WHEN undefined_column THEN
      NULL; -- A renamed column costs the cache its contents, but fails no write.
    WHEN datatype_mismatch THEN
      -- This session planned the line above before a column's type was changed.
      EXECUTE {keys_query} INTO keys USING old, new;
    END;
  END IF;
  IF keys = '{{}}' THEN
    keys := ARRAY['']; -- The row has no key, but a query may give it one.
  END IF;
  INSERT INTO pannier_outbox.changes (feed, key) SELECT DISTINCT '{name}', unnest(keys);{notify}
  RETURN NULL;
END ${name}$;
REVOKE ALL ON FUNCTION pannier_outbox.{name}() FROM PUBLIC;

DO ${name}$
DECLARE
  root regclass := {table_literal};
  part record;
BEGIN
  PERFORM {new_key} FROM {table} AS new LIMIT 0; -- Reports a wrong column now.
  FOR part IN
    WITH RECURSIVE tree (relid) AS (
      SELECT root::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = relid
    )
    SELECT relid::regclass AS name, relkind, relispartition
    FROM tree JOIN pg_class ON oid = relid WHERE relpersistence <> 't' ORDER BY relid <> root
  LOOP
    IF part.relkind NOT IN ('r', 'p') THEN
      RAISE '% is a view or a foreign table, whose rows change with no trigger firing', part.name
      USING HINT = 'Under outbox.tables, name the tables that hold its rows.';
    END IF;
    -- Postgres copies a row trigger to partitions, but not to children that INHERIT.
    IF part.name = root OR NOT part.relispartition THEN
      EXECUTE format('CREATE OR REPLACE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON %s '
                     'FOR EACH ROW EXECUTE FUNCTION pannier_outbox.{name}()', part.name);
    END IF;
    EXECUTE format('CREATE OR REPLACE TRIGGER {name}_all AFTER TRUNCATE ON %s '
                   'EXECUTE FUNCTION pannier_outbox.{name}()', part.name);
    EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER {name}, '
                   'ENABLE ALWAYS TRIGGER {name}_all', part.name);
  END LOOP;
END ${name}$;
"""

_GRANTS = """
GRANT USAGE ON SCHEMA pannier_outbox TO {role};
GRANT SELECT ON pannier_outbox.format TO {role};
GRANT SELECT, DELETE ON pannier_outbox.changes TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON pannier_outbox.followers TO {role};
"""


@dataclass(frozen=True)
class Feed:
    """One table's changes, as the texts that their old and new rows give one template.

    Postgres does not know whether those are keys or tags. So all who ask for the same table and
    template share a feed, and every release that reads this format can use the same outbox.
    """

    table: str
    template: str
    kind: Literal["key", "tag", "either"] = field(compare=False)
    """`either` is a template in neither `keys` nor `tags`, which may have been meant as a tag."""
    notifies: bool = field(compare=False)

    @property
    def name(self) -> str:
        """Also its function's, its trigger's and its channel's. Stored, so part of the format."""
        described = json.dumps([self.table, self.template])
        return f"pannier_{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    def sql(self) -> str:
        table = ".".join(map(_identifier, self.table.split(".")))
        keys = f"ARRAY[{self._key_of('($1)')}, {self._key_of('($2)')}]"
        return _TRIGGERS.format(
            name=self.name,
            table=table,
            table_literal=_literal(table),
            old_key=self._key_of("old"),
            new_key=self._key_of("new"),
            keys_query=_literal(f"SELECT array_remove({keys}, NULL)"),
            notify=f"\n  NOTIFY {self.name};" if self.notifies else "",
        )

    def _key_of(self, row: str) -> str:
        names = placeholders(self.template)
        columns = {name: f"' || {row}.{_identifier(name)}::text || '" for name in names}
        return fill(_literal(self.template), columns).removeprefix("'' || ").removesuffix(" || ''")


def feeds_of(settings: OutboxSettings) -> Iterator[Feed]:
    for table, names in sorted(settings.tables.items()):
        if isinstance(names, str):
            is_column = names == f"{{{placeholders(names)[0]}}}"
            yield Feed(table, names, "key" if is_column else "either", settings.notify)
        else:
            yield from (Feed(table, key, "key", settings.notify) for key in sorted(names.keys))
            yield from (Feed(table, tag, "tag", settings.notify) for tag in sorted(names.tags))


def setup_sql(outboxes: Sequence[OutboxSettings], role: str | None = None) -> str:
    # Of two that share a trigger, the one with no NOTIFY wins: it may need two-phase commit.
    quiet_first = sorted(outboxes, key=lambda settings: settings.notify)
    feeds = dict.fromkeys(feed for settings in quiet_first for feed in feeds_of(settings))
    grants = _GRANTS.format(role=_identifier(role)) if role else ""
    return "".join((_TABLES, *(feed.sql() for feed in feeds), grants, "COMMIT;\n"))


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
