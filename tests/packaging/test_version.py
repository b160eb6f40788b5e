"""pyproject.toml owns the version. Other tools' files must repeat it, so they are compared."""

import re
import tomllib

import pytest

from tests.docs.pages import PAGES, ROOT

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
NPM = r'"name": "pannier-client",\s+"version": "(.+)"'
CHART = r"(?m)^ *(?:version|appVersion): (.+)"
PLACES = {
    "client/pyproject.toml": r'(?m)^version = "(.+)"',
    "client/node/package.json": NPM,
    "client/node/package-lock.json": NPM,
    "client/node/test/package-lock.json": NPM,
    "client/java/pom.xml": r"pannier-client</artifactId>\s+<version>(.+)</version>",
    "deploy/app-chart/Chart.yaml": CHART,
    "helm/pannier/Chart.yaml": CHART,
    "helm/pannier-sidecar/Chart.yaml": CHART,
    "helm/pannier-sidecar/values.yaml": r"(?m)^  tag: (.+)",
}
# A file's name, an image's tag or a dependency. A version in a sentence may be an older one.
ARTEFACT = r"pannier[\w-]*(?:[-:]|@v|, version: |</artifactId>\s+<version>)(\d+\.\d+\.\d+)"


@pytest.mark.parametrize("name", PLACES)
def test_each_package_has_the_version(name):
    assert set(re.findall(PLACES[name], (ROOT / name).read_text())) == {VERSION}


def test_the_manual_names_this_versions_artefacts():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    named = {(page.name, each) for page in pages for each in re.findall(ARTEFACT, page.read_text())}
    assert named and not {(page, version) for page, version in named if version != VERSION}
