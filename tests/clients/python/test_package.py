import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import google.protobuf
import pytest
from packaging.requirements import Requirement

from pannier.testing import Sidecar

ROOT = Path(__file__).parents[3]
CLIENT = ROOT / "client"

IMPORTED = """
import sys
before = set(sys.modules)
sys.path.insert(0, sys.argv[1])
import pannier
assert pannier.__file__.startswith(sys.argv[1]) and "asyncio" not in sys.modules
pannier.AsyncClient, pannier.cached
# Python 3.15 loads this module of its own, and does not list it.
standard = sys.stdlib_module_names | {"_missing_stdlib_info"}
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - standard)
"""

APPLICATION = """
import sys
from datetime import timedelta
import google.protobuf, pannier
from pannier.v1 import admin_pb2, cache_pb2, origin_pb2

address, version, wheel = sys.argv[1:]
assert google.protobuf.__version__ == version and pannier.__file__.startswith(wheel)
cache = pannier.Client(address, timeout=30)
things = cache.namespace("default", pannier.codecs.protobuf(cache_pb2.Failure))
value, key = cache_pb2.Failure(message="one"), version
assert things.get_or_load(key, lambda _: pannier.Record(value, ["t"]), ttl=timedelta(1)) == value
assert things.get(key) == things.get(key) == things.get_many([key, "none"])[key] == value
things.invalidate(key, tags=["t"], min_versions={key: 1})
assert things.get(key) is None and things.set(key + "b", value).applied
assert next(things.watch()).missed
"""


def python(*arguments, **options):
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder into which the client's wheel is unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, CLIENT)
    [wheel] = folder.glob("pannier_client-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar() as sidecar:
        yield sidecar


def test_the_client_builds_alone_and_imports_only_its_two_dependencies(wheel):
    imported = {name for name in python("-c", IMPORTED, wheel).split() if "cython" not in name}
    assert imported - {"google"} == {"pannier", "ngh2"}


# Protobuf 5.26 itself cannot be imported on Python 3.15.
OLDEST = ["5.26.0"] if sys.version_info < (3, 15) else []


@pytest.mark.parametrize("version", [*OLDEST, "5.29.6", "6.33.6", google.protobuf.__version__])
def test_the_wheel_works_beside_each_protobuf(wheel, sidecar, version):
    [metadata] = wheel.glob("*.dist-info")
    needs = map(Requirement, PathDistribution(metadata).requires)
    assert version in next(each for each in needs if each.name == "protobuf").specifier
    folder = ROOT / "build" / f"protobuf-{version}-{sysconfig.get_config_var('SOABI')}"
    if version != google.protobuf.__version__ and not folder.exists():
        python("-m", "pip", "install", "--no-deps", "--target", folder, f"protobuf=={version}")
    env = os.environ | {"PYTHONPATH": f"{wheel}{os.pathsep}{folder}"}
    python("-Werror::UserWarning", "-c", APPLICATION, sidecar.address, version, wheel, env=env)


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_function_that_returns_a_record_is_typed_by_its_value(wheel, tmp_path, checker):
    shutil.copy(Path(__file__).parent / "apps" / "typed.py", tmp_path)
    command = {
        "mypy": [sys.executable, "-m", "mypy", "--strict"],
        "pyright": [ROOT / "node_modules" / ".bin" / "pyright", "--pythonpath", sys.executable],
    }[checker]
    env = os.environ | {"PYTHONPATH": str(wheel)}
    run = subprocess.run([*command, "typed.py"], cwd=tmp_path, env=env, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()
    assert (wheel / "pannier" / "py.typed").exists()
