import asyncio
import base64
import shutil

import kubernetes_validate
import pytest
import yaml

import pannier
from pannier_sidecar.config.fields import parse_size
from pannier_sidecar.config.settings import Settings
from tests.deploy.kubelet import LocalPod
from tests.deploy.tools import ROOT, Manifests, containers_of, succeed, variables_of
from tests.stress.profiles import L1_FACTOR
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually

KINDS = "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"
INVALIDATE = f"import pannier; pannier.Client().namespace('{NAMESPACE}').invalidate('boots')"
# Their names begin as the component's do.
OWN_VARIABLE = {"name": "PANNIER_ADDRESS_BOOK", "value": "own"}
OWN_MOUNT = {"name": "pannier-runner", "mountPath": "/own"}


def workload(kind, name, labels):
    shop = {"name": "shop", "image": "shop", "command": ["python", "-c", INVALIDATE]}
    other = {"name": "other", "image": "shop", "env": [OWN_VARIABLE], "volumeMounts": [OWN_MOUNT]}
    pod = {"containers": [shop, other], "volumes": [{"name": OWN_MOUNT["name"], "emptyDir": {}}]}
    if kind == "Deployment":
        pod["initContainers"] = [{"name": "migrate", "image": "shop"}]
    spec = {"template": {"metadata": {"labels": {"app": name}}, "spec": pod}}
    if kind == "CronJob":
        spec = {"schedule": "@daily", "jobTemplate": {"spec": spec}}
    elif kind != "Job":
        spec["selector"] = {"matchLabels": {"app": name}}
    version = "batch/v1" if "Job" in kind else "apps/v1"
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """What the manual's kustomization gives, for each kind of workload and one with no label."""
    folder = tmp_path_factory.mktemp("kustomize")
    shutil.copytree(ROOT / "deploy" / "kustomize", folder / "pannier")
    page = (ROOT / "docs" / "kubernetes.md").read_text()
    kustomization = page.partition("# kustomization.yaml\n")[2].partition("```")[0]
    workloads = [workload(kind, kind.lower(), {"pannier/inject": "true"}) for kind in KINDS]
    settings = {"redis": {"url": "${REDIS_URL}"}, "namespaces": {NAMESPACE: {}}}
    files = {
        "kustomization.yaml": kustomization,
        "shop.yaml": yaml.safe_dump_all([*workloads, workload("Job", "plain", {"app": "plain"})]),
        "pannier.yaml": yaml.safe_dump(settings),
        "pannier.env": "REDIS_URL=redis://redis.test\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return Manifests(yaml.safe_load_all(succeed("kustomize", "build", folder)))


def test_the_output_is_strictly_valid_and_leaves_other_workloads_alone(built):
    assert {each["kind"] for each in built} == {*KINDS, "ConfigMap", "Secret"}
    for manifest in built:
        kubernetes_validate.validate(manifest, "1.36", True)
    assert built.one("Job", "plain") == workload("Job", "plain", {"app": "plain"})


@pytest.mark.parametrize("kind", KINDS)
def test_the_sidecar_is_first_and_every_container_can_reach_it(built, kind):
    containers = containers_of(built.pod(kind.lower()))
    sidecar = next(iter(containers.values()))
    assert sidecar["image"].startswith("YOUR_REGISTRY/pannier:")
    assert ("PANNIER__JOB" in variables_of(sidecar)) == ("Job" in kind)
    l1 = int(variables_of(sidecar).get("PANNIER__L1__MAX_BYTES", Settings().l1.max_bytes))
    assert parse_size(sidecar["resources"]["limits"]["memory"]) > L1_FACTOR * l1 + 200 * 2**20
    for name, container in containers.items():
        [address] = [each for each in container["env"] if each["name"] == "PANNIER_ADDRESS"]
        [mount] = [each for each in container["volumeMounts"] if each["name"] == "pannier-run"]
        assert address["value"] == f"unix://{mount['mountPath']}/pannier.sock"
        assert mount.get("readOnly", False) == (name in ("shop", "other"))
    assert containers["other"]["env"][0] == OWN_VARIABLE
    assert containers["other"]["volumeMounts"][0] == OWN_MOUNT


def test_two_bases_that_each_have_the_component_build_together(tmp_path):
    shutil.copytree(ROOT / "deploy" / "kustomize", tmp_path / "pannier")
    names = ["shop", "admin"]
    for name in names:
        (base := tmp_path / name).mkdir()
        deployment = workload("Deployment", name, {"pannier/inject": "true"})
        (base / "app.yaml").write_text(yaml.safe_dump(deployment))
        (base / "kustomization.yaml").write_text("resources: [app.yaml]\ncomponents: [../pannier]")
    (tmp_path / "kustomization.yaml").write_text(f"resources: {names}")
    built = Manifests(yaml.safe_load_all(succeed("kustomize", "build", tmp_path)))
    assert [each["kind"] for each in built] == ["Deployment", "Deployment"]
    assert all("pannier" in containers_of(built.pod(name)) for name in names)


async def test_a_cron_job_invalidates_what_a_deployment_has_cached(world, redis, built):
    secret = built.one("Secret")
    assert base64.b64decode(secret["data"]["REDIS_URL"]) == b"redis://redis.test"
    secrets = {secret["metadata"]["name"]: {"REDIS_URL": redis.url}}
    shop, job = (
        LocalPod(world, built, built.pod(name), secrets=secrets)
        for name in ("deployment", "cronjob")
    )
    _, sidecar = await asyncio.gather(shop.start("pannier"), job.start("pannier"))
    async with pannier.AsyncClient(shop.environment("shop")["PANNIER_ADDRESS"]) as cache:
        things = cache.namespace(NAMESPACE)
        assert await things.get_or_load("boots", lambda _: b"80", timeout=30) == b"80"
        await eventually(lambda: things.get("boots"))
        assert await job.finish("shop") == 0, job.logs("shop")
        assert await job.stop(sidecar) == 0

        async def is_gone():
            return await things.get("boots") is None

        await eventually(is_gone)
