"""The manual's snippets run, its settings load, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from pannier.testing import Sidecar
from pannier_sidecar.config.load import load_settings
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.settings import Settings
from tests.docs.pages import PAGES, TUTORIAL, blocks

VARIABLES = {"DATABASE_URL": "postgresql://127.0.0.1/shop", "REDIS_URL": "redis://127.0.0.1:6380"}
HTTP = {"type": "http", "url": "http://127.0.0.1/{key}"}
POSTGRES = {"type": "postgres", "dsn": "${DATABASE_URL}", "query": "SELECT $1"}
NAMESPACES = "default", "links", "orders", "pages", "prices", "products"
# In the text, or in a definition at the end of the page.
LINK = re.compile(r"(?:\]\(|^\[[^\]\n]+\]: )(?!https?:)([^)\s]+)", re.MULTILINE)
# What the snippets take for granted.
PRELUDE = """
import django, django.conf, pytest, sqlalchemy.orm
django.conf.settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
session = sqlalchemy.orm.Session(sqlalchemy.create_engine("sqlite://"))
"""


def pages_with(language):
    """The tutorial has a test of its own."""
    pages = [page for page in PAGES if page != TUTORIAL and blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("python")
def test_python_snippets_run(page):
    code = PRELUDE + "\n".join(blocks(page, "python"))
    with Sidecar({"namespaces": {name: {} for name in NAMESPACES}}) as sidecar:
        environment = os.environ | {"PANNIER_ADDRESS": sidecar.address}
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def as_settings(snippet):
    """Puts a fragment in its place. None for what is Helm's, Kustomize's or Prometheus's."""
    if "redisProxy" in snippet:
        snippet["settings"]["redis_proxy"]["url"] = snippet["redisProxy"]["url"]
    if "components" in snippet:
        return None
    if "settings" in snippet:
        return {"redis": {"url": "${REDIS_URL}"}, **snippet["settings"]}
    if snippet.keys() <= {"dependencies", "relabel_configs", "metric_relabel_configs"}:
        return None
    if snippet.keys() <= Settings.model_fields.keys():
        return snippet
    if snippet.keys() <= NamespaceSettings.model_fields.keys():
        return {"namespaces": {"links": {**snippet, "origin": HTTP | snippet.get("origin", {})}}}
    return {"namespaces": {"links": {"origin": POSTGRES | snippet}}}


@pages_with("yaml")
def test_settings_snippets_load(page, tmp_path):
    pem = tmp_path / "both.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=example"
    subprocess.run(["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True)
    for text in blocks(page, "yaml"):
        text = re.sub(r"/etc/\S+\.(pem|crt|key)", str(pem), text)
        text = text.replace("origin: ...", f"origin: {POSTGRES}")
        if (settings := as_settings(yaml.safe_load(text))) is not None:
            (tmp_path / "pannier.yaml").write_text(yaml.safe_dump(settings))
            secrets = dict.fromkeys(re.findall(r"\$\{(\w+)", text), "a-secret-that-is-long-enough")
            assert load_settings(tmp_path / "pannier.yaml", secrets | VARIABLES).namespaces


def anchors(page):
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    named = set(re.findall(r'<a name="(.*?)">', text))
    return named | {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in LINK.findall(page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert not broken
