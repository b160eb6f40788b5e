"""Installs the chart on a real API server with no nodes. Not part of the usual run.

With kube-apiserver 1.34 or later and etcd on PATH: pytest tests/long/with_api_server.py
"""

import json
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

import pytest
import yaml

from tests.deploy.tools import APP_CHART, CHART, EVERYTHING, containers_of, succeed, tool
from tests.support.waiting import free_port

pytestmark = pytest.mark.timeout(600)

RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
OPTED_IN = {"pannier/inject": "true"}
ADDRESS = {"name": "PANNIER_ADDRESS", "value": "unix:///run/pannier/pannier.sock"}


def wait_for(check):
    deadline = time.monotonic() + 240
    while time.monotonic() < deadline:
        with suppress(OSError, AssertionError):
            if check():
                return
        time.sleep(0.5)
    assert check()


class Cluster(ExitStack):
    def start(self, folder):
        self._folder, self._token, port = folder, secrets.token_hex(), free_port()
        self._url, self._ca = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (folder / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        succeed("openssl", "genrsa", "-out", folder / "sa.key", "2048")
        self._spawn(
            "etcd",
            f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} "
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=. "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
            "--token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=test "
            "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
            "--service-cluster-ip-range=10.0.0.0/24 --feature-gates=MutatingAdmissionPolicy=true "
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )
        wait_for(lambda: self.call("/readyz"))

    def call(self, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._ca)),
        )
        try:
            with opener.open(request) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def add_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.call(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def helm(self, *arguments, values=None):
        access = f"--kube-apiserver={self._url}", f"--kube-token={self._token}"
        access += f"--kube-ca-file={self._ca}", "--kubeconfig=/dev/null"
        return succeed("helm", *arguments, *access, stdin=yaml.safe_dump(values))

    def admit(self, labels, spec, namespace="shop"):
        pod = {"metadata": {"name": "app", "labels": labels}, "spec": spec}
        path = f"/api/v1/namespaces/{namespace}/pods?dryRun=All&fieldValidation=Strict"
        return json.loads(self.call(path, pod))

    def _spawn(self, name, arguments):
        log = self.enter_context((self._folder / f"{name}.log").open("w"))
        process = subprocess.Popen([tool(name), *arguments.split()], cwd=self._folder, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)


def container(name, **more):
    return {"name": name, "image": "app", "securityContext": RESTRICTED, **more}


PLAIN = {"containers": [container("app")], "automountServiceAccountToken": False}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.start(tmp_path_factory.mktemp("cluster"))
        cluster.add_namespace("shop")
        cluster.add_namespace("other")
        # The Prometheus Operator's resources are not defined here.
        values = EVERYTHING | {"podMonitor": {}, "alerts": {}}
        cluster.helm("install", "cache", CHART, "-n", "shop", "--values=-", values=values)
        wait_for(lambda: "pannier" in containers_of(cluster.admit(OPTED_IN, PLAIN)))
        yield cluster


def test_a_labelled_pod_gets_the_sidecar(cluster):
    pod = cluster.admit(OPTED_IN, PLAIN)
    [sidecar], [app] = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert sidecar["restartPolicy"] == "Always"
    assert sidecar["resources"]["limits"] == {"memory": "1488Mi"}
    assert sidecar["startupProbe"]["exec"]["command"][-1] in ADDRESS["value"]
    assert app["env"] == [ADDRESS]
    assert [mount["mountPath"] for mount in app["volumeMounts"]] == ["/run/pannier"]
    assert {v["name"] for v in pod["spec"]["volumes"]} == {
        "pannier-run",
        "pannier-settings",
        "pannier-redis-password",
        "ca",
    }
    assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert pod["metadata"]["labels"] == OPTED_IN | {"pannier/fleet": "cache"}


@pytest.mark.parametrize(("own", "grace"), [(30, 130), (600, 600)])
def test_a_pod_that_ends_gets_a_jobs_sidecar(cluster, own, grace):
    job = PLAIN | {"restartPolicy": "Never", "terminationGracePeriodSeconds": own}
    spec = cluster.admit(OPTED_IN, job)["spec"]
    [sidecar] = spec["initContainers"]
    assert {"name": "PANNIER__JOB", "value": "true"} in sidecar["env"]
    assert sidecar["resources"]["limits"] == {"memory": "210Mi"}
    assert spec["terminationGracePeriodSeconds"] == grace


def test_a_pod_keeps_what_it_has(cluster):
    twice = [{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]
    own = [ADDRESS | {"value": "127.0.0.1:7420"}]
    spec = {
        "initContainers": [container("migrate")],
        "containers": [container("app", env=twice), container("own", env=own)],
        "volumes": [{"name": "data", "emptyDir": {}}],
        "imagePullSecrets": [{"name": "pull"}],
    }
    pod = cluster.admit(OPTED_IN, spec)
    containers = containers_of(pod)
    assert list(containers) == ["pannier", "migrate", "app", "own"]
    variables = [containers[name]["env"] for name in ("migrate", "app", "own")]
    assert variables == [[ADDRESS], [ADDRESS, *twice], own]
    assert spec["volumes"][0] in pod["spec"]["volumes"]
    assert pod["spec"]["imagePullSecrets"] == spec["imagePullSecrets"]


def test_a_volume_with_one_of_the_sidecars_names_is_refused(cluster):
    with pytest.raises(AssertionError, match="Duplicate value"):
        cluster.admit(OPTED_IN, PLAIN | {"volumes": [{"name": "ca", "emptyDir": {}}]})


def test_no_pod_gets_two_sidecars(cluster):
    once = cluster.admit(OPTED_IN, PLAIN)["spec"]
    assert cluster.admit(OPTED_IN, once)["spec"] == once


@pytest.mark.parametrize(
    ("labels", "namespace"), [({}, "shop"), ({"pannier/inject": "no"}, "shop"), (OPTED_IN, "other")]
)
def test_other_pods_are_left_alone(cluster, labels, namespace):
    assert list(containers_of(cluster.admit(labels, PLAIN, namespace))) == ["app"]


def test_the_restricted_profile_admits_the_charts_own_pods(cluster):
    values = {"devRedis": {"enabled": True}, "example": {"enabled": True}, "native": False}
    cluster.helm("install", "trial", CHART, "-n", "other", "--values=-", values=values)
    cluster.helm("install", "shop", APP_CHART, "-n", "shop")
    deployments = json.loads(cluster.call("/apis/apps/v1/deployments"))["items"]
    specs = [each["spec"]["template"]["spec"] for each in deployments]
    specs = [spec for spec in specs if spec["containers"][0]["name"] != "shop"]
    specs.append(yaml.safe_load(cluster.helm("get", "hooks", "cache", "-n", "shop"))["spec"])
    assert len(specs) == 4
    for spec in specs:
        cluster.admit({}, spec)
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.admit({}, {"containers": [{"name": "app", "image": "app"}]})
