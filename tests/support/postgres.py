"""A real PostgreSQL for tests and benchmarks.

Import the fixtures `postgres_server` and `postgres` into a conftest.py; `postgres` is a new,
empty database.
"""

import asyncio
import itertools
import os
from contextlib import AsyncExitStack, suppress

import asyncpg
import pytest

from examples.shortener.local_postgres import LocalPostgres, binary, free_port
from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.workers.outbox_schema import setup_sql
from tests.support.waiting import eventually

__all__ = ["Database", "PostgresServer", "binary", "postgres", "postgres_server"]


class PostgresServer(LocalPostgres):
    """A context manager. It can also `stop` and `start` again."""

    _numbers = itertools.count()

    async def database(self):
        name = f"db{next(self._numbers)}"
        await Database(self.port, "postgres").execute(f"CREATE DATABASE {name}")
        return Database(self.port, name)


class Database:
    """Each call has a connection of its own, so it also works after a restart."""

    def __init__(self, port, name):
        self.port, self.name = port, name
        self.dsn = self.dsn_at(port)

    def dsn_at(self, port, user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{port}/{self.name}?sslmode=disable"

    def settings(self, query, **more):
        return {"type": "postgres", "dsn": self.dsn, "query": query, **more}

    async def connect(self, **options):
        return await asyncpg.connect(self.dsn, **options)

    async def execute(self, sql, *arguments):
        return await self._once("execute", sql, arguments)

    async def fetch(self, sql, *arguments):
        return [tuple(row) for row in await self._once("fetch", sql, arguments)]

    async def value(self, sql, *arguments):
        return await self._once("fetchval", sql, arguments)

    async def set_up_outbox(self, outbox, role=None):
        """`outbox` is a namespace's settings of that name."""
        await self.execute(setup_sql([OutboxSettings.model_validate(outbox)], role))

    async def _once(self, method, sql, arguments):
        connection = await self.connect()
        try:
            return await getattr(connection, method)(sql, *arguments)
        finally:
            await connection.close()


async def start_pooler(world, database, *config):
    """PgBouncer in transaction mode. Each transaction goes to another of its three sessions."""
    pooled = Database(free_port(), database.name)
    lines = [
        "[databases]",
        f"{database.name} = host=127.0.0.1 port={database.port} user=postgres",
        "[pgbouncer]",
        f"listen_addr = 127.0.0.1\nlisten_port = {pooled.port}\nunix_socket_dir =",
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1",
        *config,
    ]
    (path := world.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
    # It refuses to run as root.
    user = ["--user=nobody"] if os.geteuid() == 0 else []
    process = await asyncio.create_subprocess_exec("/usr/sbin/pgbouncer", "-q", *user, path)
    world.push_async_callback(process.wait)
    world.callback(process.kill)

    async def opens_every_session():
        with suppress(OSError):
            return await in_every_session(pooled, "SELECT 1")

    await eventually(opens_every_session)
    return pooled


async def in_every_session(pooled, query):
    """Gives the query's row in each of a pooler's sessions, by holding a transaction on each."""
    rows = []
    async with AsyncExitStack() as stack:
        for _ in range(3):
            connection = await pooled.connect(statement_cache_size=0)
            stack.push_async_callback(connection.close)
            await stack.enter_async_context(connection.transaction())
            rows.append(await connection.fetchrow(query))
    return rows


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
async def postgres(postgres_server):
    return await postgres_server.database()
