"""What `make dist` refuses, in a checkout that has only what it reads."""

import shutil
import sys

import pytest

from scripts.build_dist import PARTS, choose_parts
from tests.docs.pages import ROOT
from tests.packaging.checkouts import bash, commit, succeed

BUILD = f"{sys.executable} scripts/build_dist.py"


@pytest.fixture
def checkout(tmp_path):
    for folder in ("scripts", "helm"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for file in (".gitignore", "LICENSE", "pyproject.toml"):
        shutil.copy(ROOT / file, tmp_path)
    commit(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("before", "arguments", "complaint"),
    [
        ("", "wheel", "there is no part 'wheel', only image, plain-wheel,"),
        ("", "go --go-module pannier", "must be a path such as example.com/pannier, not 'pannier'"),
        ("", "go --go-module https://example.com/a", "must be a path"),
        ("", "go --go-module example.com/a/../b", "must be a path"),
        ("", "go --go-module example.com/a/v2", "for a major version"),
        ("echo >>LICENSE", "charts", "these are not in it:\n M LICENSE"),
        ("touch helm/new", "charts", "these are not in it:\n?? helm/new"),
        ("rm -rf .git", "charts", "needs a git checkout"),
        ("mkdir dist; touch dist/mine", "charts", "it is not a release"),
        ("PATH=", "image", "the image needs buildah"),
    ],
)
def test_a_refusal_names_its_cause(checkout, before, arguments, complaint):
    result = bash(f"{before}\n{BUILD} {arguments}", checkout)
    assert result.returncode == 1 and complaint in result.stderr


def test_a_part_of_another_version_fails_the_build_and_leaves_the_last_release(checkout):
    succeed(f"{BUILD} charts", checkout)
    succeed("""sed -i 's/^version = .*/version = "9.0.0"/' pyproject.toml""", checkout)
    commit(checkout)
    result = bash(f"{BUILD} charts", checkout)
    assert result.returncode == 1
    assert "Chart.yaml does not have pyproject.toml's 9.0.0" in result.stderr
    assert succeed("sha256sum --check SHA256SUMS", checkout / "dist").count(": OK") == 2


def test_with_no_buildah_it_builds_the_rest_and_says_so(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert PARTS.keys() - choose_parts([]) == {"image"}
    assert "buildah is not installed" in capsys.readouterr().out
