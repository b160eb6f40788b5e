"""Builds a release, installs each part by the manual's own lines, and calls a sidecar with it.

The image needs root, so `make image-test` has it.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import yaml

import pannier
from scripts.build_dist import CHECKSUMS, PARTS, escape_go_path, files_in, publish_go_module
from tests.clients.test_java import run_program
from tests.deploy.kubelet import LocalPod
from tests.deploy.test_kustomize import workload
from tests.deploy.tools import APP_CHART, Manifests, containers_of, render
from tests.docs.pages import PAGES, ROOT, blocks
from tests.packaging.checkouts import clean_checkout, shell, succeed
from tests.packaging.test_version import VERSION
from tests.support.go import go

pytestmark = pytest.mark.timeout(600)

DOCS = ROOT / "docs"
INSTALLING = DOCS / "installing.md"
PYTHON_TAG = f"cp3{sys.version_info.minor}"
# Go keeps a version for good, so each run has a host of its own. Nothing is sent to it.
GO_HOST = f"run-{os.urandom(6).hex()}.example.com"
GO_MODULE = f"{GO_HOST}/Platform/cache"
GO_LIBRARY = f"{GO_HOST}/catalogue"
POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>example</groupId><artifactId>app</artifactId><version>1</version>
{}<dependencies>{}</dependencies></project>"""


def block_with(page, text):
    [block] = [block for block in blocks(page, "sh") if text in block]
    return block.replace("example.com/pannier", GO_MODULE).replace("cp311", PYTHON_TAG)


