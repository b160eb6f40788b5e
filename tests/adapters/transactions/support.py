"""A table of prices, and one small interface to it through each framework."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import django
import sqlalchemy
from django.conf import settings
from django.db import ConnectionHandler, connections, transaction
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import pannier.django
import pannier.sqlalchemy

SCHEMA = """
DROP TABLE IF EXISTS prices;
CREATE TABLE prices (sku text PRIMARY KEY, price int, code int UNIQUE INITIALLY DEFERRED);
INSERT INTO prices VALUES ('a', 1, 1), ('b', 1, 2);
CREATE OR REPLACE FUNCTION reprice(int) RETURNS int LANGUAGE sql
    AS 'UPDATE prices SET price = $1 RETURNING price';
"""


class Base(DeclarativeBase):
    pass


class Price(Base):
    __tablename__ = "prices"
    sku: Mapped[str] = mapped_column(primary_key=True)
    price: Mapped[int]


class RollbackError(Exception):
    pass


def elsewhere(function, *args, **kwargs):
    """Runs it as another request would, in a thread that knows none of this one's transactions."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result(30)


@contextmanager
def rolled_back(block):
    with suppress(RollbackError), block:
        yield
        raise RollbackError


class Shop:
    """The database and the cache, as another program uses them."""

    def __init__(self, connection, things):
        self.connection, self.things, self.port = connection, things, connection.info.port
        connection.execute(SCHEMA)

    def price(self, sku="a"):
        return self.connection.execute("SELECT price FROM prices WHERE sku = %s", [sku]).fetchone()[
            0
        ]

    def reprice(self, price):
        self.connection.execute("UPDATE prices SET price = %s WHERE sku = 'a'", [price])
        self.things.invalidate("a", wait_for_fleet=True)

    def cached(self, key="a"):
        return elsewhere(self.things.get, key)

    def warm(self, key="a"):
        assert elsewhere(self.things.get_or_load, key, self.price) == self.cached(key)


class App(ExitStack):
    def price(self, sku="a"):
        return self.run(f"SELECT price FROM prices WHERE sku = '{sku}'")

    def reprice(self, price):
        self.run(f"UPDATE prices SET price = {price} WHERE sku = 'a'")


def set_up_django():
    if not settings.configured:
        memory = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        settings.configure(DATABASES={"default": memory})
        django.setup()


class Django(App):
    def __init__(self, port, alias="shop", **database):
        super().__init__()
        set_up_django()
        self.alias = alias
        database = database or {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
            "HOST": "127.0.0.1",
            "PORT": port,
            "OPTIONS": {"isolation_level": 3},  # REPEATABLE READ
        }
        connections.settings[alias] = ConnectionHandler({"default": database}).settings["default"]
        self.callback(connections.settings.pop, alias)
        self.callback(self.disconnect)

    def disconnect(self):
        connections[self.alias].close()
        del connections[self.alias]

    def run(self, sql):
        with connections[self.alias].cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None

    def transaction(self):
        return transaction.atomic(self.alias)

    savepoint = transaction

    def invalidate_on_commit(self, *args, **kwargs):
        pannier.django.invalidate_on_commit(*args, using=self.alias, **kwargs)

    def on_commit(self, hook):
        transaction.on_commit(hook, self.alias)

    def driver_connection(self):
        return connections[self.alias].connection


def url_of(port, driver="psycopg"):
    return f"postgresql+{driver}://postgres@127.0.0.1:{port}/postgres"


class SqlAlchemy(App):
    def __init__(self, port):
        super().__init__()
        self.engine = sqlalchemy.create_engine(url_of(port), isolation_level="REPEATABLE READ")
        self.callback(self.engine.dispose)

    def run(self, sql):
        result = self.session.execute(sqlalchemy.text(sql))
        return result.scalar() if result.returns_rows else None

    @contextmanager
    def transaction(self):
        with Session(self.engine) as self.session, self.session.begin():
            yield

    def savepoint(self):
        return self.session.begin_nested()

    def invalidate_on_commit(self, *args, **kwargs):
        pannier.sqlalchemy.invalidate_on_commit(self.session, *args, **kwargs)

    def on_commit(self, hook):
        sqlalchemy.event.listen(self.session, "after_commit", lambda _: hook(), insert=True)

    def driver_connection(self):
        return self.session.connection().connection.driver_connection


class Joined(SqlAlchemy):
    """A session inside a connection's transaction."""

    @contextmanager
    def transaction(self):
        with self.engine.begin() as connection, Session(connection) as self.session:
            yield
            self.session.commit()
