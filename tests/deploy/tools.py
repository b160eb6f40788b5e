"""Runs the real helm, kustomize, prometheus and promtool."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART, LIBRARY = ROOT / "helm" / "pannier", ROOT / "helm" / "pannier-sidecar"
APP_CHART = ROOT / "deploy" / "app-chart"
EVERYTHING = yaml.safe_load(Path(__file__).with_name("everything.yaml").read_text())


def tool(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:{ROOT / 'build' / 'tools' / 'bin'}")
    assert path, f"{name} is missing: run scripts/install_deploy_tools.sh"
    return path


def run(name, *arguments, stdin=""):
    return subprocess.run([tool(name), *arguments], input=stdin, capture_output=True, text=True)


def succeed(name, *arguments, stdin=""):
    result = run(name, *arguments, stdin=stdin)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def template_arguments(chart=CHART, kube="1.36", release="cache"):
    return "template", release, chart, "--namespace=shop", f"--kube-version={kube}.0", "--values=-"


class Manifests(list):
    def one(self, kind, name=None):
        [found] = [m for m in self if m["kind"] == kind and name in (None, m["metadata"]["name"])]
        return found

    def pod(self, name):
        """A Pod, or a workload's template of one."""
        [found] = [m for m in self.pods() if m[0] == name]
        return found[1]

    def pods(self):
        return [
            (m["metadata"]["name"], m["spec"].get("jobTemplate", m)["spec"].get("template", m))
            for m in self
            if m["kind"] in ("Pod", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob")
        ]

    def settings(self, name):
        return yaml.safe_load(self.one("ConfigMap", name)["data"]["pannier.yaml"])


def render(values, **options):
    text = _render(yaml.safe_dump(values), **options)
    return Manifests(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


@functools.cache
def _render(values, **options):
    return succeed("helm", *template_arguments(**options), stdin=values)


def containers_of(pod):
    spec = pod["spec"]
    return {c["name"]: c for c in (spec.get("initContainers") or []) + spec["containers"]}


def variables_of(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}