def line_with(page, text):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    [line] = [line for line in lines if text in line]
    return line.replace("cp311", PYTHON_TAG)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return clean_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def dist(checkout, tmp_path_factory):
    """A copy of the release, far from the checkout that built it."""
    # Compiling takes over a minute, and `make compile` has built that part in the same way.
    compiled = list(ROOT.glob(f"build/compiled-wheel/pannier-{VERSION}-{PYTHON_TAG}-*.whl"))
    parts = PARTS.keys() - {"image"} - ({"compiled-wheel"} if compiled else set())
    script = block_with(INSTALLING, "make dist") + 'echo "$DIST"'
    built = succeed(script, checkout, ARGS=" ".join(parts)).splitlines()[-1]
    folder = Path(shutil.move(built, tmp_path_factory.mktemp("release")))
    for wheel in compiled:
        shutil.copy(wheel, folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """One virtual environment serves every test, so that the libraries are installed once."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True, with_pip=True)
    return folder


@pytest.fixture
def in_environment(environment, dist, tmp_path):
    async def run(script, cwd=tmp_path, **variables):
        pip = {"PIP_CONSTRAINT": ROOT / "constraints.txt", "PIP_COMPILE": 0}
        script = f". {environment}/bin/activate\n{script}"
        return await shell(script, cwd, DIST=dist, **pip, **variables)

    yield run
    succeed(f"{environment}/bin/pip uninstall --yes pannier pannier-client", tmp_path)


@pytest.fixture
async def sidecar(world):
    namespaces = yaml.safe_load((ROOT / "examples/languages.yaml").read_text())["namespaces"]
    plain = {name: {} for name in ("default", "prices", "products")}
    return await world.sidecar(namespaces=plain | {"profiles": namespaces["profiles"]})


def test_every_file_has_a_checksum_and_the_checkout_stays_clean(dist, checkout):
    succeed(block_with(INSTALLING, "sha256sum"), dist.parent, DIST=dist)
    listed = {line.split("  ")[1] for line in (dist / CHECKSUMS).read_text().splitlines()}
    unlisted = {str(file.relative_to(dist)) for file in files_in(dist)} - listed
    assert {name for name in unlisted if PYTHON_TAG not in name} == {CHECKSUMS}
    assert succeed("git status --porcelain", checkout) == ""


@pytest.mark.parametrize("line", ["pannier_client-", "pip install ./client"])
async def test_the_python_client_works_alone(in_environment, environment, checkout, sidecar, line):
    await in_environment(line_with(DOCS / "python.md", line), checkout)
    program = f"""{blocks(DOCS / "python.md", "python")[0]}
import importlib.util
assert pannier.__file__.startswith("{environment}")
assert not importlib.util.find_spec("pannier_sidecar")
products.set("hat", 15)
"""
    await in_environment('python -c "$CODE"', CODE=program, PANNIER_ADDRESS=sidecar.address)
    async with pannier.AsyncClient(sidecar.address) as cache:
        assert await cache.namespace("products").get("hat", timeout=30) == b"15"


async def test_the_compiled_wheel_runs_the_demo_on_redis(in_environment, environment):
    await in_environment(line_with(INSTALLING, "-cp311-"))
    assert await in_environment("pannier --version") == f"pannier {VERSION} compiled\n"
    output = await in_environment("pannier demo 2>&1")
    assert "caused 1 origin load," in output and "crossing to B" in output
    assert f"$ {environment}/bin/pannier get" in output


async def test_the_plain_wheel_has_its_extras_and_runs_the_demo_with_no_redis(in_environment):
    await in_environment(line_with(INSTALLING, "py3-none-any"))
    assert await in_environment("pannier --version") == f"pannier {VERSION}\n"
    await in_environment("python -c 'import asyncpg, opentelemetry.sdk'")
    output = await in_environment("PATH=$VIRTUAL_ENV/bin pannier demo 2>&1")
    assert "caused 1 origin load," in output and "crossing to B" not in output


@pytest.mark.parametrize("line", ["# the daemon, its", "# with extras"])
async def test_a_checkout_installs(in_environment, checkout, sidecar, line):
    await in_environment(line_with(INSTALLING, line), checkout)
    async with pannier.AsyncClient(sidecar.address) as cache:
        await cache.namespace("prices").set("boots", b"80", timeout=30)
    get = "pannier get -n prices boots"
    assert await in_environment(get, PANNIER_ADDRESS=sidecar.address) == "80"


async def test_the_npm_package_runs_its_docs_and_example(dist, sidecar, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "package.json").write_text("{}")
    quick = {"npm_config_prefer_offline": "true", "npm_config_audit": "false"}
    await shell(block_with(DOCS / "node.md", "npm install"), project, DIST=dist, **quick)
    await shell("scripts/build_node_client.sh", ROOT)
    for name in ("keyv", "cache-manager"):
        (project / "node_modules" / name).symlink_to(ROOT / "client/node/test/node_modules" / name)

    async def node(name, code):
        (project / name).write_text(code)
        return await shell(f"node {name} 2>&1", project, PANNIER_ADDRESS=sidecar.address)

    for page, output in {"docs/node.md": "", "README.md": "79.00\n"}.items():
        assert await node("docs.mjs", "\n".join(blocks(ROOT / page, "js"))) == output
    lines = (await node("main.mjs", (ROOT / "examples/node/main.mjs").read_text())).splitlines()
    assert lines == ["ada, load 1", "ada, load 1", "ada, load 2", "2 of 3 reads ran the loader"]
    required = """
        const { Client } = require("pannier-client");
        const { KeyvPannier } = require("pannier-client/keyv");
        const store = new KeyvPannier({ client: new Client() });
        store.set("a", "required").then(() => store.get("a")).then(console.log);
    """
    assert await node("required.cjs", required) == "required\n"


def maven_cache_without_pannier(folder):
    """Other tests install the client into Maven's own cache, where it would be found first."""
    cache = Path.home() / ".m2/repository"
    (folder / "io").mkdir(parents=True)
    for group in [*cache.glob("*"), *cache.glob("io/*")]:
        if (name := str(group.relative_to(cache))) not in ("io", "io/pannier"):
            (folder / name).symlink_to(group)
    return folder


async def test_the_maven_repository_runs_its_page_with_no_spring(dist, sidecar, tmp_path):
    page = DOCS / "java.md"
    pom = POM.format(*blocks(INSTALLING, "xml"), blocks(page, "xml")[0])
    (tmp_path / "pom.xml").write_text(pom)
    cache = maven_cache_without_pannier(tmp_path / "cache")
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:build-classpath"
    options = f"--strict-checksums -Dmaven.repo.local={cache} -Dmdep.outputFile=jars"
    await shell(f"mvn --batch-mode --quiet {options} {goal}", tmp_path, DIST=dist)
    jars, snippet = (tmp_path / "jars").read_text(), blocks(page, "java")[0]
    assert f"{cache}/io/pannier/pannier-client/{VERSION}/" in jars
    assert not re.search("spring|micrometer|opentelemetry", jars.replace(str(cache), ""))

    result = await run_program(tmp_path, jars, snippet, sidecar.address)
    assert result.stdout.splitlines() == re.findall(r"println.* // (.*)", snippet)
    assert result.stderr == ""


@pytest.fixture
def new_go_module(tmp_path):
    def make(name, path, code):
        (folder := tmp_path / name).mkdir()
        (folder / f"{name}.go").write_text(code)
        # This gives it the client's toolchain, whatever the `go` on the PATH is.
        client = (ROOT / "client/go/go.mod").read_text()
        versions = re.findall(r"^(?:go|toolchain) .*\n", client, re.MULTILINE)
        (folder / "go.mod").write_text(f"module {path}\n{''.join(versions)}")
        return folder

    yield make
    cache = Path(go("env", "GOMODCACHE", cwd=tmp_path).strip())
    for folder in (cache / GO_HOST, cache / "cache/download" / GO_HOST):
        if folder.exists():
            subprocess.run(["chmod", "-R", "u+w", folder], check=True)
            shutil.rmtree(folder)


async def test_a_program_imports_the_go_module_through_a_library(
    dist, sidecar, new_go_module, tmp_path
):
    [snippet] = blocks(DOCS / "go.md", "go")
    code = snippet.replace('"pannier"', f'"{GO_MODULE}"').replace("func main", "func Show")
    library = new_go_module("catalogue", GO_LIBRARY, code.replace("main", "catalogue", 1))
    # With no "direct", a module that the proxies lack is an error, and its host is not asked.
    proxies = go("env", "GOPROXY", cwd=library).strip().removesuffix(",direct")
    await shell(block_with(DOCS / "go.md", "go get"), library, DIST=dist, GOPROXY=proxies)
    publish_go_module(library, GO_LIBRARY, "v1.0.0", tmp_path / "proxy")

    code = f'package main\nimport "{GO_LIBRARY}"\nfunc main() {{ catalogue.Show() }}'
    app = new_go_module("app", "example.com/app", code)
    output = await shell(
        f"go get {GO_LIBRARY}@v1.0.0; go run .",
        app,
        GOPROXY=f"file://{tmp_path}/proxy,file://{dist}/go/proxy,{proxies}",
        GONOSUMDB=GO_HOST,
        PANNIER_ADDRESS=sidecar.address,
    )
    assert output == "Walking boots\nfalse <nil>\n"
    assert f"{GO_MODULE} v{VERSION} // indirect" in (app / "go.mod").read_text()
    assert "replace" not in (app / "go.mod").read_text() + (library / "go.mod").read_text()
    served = dist / "go/proxy" / escape_go_path(GO_MODULE) / f"@v/v{VERSION}.mod"
    assert served.read_text() == (dist / "go/source/go.mod").read_text()


async def test_a_program_imports_the_go_module_from_a_checkout(checkout, sidecar, new_go_module):
    app = new_go_module("app", "example.com/app", *blocks(DOCS / "go.md", "go"))
    script = block_with(DOCS / "go.md", "-replace").replace("/path/to/pannier", str(checkout))
    output = await shell(f"{script}go run .", app, PANNIER_ADDRESS=sidecar.address)
    assert output == "Walking boots\nfalse <nil>\n"
    assert "opentelemetry" not in (app / "go.mod").read_text() + go("list", "-deps", cwd=app)


async def test_the_chart_renders_by_the_manuals_line(dist, tmp_path):
    # There is no cluster to install it in.
    line = line_with(INSTALLING, "helm install").replace("helm install", "helm template")
    text = await shell(f"{line} --kube-version 1.36.0", tmp_path, DIST=dist)
    manifests = Manifests(filter(None, yaml.safe_load_all(text)))
    assert manifests.one("Deployment") and f"YOUR_REGISTRY/pannier:{VERSION}" in text


async def test_the_library_chart_gives_an_application_a_sidecar(dist, world, redis, origin):
    chart = world.folder / "chart"
    shutil.copytree(APP_CHART, chart, ignore=shutil.ignore_patterns("pannier-sidecar"))
    shutil.copy(dist / f"pannier-sidecar-{VERSION}.tgz", chart / "charts")
    manifests = render({}, chart=chart)
    secrets = {"redis": {"url": redis.url}}
    hosts = {"http://127.0.0.1:8080/links": f"{origin.url}/values"}
    pod = LocalPod(world, manifests, manifests.pod("cache"), secrets=secrets, hosts=hosts)
    await pod.start("pannier")
    origin.put("a", b"1")
    async with pannier.AsyncClient(pod.environment("shop")["PANNIER_ADDRESS"]) as cache:
        assert await cache.namespace("links").get("a", timeout=30) == b"1"


async def test_the_kustomize_component_gives_a_workload_this_versions_sidecar(dist, tmp_path):
    await shell(line_with(DOCS / "kubernetes.md", "tar -x"), tmp_path, DIST=dist)
    shop = workload("Deployment", "shop", {"pannier/inject": "true"})
    (tmp_path / "shop.yaml").write_text(yaml.safe_dump(shop))
    (tmp_path / "kustomization.yaml").write_text("resources: [shop.yaml]\ncomponents: [pannier]")
    built = yaml.safe_load(await shell("kustomize build", tmp_path))
    assert containers_of(built["spec"]["template"])["pannier"]["image"] == f"pannier:{VERSION}"


def test_the_compiled_wheel_names_no_folder_of_the_python_that_built_it(dist):
    [wheel] = dist.glob(f"pannier-{VERSION}-{PYTHON_TAG}-*.whl")
    folder = sysconfig.get_config_var("LIBDIR").encode()
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if name.endswith(".so")]
        assert libraries and not [name for name in libraries if folder in archive.read(name)]


def test_the_workflow_builds_every_part():
    workflow = (ROOT / ".github/workflows/release.yml").read_text()
    assert set(" ".join(re.findall(r'make dist ARGS="?([\w -]+)', workflow)).split()) == set(PARTS)


def test_nothing_says_to_install_pannier_by_a_name_that_anyone_could_register():
    in_a_sentence = r"[Ii]nstall `pannier"
    in_a_command = r"\b(?:pipx?|npm|uv|yarn) (?:install|add|i) [^\n`#]*(?<![\w/.-])pannier"
    by_name = re.compile(f"{in_a_sentence}|{in_a_command}")
    code = [*ROOT.glob("sidecar/**/*.py"), *ROOT.glob("client/pannier/**/*.py")]
    assert not [file for file in [*PAGES, *code] if by_name.search(file.read_text())]
