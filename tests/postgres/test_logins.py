"""libpq's options, and passwords that change."""

import socket
from pathlib import Path

import pytest
from pydantic import SecretStr

from pannier_sidecar.config.postgres_settings import PostgresLogin
from pannier_sidecar.origins.postgres_pool import connect
from tests.support.statuses import fails_with
from tests.support.waiting import eventually

QUERY = "SELECT key, 'v' AS value FROM unnest($1::text[]) AS key"
ODD = " p@ss/#?%41&'é\\ "
ORDINARY = {
    "connect_timeout": 10,
    "keepalives": 1,
    "keepalives_idle": 31,
    "keepalives_interval": 7,
    "keepalives_count": 3,
    "tcp_user_timeout": 9000,
    "channel_binding": "prefer",
    "gssencmode": "disable",
    "client_encoding": "UTF8",
    "fallback_application_name": "shop",
}


@pytest.fixture
async def user(postgres):
    """A role that must give its password."""
    name = f"user_of_{postgres.name}"
    rules = Path(await postgres.value("SHOW hba_file"))
    rules.write_text(f"host all {name} 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
    await postgres.execute(f"CREATE ROLE {name} LOGIN PASSWORD $${ODD}$$; SELECT pg_reload_conf()")
    return name


@pytest.mark.parametrize("form", ["url", "pairs"])
async def test_ordinary_options_are_obeyed_or_harmless(postgres, user, form):
    options = [f"{name}={value}" for name, value in ORDINARY.items()]
    login = PostgresLogin(
        SecretStr("&".join([postgres.dsn_at(postgres.port, user), *options])), SecretStr(ODD)
    )
    if form == "pairs":
        quoted = ODD.replace("\\", "\\\\").replace("'", "\\'")
        address = f"host=127.0.0.1 port = {postgres.port} dbname={postgres.name} user={user}"
        login = PostgresLogin(SecretStr(" ".join([address, f"password='{quoted}'", *options])))
    connection = await connect(login)
    try:
        assert await connection.fetchval("SHOW application_name") == "shop"
        own = connection._transport.get_extra_info("socket")
        assert own.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert own.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 31
    finally:
        await connection.close()


async def test_connect_timeout_is_obeyed_and_named(world, postgres):
    proxy = await world.proxy(postgres)
    proxy.silence()
    dsn = postgres.dsn_at(proxy.port) + "&connect_timeout=1"
    sidecar = await world.sidecar(None, postgres.settings(QUERY, dsn=dsn, timeout=30))
    with fails_with("UNAVAILABLE", "connect_timeout"):
        await sidecar.get("key")


async def test_a_rotated_password_file_needs_no_restart(world, postgres, user, tmp_path):
    (file := tmp_path / "password").write_text(ODD + "\n")
    dsn = postgres.dsn_at(postgres.port, user)
    sidecar = await world.sidecar(None, postgres.settings(QUERY, dsn=dsn, password_file=str(file)))
    assert await sidecar.value("a") == b"v"

    sessions = f"FROM pg_stat_activity WHERE usename = '{user}'"
    await postgres.execute(f"ALTER ROLE {user} PASSWORD 'next'")
    await postgres.execute(f"SELECT pg_terminate_backend(pid) {sessions}")
    await eventually(lambda: postgres.value(f"SELECT count(*) = 0 {sessions}"))
    with fails_with("UNAVAILABLE", "logging in failed in Postgres: password authentication"):
        await sidecar.get("b")
    file.write_text("next\n")
    assert await sidecar.value("c") == b"v"
