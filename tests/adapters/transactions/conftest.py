import psycopg
import pytest

import pannier
from pannier.testing import Sidecar
from tests.adapters.transactions.support import Django, Joined, Shop, SqlAlchemy
from tests.support.postgres import postgres_server

__all__ = ["postgres_server"]


@pytest.fixture(scope="package")
def sidecar():
    things = {"set_hold_off": 0, "lease_ttl": 600, "negative_ttl": 600}
    with Sidecar({"namespaces": {"things": things}}) as sidecar:
        yield sidecar


@pytest.fixture
def client(sidecar):
    with pannier.Client(sidecar.address, timeout=30, load_timeout=10) as client:
        yield client


@pytest.fixture
def things(client):
    things = client.namespace("things", pannier.codecs.JSON)
    things.invalidate(all=True)
    return things


@pytest.fixture
def shop(postgres_server, things):
    with psycopg.connect(
        host="127.0.0.1", port=postgres_server.port, user="postgres", autocommit=True
    ) as connection:
        yield Shop(connection, things)


@pytest.fixture
def django_app(shop):
    with Django(shop.port) as app:
        yield app


@pytest.fixture
def sqlalchemy_app(shop):
    with SqlAlchemy(shop.port) as app:
        yield app


@pytest.fixture(params=[Django, SqlAlchemy, Joined])
def app(request, shop):
    with request.param(shop.port) as app:
        yield app
