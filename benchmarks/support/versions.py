"""Which Pannier runs, and on which interpreter. The upgrade tests use this too."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pannier_sidecar.build import describe_build

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "cf5e7d7", "0.2.0": "ea579b6"}
"""The commit of each."""

_PACKAGE_FOLDERS = "client", "sidecar"
_SYSTEM_PYTHON = Path(f"/usr/bin/python{sysconfig.get_python_version()}")


@cache
def interpreter() -> tuple[str, str]:
    """The path of an interpreter that is optimised as the image's is, and how it was built.

    pyenv builds without profile-guided optimisation, which slows the sidecar.
    Distributions build with it, though their `sysconfig` does not always say so.
    """
    if "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or ""):
        return sys.executable, "built with PGO"
    if _SYSTEM_PYTHON.exists():
        return str(_SYSTEM_PYTHON), "the distribution's optimised build"
    return sys.executable, "NOT optimised, so slower than the image"


@dataclass(frozen=True)
class Version:
    """A source tree. It runs with the third-party packages of this environment."""

    tree: Path = ROOT
    folders: tuple[str, ...] = _PACKAGE_FOLDERS

    def environment(self) -> dict[str, str]:
        folders = [*(self.tree / name for name in self.folders), sysconfig.get_path("platlib")]
        return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


UNCOMPILED = Version()
COMPILED = Version(folders=("client", "build/compiled"))
"""What `make compile` builds."""
WORKING_TREE = COMPILED if describe_build().endswith("compiled") else UNCOMPILED
"""The build that this process has imported."""


@contextmanager
def from_history(commit: str) -> Iterator[Version]:
    command = ["git", "-C", ROOT, "archive", "--end-of-options", commit]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"cannot take {commit} from git's history ({archive.stderr.decode().strip()}). "
            "A shallow clone needs `git fetch --unshallow`."
        )
    with tempfile.TemporaryDirectory(prefix="pannier-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Version(Path(folder))
