"""`make test` runs this file on the compiled daemon, and then on the source."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib import import_module

import pytest

from benchmarks.support.versions import COMPILED, ROOT, WORKING_TREE

HOOK = runpy.run_path(str(ROOT / "scripts" / "compile_daemon.py"))
IS_COMPILED = WORKING_TREE == COMPILED


@pytest.mark.both_builds
def test_the_build_is_the_one_that_was_asked_for():
    assert ("build/compiled" in os.environ.get("PYTHONPATH", "")) == IS_COMPILED
    for source in HOOK["sources"]():
        name = ".".join(source.relative_to(ROOT / "sidecar").with_suffix("").parts)
        assert import_module(name).__file__.endswith(".so") == IS_COMPILED


@pytest.mark.both_builds
async def test_the_version_and_the_first_log_line_say_whether_it_is_compiled(world):
    command = [sys.executable, "-m", "pannier_sidecar", "--version"]
    version = subprocess.check_output(command, text=True).removeprefix("pannier ").strip()
    assert version.endswith(" compiled") == IS_COMPILED
    sidecar = await world.sidecar_process(None)
    assert json.loads(sidecar.log_file.read_text().splitlines()[0])["version"] == version


@pytest.mark.parametrize(
    ("value", "source", "complaint"),
    [
        ("1", "numbers = (n for n in range(3))", "Treating generator comprehension as list"),
        ("1", "async def f() -> None:\n try: pass\n finally: await f()", "may not wait in"),
        (
            "1",
            "def f() -> None:\n try: pass\n except OSError as e: pass\n except KeyError as e: pass",
            "names another exception too",
        ),
        (
            "1",
            "class A(Exception): ...\nclass B(A):\n @property\n def p(self) -> int: return 1",
            "may not have a property",
        ),
        ("yes", "", "is 0 or 1, not 'yes'"),
    ],
)
def test_what_would_change_its_meaning_fails_the_build(tmp_path, value, source, complaint):
    for name in ("pyproject.toml", "README.md", "scripts/compile_daemon.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "client/pannier").mkdir(parents=True)
    (package := tmp_path / "sidecar/pannier_sidecar").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "rate_limiter.py").write_text(source)
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    environment = os.environ | {"PANNIER_COMPILE": value, "PYTHONPATH": ""}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode and complaint in run.stderr
    assert not list(tmp_path.glob("dist/*.whl"))
