"""`pannier.testing` in a project of its own, whose developer has a sidecar running."""

import os
import subprocess
import sys

import pytest

import pannier
from pannier.testing import Sidecar

APPLICATION = """
import functools, os, django.conf, pannier

DEVELOPERS = os.environ["DEVELOPERS"]
django.conf.settings.configure(CACHES={"default": {"LOCATION": "unix:///run/in-django.sock"}})
links = pannier.Client().namespace("links")
named = pannier.Client(DEVELOPERS).namespace("links")
awaited = pannier.AsyncClient().namespace("links")
lazy = functools.cache(lambda: pannier.Client().namespace("links"))
links.get("at import")
loads = []

@pannier.cached(links)
def page(id):
    loads.append(id)
    return b"page"
"""

TESTS = """
import asyncio, app, pannier, pytest
from pannier.testing import Sidecar

SETTINGS = {"namespaces": {"links": {}}}

@pytest.fixture
def pannier_settings():
    return SETTINGS

@pytest.mark.parametrize("round", [b"first", b"second"])
def test_each_has_a_sidecar_of_its_own(pannier_client, round):
    assert app.links.get("a") is None and app.lazy().get("a") is None
    assert pannier_client.namespace("links").set("a", round).applied
    later = [app.DEVELOPERS, "127.0.0.1:7420", "unix:///run/in-django.sock", None]
    assert {pannier.Client(address).address for address in later} == {pannier_client.address}
    for links in (app.links, app.links, app.named, app.lazy()):
        assert links.get("a") == round
    assert asyncio.run(app.awaited.get("a")) == round
    app.loads.clear()
    assert (app.page(1), app.page(1), app.loads) == (b"page", b"page", [1])

def test_with_no_fixture_the_cache_is_off():
    for links in (app.links, app.named, app.lazy(), pannier.Client().namespace("links")):
        assert not links.set("a", b"lost").applied and links.get("a") is None

def test_a_client_that_a_test_aims_is_left_alone(pannier_sidecar):
    assert pannier.Client("unix:///absent").address == "unix:///absent"
    with Sidecar(SETTINGS) as other:
        pannier.Client(other.address).namespace("links").set("a", b"other")
        assert app.links.get("a") is None
        with other.serving_application():
            assert app.links.get("a") == b"other"
        assert app.links.get("a") is None
"""


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_clients_made_at_import_are_served_and_never_by_the_developers_sidecar(
    tmp_path, is_loaded_first
):
    (tmp_path / "app.py").write_text(APPLICATION)
    (tmp_path / "test_app.py").write_text(TESTS)
    if is_loaded_first:
        conftest, options = 'app.named.set("a", b"lost")', ["-p", "pannier.testing", "-k", "first"]
    else:
        conftest, options = 'pytest_plugins = ["pannier.testing"]', []
    (tmp_path / "conftest.py").write_text(f"import app\n{conftest}")
    with Sidecar({"namespaces": {"links": {}}}) as developers:
        env = os.environ | dict.fromkeys(("PANNIER_ADDRESS", "DEVELOPERS"), developers.address)
        command = [sys.executable, "-m", "pytest", "-q", *options]
        run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        with pannier.Client(developers.address) as client:
            assert client.namespace("links").get("a") is None
