"""A program that uses Pannier beside other libraries that hook Django and SQLAlchemy.

Its arguments are the sidecar's address, Postgres's port, and the libraries in the order of loading.
"""

import importlib
import itertools
import subprocess
import sys
from contextlib import suppress

import django
import sqlalchemy.orm
from django.conf import settings
from django.db import connection, connections, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import include, path

import pannier

urlpatterns = []
spans = []


def orders(*more):
    """Every order of loading. The toolbar cannot load before Django has set cachalot up."""
    every = itertools.permutations(["pannier", "cachalot", "toolbar", *more])
    return [order for order in every if order.index("cachalot") < order.index("toolbar")]


def run(sidecar, shop, order):
    command = [sys.executable, __file__, sidecar.address, str(shop.port), *order]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr


def load_pannier():
    importlib.import_module("pannier.django")
    importlib.import_module("pannier.sqlalchemy")


def reload_cachalot():
    """Removes its patches and applies them again, as its panel and its tests do."""
    from cachalot.settings import cachalot_settings

    cachalot_settings.reload()


def load_toolbar():
    from debug_toolbar.panels.sql.tracking import wrap_cursor

    wrap_cursor(connections["default"])


def load_opentelemetry():
    from opentelemetry.instrumentation.django import DjangoInstrumentor
    from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
    from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Recorder(SpanProcessor):
        def on_end(self, span):
            spans.append(span)

    provider = TracerProvider()
    provider.add_span_processor(Recorder())
    DjangoInstrumentor().instrument(tracer_provider=provider, is_sql_commentor_enabled=True)
    PsycopgInstrumentor().instrument(tracer_provider=provider, skip_dep_check=True)
    SQLAlchemyInstrumentor().instrument(tracer_provider=provider, skip_dep_check=True)
    connection.close()


def configure(address, port):
    database = {"NAME": "postgres", "USER": "postgres", "HOST": "127.0.0.1", "PORT": port}
    settings.configure(
        DEBUG=True,
        SECRET_KEY="test",
        ALLOWED_HOSTS=["testserver"],
        INTERNAL_IPS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        STATIC_URL="/static/",
        INSTALLED_APPS=["django.contrib.staticfiles", "cachalot", "debug_toolbar"],
        MIDDLEWARE=["debug_toolbar.middleware.DebugToolbarMiddleware"],
        TEMPLATES=[
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
        DEBUG_TOOLBAR_PANELS=[
            "debug_toolbar.panels.sql.SQLPanel",
            "debug_toolbar.panels.cache.CachePanel",
            "cachalot.panels.CachalotPanel",
        ],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
        CACHES={
            "default": {
                "BACKEND": "pannier.django.PannierCache",
                "LOCATION": address,
                "OPTIONS": {"namespace": "things", "timeout": 30},
            }
        },
    )


def check_django(things):
    from django.db import models

    class Price(models.Model):
        sku = models.TextField(primary_key=True)
        price = models.IntegerField()

        class Meta:
            app_label, db_table = "cachalot", "prices"

    def price(sku):
        with connection.cursor() as cursor:
            cursor.execute("SELECT price FROM prices WHERE sku = %s", [sku])
            return cursor.fetchone()[0]

    def copy(cursor):
        with cursor.copy("COPY prices (sku, price) FROM STDIN") as rows:
            rows.write_row(["c", 2])

    def view(request):
        for write in (
            lambda cursor: Price.objects.update(price=2),
            lambda cursor: cursor.execute("SELECT reprice(2)"),
            lambda cursor: cursor.callproc("now"),
            copy,
        ):
            with suppress(ZeroDivisionError), transaction.atomic(), connection.cursor() as cursor:
                write(cursor)
                things.get_or_load("a", price)
                raise ZeroDivisionError
            assert things.get("a") is None
        assert things.get_or_load("a", price) == things.get("a") == Price.objects.get(sku="a").price
        with transaction.atomic():
            Price.objects.update(price=3)
            pannier.django.invalidate_on_commit(things, "a")
            assert things.get("a") == 1
        assert things.get("a") is None
        assert Price.objects.get(sku="a").price == 3
        queries = len(connection.queries)
        assert Price.objects.get(sku="a").price == 3
        assert len(connection.queries) == queries, "cachalot did not cache the query"
        return HttpResponse("<html><body></body></html>")

    urlpatterns.extend([path("", view), path("debug/", include("debug_toolbar.urls"))])
    page = Client().get("/").content.decode()
    assert "CachalotPanel" in page and "queries in" in page, page


def check_sqlalchemy(things, port):
    engine = sqlalchemy.create_engine(f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres")
    things.get_or_load("b", lambda key: 1)
    with sqlalchemy.orm.Session(engine) as session, session.begin():
        session.execute(sqlalchemy.text("SELECT reprice(4)"))
        assert (things.get_or_load("a", lambda key: 4), things.get("a")) == (4, None)
        pannier.sqlalchemy.invalidate_on_commit(session, things, "b")
        assert things.get("b") == 1
    assert things.get("b") is None


def main(address, port, *order):
    configure(address, port)
    for library in order:
        # Cachalot patches Django as its application is set up.
        django.setup() if library == "cachalot" else globals()[f"load_{library}"]()
    reload_cachalot()
    things = pannier.Client(address, timeout=30).namespace("things", pannier.codecs.JSON)
    check_django(things)
    check_sqlalchemy(things, port)
    if "opentelemetry" in order:
        scopes = {span.instrumentation_scope.name.rpartition(".")[2] for span in spans}
        assert scopes >= {"django", "psycopg", "sqlalchemy"}, scopes


if __name__ == "__main__":
    main(*sys.argv[1:])
