"""Writes the Kustomize component, from the pods that Helm renders for the example chart."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import yaml

Tree = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
APP_CHART, COMPONENT = ROOT / "deploy" / "app-chart", ROOT / "deploy" / "kustomize"
HEADER = "# Written by scripts/generate_kustomize.py: change the chart, then run that.\n"

# The name of the user's ConfigMap, of their Secret, and of the fleet.
NAME = "pannier"
SELECTOR = "pannier/inject=true"
VALUES = {
    "migrate": ["true"],
    # With no `l1`, the memory limit is that for the daemon's default.
    "pannier": {"settings": {"l1": None}, "standalone": True, "redis": None},
}
# By patch: the kinds that it is for, and the path to their pod's template.
WORKLOADS = {
    "sidecar.yaml": (["Deployment", "StatefulSet", "DaemonSet"], "spec.template"),
    "job.yaml": (["Job"], "spec.template"),
    "cron-job.yaml": (["CronJob"], "spec.jobTemplate.spec.template"),
}
# Only the chart can keep these in step with the settings. Here the user's file gives L1's size.
OF_THE_CHART_ALONE = {"PANNIER_SETTINGS_CHECKSUM", "PANNIER__L1__MAX_BYTES"}


def render() -> dict[Path, str]:
    manifests = _render_chart()
    settings = yaml.safe_load(manifests["ConfigMap"]["data"]["pannier.yaml"])
    pod, job = (manifests[kind]["spec"]["template"] for kind in ("Deployment", "Job"))
    [application] = pod["spec"]["containers"]
    volumes = pod["spec"]["volumes"]

    lasting = _patch(pod, settings, volumes, OF_THE_CHART_ALONE)
    ending = _patch(job, settings, volumes, OF_THE_CHART_ALONE - {"PANNIER__L1__MAX_BYTES"})
    files: dict[str, Tree] = {}
    for name, (kinds, path) in WORKLOADS.items():
        patch = ending if "Job" in kinds[0] else lasting
        for field in reversed(path.split(".")):
            patch = {field: patch}
        version = "batch/v1" if "Job" in kinds[0] else "apps/v1"
        files[name] = {"apiVersion": version, "kind": kinds[0], "metadata": {"name": "any"}} | patch
    files["application.yaml"] = _source(application)
    files["clean-up.yaml"] = _removal(files["application.yaml"])
    files["kustomization.yaml"] = {
        "apiVersion": "kustomize.config.k8s.io/v1alpha1",
        "kind": "Component",
        "resources": ["application.yaml"],
        "patches": [
            {"path": name, "target": {"kind": kind, "labelSelector": SELECTOR}}
            for name, (kinds, _) in WORKLOADS.items()
            for kind in kinds
        ],
        "replacements": _replacements(application),
        # These run last. Two bases that each kept the source could not be built together.
        "transformers": ["clean-up.yaml"],
    }
    return {COMPONENT / name: HEADER + _dump(tree) for name, tree in files.items()}


def _render_chart() -> dict[str, Tree]:
    helm = shutil.which("helm") or shutil.which("helm", path=ROOT / "build" / "tools" / "bin")
    if helm is None:
        raise SystemExit("helm is missing: run scripts/install_deploy_tools.sh")
    command = [helm, "template", NAME, str(APP_CHART), "--kube-version=1.29.0", "--values=-"]
    result = subprocess.run(command, input=yaml.safe_dump(VALUES), capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}


def _patch(pod: Tree, settings: Tree, volumes: list[Tree], unwanted: set[str]) -> Tree:
    """What the chart adds to that pod. Addresses become variables, as the file is the user's."""
    [sidecar] = pod["spec"]["initContainers"]
    variables = [each for each in sidecar["env"] if each["name"] not in unwanted]
    ops_listen = settings["ops_listen"].replace("${POD_IP}", "$(POD_IP)")
    variables += [
        {"name": "PANNIER__LISTEN", "value": ",".join(settings["listen"])},
        {"name": "PANNIER__OPS_LISTEN", "value": ops_listen},
    ]
    secret = {"secretRef": {"name": NAME, "optional": True}}
    spec = {
        "initContainers": [sidecar | {"env": variables, "envFrom": [secret]}],
        "volumes": [
            volume | {"configMap": {"name": NAME}} if "configMap" in volume else volume
            for volume in volumes
        ],
    }
    if grace := pod["spec"].get("terminationGracePeriodSeconds"):
        spec["terminationGracePeriodSeconds"] = grace
    labels = {"pannier/fleet": pod["metadata"]["labels"]["pannier/fleet"]}
    return {"metadata": {"labels": labels}, "spec": spec}


# A patch must name each container that it changes. A replacement can change them all.


def _source(application: Tree) -> Tree:
    """What each of the application's containers gets."""
    return {
        "apiVersion": "pannier/v1",
        "kind": "PannierApplication",
        "metadata": {"name": NAME},
        "env": application["env"],
        "volumeMounts": application["volumeMounts"],
    }


def _removal(resource: Tree) -> Tree:
    patch = {field: resource[field] for field in ("apiVersion", "kind", "metadata")}
    return {
        "apiVersion": "builtin",
        "kind": "PatchTransformer",
        "metadata": {"name": "clean-up"},
        "target": {"kind": resource["kind"]},
        "patch": json.dumps(patch | {"$patch": "delete"}),
    }


def _replacements(application: Tree) -> list[Tree]:
    replacements = []
    for group in ("env", "volumeMounts"):
        for item in application[group]:
            # A target's name is a pattern, and a missing item is created with that pattern for its
            # name. So the pattern matches itself too, until the name is written last of all.
            pattern = f"^{item['name']}$|not-yet-named"
            for field in [*sorted(item.keys() - {"name"}), "name"]:
                path = f"{group}.[name={pattern}].{field}"
                # The sidecar is among the init containers, and must write to the socket's folder.
                lists = ["containers"] if field == "readOnly" else ["containers", "initContainers"]
                targets = [
                    {
                        "select": {"kind": kind, "labelSelector": SELECTOR},
                        "fieldPaths": [f"{pod}.spec.{each}.*.{path}" for each in lists],
                        "options": {"create": True},
                    }
                    for kinds, pod in WORKLOADS.values()
                    for kind in kinds
                ]
                origin = f"{group}.[name={item['name']}].{field}"
                source = {"kind": "PannierApplication", "fieldPath": origin}
                replacements.append({"source": source, "targets": targets})
    return replacements


def _dump(tree: Tree) -> str:
    return yaml.safe_dump(tree, sort_keys=False, width=100)


if __name__ == "__main__":
    COMPONENT.mkdir(exist_ok=True)
    for path, text in render().items():
        path.write_text(text)
