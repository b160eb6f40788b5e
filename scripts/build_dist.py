"""Builds a release, for `make dist`. docs/installing.md says how to install each part.

It works in a copy of the checkout without the files that git ignores, so nothing is left over
from an earlier build. It needs no library, so a bare virtual environment can run it.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKSUMS = "SHA256SUMS"
# The domain is reserved, so nobody else can publish a module under it.
DEFAULT_GO_MODULE = "example.com/pannier"
# Go's rule for a module that it can fetch: a host's name, then folders.
GO_MODULE = re.compile(r"[a-z0-9][a-z0-9-]*(\.[a-z0-9-]+)+(/[\w~-]+(\.[\w~-]+)*)*", re.ASCII)
# An import of the client, or of one of its packages, on a line of its own.
GO_IMPORT = re.compile(r'^((?:import |\t)(?:[\w.]+ )?")pannier((?:/\w+)*")$', re.MULTILINE)


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Release:
    source: Path
    out: Path
    version: str
    go_module: str
    base_image: str

    def run(self, *command: str | Path, folder: str = ".", **variables: str) -> None:
        done = subprocess.run(command, cwd=self.source / folder, env=os.environ | variables)
        if done.returncode:
            raise BuildError(f"this failed: {' '.join(map(str, command))}")

    def add_licence(self, folder: str) -> None:
        (self.source / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(self.source / "LICENSE", self.source / folder)

    def expect(self, pattern: str, declared_in: str) -> None:
        """Each tool names its package for the version in a file of its own."""
        if not any(self.out.glob(pattern)):
            raise BuildError(f"{declared_in} does not have pyproject.toml's {self.version}")


def install_programs(*arguments: str) -> None:
    if subprocess.run([ROOT / "scripts/install_programs.sh", *arguments]).returncode:
        raise BuildError(f"the programs for {arguments[0]} are missing")


def build_wheel(release: Release, folder: str, *, compiled: bool = False) -> None:
    pins = str(release.source / "constraints.txt")
    release.run(
        *(sys.executable, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check"),
        *("--no-deps", "--wheel-dir", release.out, "."),
        folder=folder,
        PANNIER_COMPILE=str(int(compiled)),
        PIP_CONSTRAINT=pins,
        PIP_BUILD_CONSTRAINT=pins,
    )


def build_compiled_wheel(release: Release) -> None:
    install_programs("dev", sys.executable)
    build_wheel(release, ".", compiled=True)


def build_plain_wheel(release: Release) -> None:
    build_wheel(release, ".")


def build_client_wheel(release: Release) -> None:
    release.add_licence("client")
    build_wheel(release, "client")
    release.expect(f"pannier_client-{release.version}-*.whl", "client/pyproject.toml")


def build_npm(release: Release) -> None:
    install_programs("node")
    release.add_licence("client/node")
    pack = "npm", "pack", "--prefer-offline", "--loglevel=error", "--pack-destination", release.out
    release.run(*pack, folder="client/node")
    release.expect(f"pannier-client-{release.version}.tgz", "client/node/package.json")


def build_maven(release: Release) -> None:
    install_programs("java")
    release.add_licence("client/java/src/main/resources/META-INF")
    release.run(
        *("mvn", "--batch-mode", "--quiet", "-Prelease", "deploy"),
        f"-DaltDeploymentRepository=dist::{(release.out / 'maven').as_uri()}",
        folder="client/java",
    )
    release.expect(f"maven/io/pannier/pannier-client/{release.version}", "client/java/pom.xml")


def build_go(release: Release) -> None:
    install_programs("go")
    release.add_licence("client/go")
    module = release.out / "go/source"
    # The tests and their driver need this checkout's sidecars.
    tests = shutil.ignore_patterns("*_test.go", "driver")
    shutil.copytree(release.source / "client/go", module, ignore=tests)
    for file in module.rglob("*.go"):
        code = GO_IMPORT.sub(rf"\g<1>{release.go_module}\g<2>", file.read_text("utf-8"))
        file.write_text(code, "utf-8")
    release.run("go", "-C", module, "mod", "edit", "-module", release.go_module)
    release.run("go", "-C", module, "build", "./...")
    publish_go_module(module, release.go_module, f"v{release.version}", release.out / "go/proxy")
    print(f"The Go module is {release.go_module}. GO_MODULE names another.")


def publish_go_module(module: Path, path: str, version: str, proxy: Path) -> None:
    """Writes the files that `go help goproxy` asks of a proxy."""
    folder = proxy / escape_go_path(path) / "@v"
    folder.mkdir(parents=True)
    (folder / "list").write_text(f"{version}\n")
    (folder / f"{version}.info").write_text(json.dumps({"Version": version}))
    shutil.copy(module / "go.mod", folder / f"{version}.mod")
    with zipfile.ZipFile(folder / f"{version}.zip", "w") as archive:
        for file in files_in(module):
            entry = zipfile.ZipInfo(f"{path}@{version}/{file.relative_to(module)}")
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)


def escape_go_path(path: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", path)


def build_charts(release: Release) -> None:
    install_programs("helm")
    for chart in ("pannier-sidecar", "pannier"):
        release.add_licence(f"helm/{chart}")
        release.run("helm", "package", f"helm/{chart}", "--destination", release.out)
        release.expect(f"{chart}-{release.version}.tgz", f"helm/{chart}/Chart.yaml")


def build_kustomize(release: Release) -> None:
    component = release.source / "deploy/kustomize"
    if f"image: pannier:{release.version}\n" not in (component / "sidecar.yaml").read_text("utf-8"):
        raise BuildError(f"deploy/kustomize does not have pyproject.toml's {release.version}")
    release.add_licence("deploy/kustomize")
    with tarfile.open(release.out / f"pannier-kustomize-{release.version}.tgz", "w:gz") as archive:
        # A bare entry names no user of this machine.
        for file in files_in(component):
            entry = tarfile.TarInfo(f"pannier/{file.relative_to(component)}")
            entry.size, entry.mtime = file.stat().st_size, int(file.stat().st_mtime)
            with file.open("rb") as content:
                archive.addfile(entry, content)


def build_image(release: Release) -> None:
    name = f"localhost/pannier:{release.version}"
    archive = release.out / f"pannier-{release.version}-image-{platform.machine()}.tar"
    base = ["--build-arg", f"BASE_IMAGE={release.base_image}"] if release.base_image else []
    label = f"org.opencontainers.image.version={release.version}"
    release.run("buildah", "bud", *base, "--label", label, "--tag", name, ".")
    release.run("buildah", "push", "--quiet", name, f"docker-archive:{archive}:{name}")


PARTS: dict[str, Callable[[Release], None]] = {
    # First, so that a base that cannot be pulled wastes no other work.
    "image": build_image,
    "plain-wheel": build_plain_wheel,
    "client-wheel": build_client_wheel,
    "npm": build_npm,
    "maven": build_maven,
    "go": build_go,
    "charts": build_charts,
    "kustomize": build_kustomize,
    "compiled-wheel": build_compiled_wheel,
}


def choose_parts(named: list[str]) -> list[str]:
    if unknown := [name for name in named if name not in PARTS]:
        raise BuildError(f"there is no part {unknown[0]!r}, only {', '.join(PARTS)}")
    parts = [name for name in PARTS if name in named or not named]
    if "image" in parts and not shutil.which("buildah"):
        if named:
            raise BuildError("the image needs buildah")
        print("Leaving the image out, since buildah is not installed.")
        parts.remove("image")
    return parts


def check_go_module(path: str) -> None:
    if not GO_MODULE.fullmatch(path):
        raise BuildError(f"GO_MODULE must be a path such as {DEFAULT_GO_MODULE}, not {path!r}")
    if re.search(r"/v[\d.]+$", path):
        raise BuildError(f"Go would take the end of GO_MODULE for a major version: {path!r}")


def git(*arguments: str) -> str:
    done = subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"this needs a git checkout: {done.stderr.strip()}")
    return done.stdout


def copy_checkout(target: Path) -> None:
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1]
    # Git still lists a file whose removal is not committed.
    for name in {name for name in names if os.path.lexists(ROOT / name)}:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name, follow_symlinks=False)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def write_checksums(folder: Path) -> None:
    lines = []
    for path in files_in(folder):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        lines.append(f"{digest}  {path.relative_to(folder)}\n")
    (folder / CHECKSUMS).write_text("".join(lines))


def build(options: argparse.Namespace) -> None:
    parts, out = choose_parts(options.parts), options.out
    go_module = options.go_module or DEFAULT_GO_MODULE
    check_go_module(go_module)
    if not options.uncommitted and (changes := git("status", "--porcelain").rstrip()):
        raise BuildError(f"a release is built from a commit, and these are not in it:\n{changes}")
    if out.exists() and any(out.iterdir()) and not (out / CHECKSUMS).exists():
        raise BuildError(f"{out} would be replaced, but it is not a release: move it away")

    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    with tempfile.TemporaryDirectory(prefix="pannier-") as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        built.mkdir()
        copy_checkout(source)
        release = Release(source, built, version, go_module, options.base_image)
        for name in parts:
            print(f"Building {name}", flush=True)
            PARTS[name](release)
        write_checksums(built)
        # Only now, so that a failure leaves the last release whole.
        if out.exists():
            shutil.rmtree(out)
        shutil.copytree(built, out)
    print(f"{out} has {version}:", *sorted(os.listdir(out)), sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description="Builds a release.")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder to replace")
    parser.add_argument("--go-module", help=f"the import path; by default {DEFAULT_GO_MODULE}")
    parser.add_argument("--base-image", help="in place of the Dockerfile's")
    parser.add_argument("--uncommitted", action="store_true", help="build uncommitted changes too")
    try:
        build(parser.parse_args())
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
