import shutil

import kubernetes_validate
import pytest
import yaml

from pannier_sidecar.config.changes import RELOADABLE
from pannier_sidecar.config.fields import parse_size
from pannier_sidecar.config.redis_settings import RedisProxySettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.redis_proxy.client import SHORT_BYTES
from tests.deploy.tools import (
    APP_CHART,
    CHART,
    EVERYTHING,
    LIBRARY,
    containers_of,
    render,
    run,
    succeed,
    template_arguments,
    variables_of,
)
from tests.stress.profiles import L1_FACTOR, render_profile

MIB = 2**20
PROXY_ADDRESS = "PANNIER_REDIS_PROXY_ADDRESS"
ALONE = {"standalone": True}
TRIAL = {"devRedis": {"enabled": True}, "example": {"enabled": True}}
PROXY = {"redisProxy": {"url": "redis://shop-redis", "existingSecret": "shop-redis"}}
JOBS = {"migrate": ["true"], "cronJobs": {"nightly": {"schedule": "@daily", "command": ["true"]}}}
RELEASES = {
    "everything": (EVERYTHING, {}),
    "longest-name-on-an-old-cluster": (TRIAL, {"kube": "1.28", "release": "a" * 53}),
    "beta-injection": (ALONE | {"injection": {"enabled": True}}, {"kube": "1.34"}),
    "only-a-redis-proxy": (PROXY | {"injection": {"enabled": True}}, {}),
    "app": ({}, {"chart": APP_CHART, "kube": "1.29"}),
    "app-on-an-old-cluster": ({}, {"chart": APP_CHART, "kube": "1.28"}),
    "app-with-jobs": (JOBS, {"chart": APP_CHART, "kube": "1.29"}),
}


def proxy_with(**settings):
    return PROXY | {"settings": {"redis_proxy": settings}}


def release(name):
    values, options = RELEASES[name]
    return render(values, **options)


def test_helm_lints_the_charts():
    lint = "lint", "--strict", "--kube-version=1.36.0"
    succeed("helm", *lint, CHART, "--values=-", stdin=yaml.safe_dump(EVERYTHING))
    succeed("helm", *lint, LIBRARY, APP_CHART)


@pytest.mark.parametrize("name", RELEASES)
def test_manifests_are_strictly_valid(name):
    manifests = release(name)
    assert len(manifests) > 1
    for manifest in manifests:
        assert len(manifest["metadata"]["name"]) <= (253 if "data" in manifest else 63)
        # kubernetes-validate has no schemas of custom resources.
        if manifest["apiVersion"] != "monitoring.coreos.com/v1":
            kubernetes_validate.validate(manifest, RELEASES[name][1].get("kube", "1.36"), True)


@pytest.mark.parametrize("name", RELEASES)
def test_containers_keep_to_the_restricted_profile(name):
    containers = [c for _, pod in release(name).pods() for c in containers_of(pod).values()]
    ours = [container for container in containers if container["name"] != "shop"]
    assert ours
    for container in ours:
        context = container["securityContext"]
        assert context["runAsNonRoot"] and context["runAsUser"] > 0
        assert context["readOnlyRootFilesystem"] and not context["allowPrivilegeEscalation"]
        assert context["capabilities"] == {"drop": ["ALL"]}
        assert context["seccompProfile"] == {"type": "RuntimeDefault"}


def test_the_sidecar_is_native_from_1_29():
    spec = release("app").pod("cache")["spec"]
    [sidecar], [app] = spec["initContainers"], spec["containers"]
    assert (sidecar["name"], sidecar["restartPolicy"], app["name"]) == ("pannier", "Always", "shop")
    assert "readinessProbe" not in sidecar


def test_an_ordinary_sidecar_starts_first_and_stops_last():
    spec = release("app-on-an-old-cluster").pod("cache")["spec"]
    sidecar, app = spec["containers"]
    assert not spec["initContainers"] and "restartPolicy" not in sidecar and app["name"] == "shop"
    socket = variables_of(app)["PANNIER_ADDRESS"].removeprefix("unix://")
    assert socket in sidecar["lifecycle"]["postStart"]["exec"]["command"][-1]
    assert sidecar["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "15"]


def test_a_false_value_overrides_the_librarys_default():
    spec = render(TRIAL | {"native": False, "fixedUser": False}).pod("cache-pannier-example")[
        "spec"
    ]
    assert [container["name"] for container in spec["containers"]] == ["pannier", "app"]
    assert not any("runAsUser" in container["securityContext"] for container in spec["containers"])


def test_the_example_and_the_test_stay_out_of_the_real_fleet():
    manifests = release("everything")
    test = containers_of(manifests.pod("cache-pannier-test"))["pannier"]
    settings = [
        manifests.settings("cache-pannier"),
        manifests.settings("cache-pannier-example"),
        yaml.safe_load(variables_of(test)["TEST_SETTINGS"]),
    ]
    assert len({each["redis"].pop("key_prefix", "pannier") for each in settings}) == 3
    assert all(each["redis"] == settings[0]["redis"] for each in settings)
    assert ["namespaces" in each for each in settings] == [True, False, False]


def test_sidecars_find_the_development_redis_and_may_reach_it():
    manifests = release("longest-name-on-an-old-cluster")
    [redis] = [m["metadata"]["name"] for m in manifests if m["kind"] == "NetworkPolicy"]
    urls = {
        manifests.settings(m["metadata"]["name"])["redis"]["url"] for m in manifests if "data" in m
    }
    assert urls == {f"redis://{redis}.shop.svc:6379"}
    assert manifests.one("Service", redis)["spec"]["ports"][0]["port"] == 6379
    [rule] = manifests.one("NetworkPolicy")["spec"]["ingress"]
    [needed] = rule["from"][0]["podSelector"]["matchExpressions"]
    clients = [pod for name, pod in manifests.pods() if name != redis]
    assert len(clients) == 2 and all(needed["key"] in p["metadata"]["labels"] for p in clients)


def test_the_network_policy_opens_the_ops_port_only_to_scrapers():
    ops, app = release("everything").one("NetworkPolicy")["spec"]["ingress"]
    assert ops["ports"] == [{"port": 7421}] and ops["from"]
    assert app == {"ports": [{"port": 8080}]}


@pytest.fixture
def sidecars(tmp_path):
    """Renders the sidecar for each of several changes to the values, in one run of helm."""
    chart = shutil.copytree(APP_CHART, tmp_path / "chart")
    (chart / "templates" / "shop.yaml").write_text(
        """
        sidecars:
        {{- range .Values.changes }}
        {{- $values := dict "pannier" (mergeOverwrite (deepCopy $.Values.pannier) .) }}
        {{- $root := dict "Values" $values "Capabilities" $.Capabilities }}
        {{- include "pannier.initContainers" $root | nindent 0 }}
        {{- end }}
        """.strip()
    )
    return lambda changes: render({"changes": changes}, chart=chart)[0]["sidecars"]


def test_the_memory_limit_follows_l1(sidecars):
    sizes = ["256MiB", "1Gi", "1.5 GiB", "500MB", "64m", ".5g", "2TiB", "1e9", "4096B", 3 * 2**30]
    rendered = sidecars([{"settings": {"l1": {"max_bytes": size}}} for size in sizes])
    for size, sidecar in zip(sizes, rendered, strict=True):
        assert int(variables_of(sidecar)["PANNIER__L1__MAX_BYTES"]) == parse_size(size)
        limit = sidecar["resources"]["limits"]["memory"]
        assert 0 <= parse_size(limit) - ((80 + 128) * MIB + L1_FACTOR * parse_size(size)) < MIB
        assert sidecar["resources"]["requests"] == {"cpu": "100m", "memory": limit}


def test_the_stress_suite_holds_each_profile_to_the_charts_limit(sidecars):
    [usual] = sidecars([{"settings": {"l1": {"max_bytes": "256MiB"}}}])
    assert usual["resources"]["limits"]["memory"] == "528Mi"
    default, small = render_profile("default"), render_profile("small")
    assert default.limit_mib == 528 - L1_FACTOR * (256 - 32)
    assert small.limit_mib == 238
    assert small.allowed_mib(l1_bytes=0) < small.allowed_mib(l1_bytes=24 * MIB) < small.limit_mib
    limits = Settings.model_validate(small.settings).limits
    assert limits.max_flights > limits.max_keys_per_call
    for name in small.settings["limits"]:
        assert getattr(limits, name) < getattr(Settings().limits, name)


def test_the_users_values_win_over_the_profile():
    limits = {"max_flights": 7, "max_key_bytes": 99}
    values = {"profile": "small", "memoryHeadroom": 0, "settings": {"limits": limits}}
    manifests = render(TRIAL | values)
    settings = manifests.settings("cache-pannier")
    assert settings["l1"] == {"max_bytes": "24MiB"}
    assert settings["limits"] == render_profile("small").settings["limits"] | limits
    sidecar = containers_of(manifests.pod("cache-pannier-example"))["pannier"]
    assert sidecar["resources"]["limits"]["memory"] == "100Mi"


@pytest.mark.parametrize("name", ["app", "app-on-an-old-cluster"])
def test_the_sidecar_has_no_probe_that_a_mesh_rewrites(name):
    sidecar = containers_of(release(name).pod("cache"))["pannier"]
    probes = {field: probe for field, probe in sidecar.items() if field.endswith("Probe")}
    assert probes.keys() == {"startupProbe", "livenessProbe"}
    assert all("exec" in probe for probe in probes.values())


def test_pods_change_only_with_settings_that_a_reload_cannot_apply(sidecars):
    checked_by_the_chart = {"allow_plaintext", "listen", "ops_listen", "token", "redis_proxy"}
    names = sorted(Settings.model_fields.keys() - checked_by_the_chart)
    before, *changed = sidecars([{}, *({"settings": {name: {"any": 1}}} for name in names)])
    unchanged = {name for name, after in zip(names, changed, strict=True) if after == before}
    assert unchanged == set(RELOADABLE)


def test_new_prefixes_for_the_redis_proxy_change_no_pod(sidecars):
    before, cached, slower = sidecars([PROXY, proxy_with(cache=["a:"]), proxy_with(timeout=5)])
    assert before == cached != slower


def test_the_memory_limit_has_room_for_the_redis_proxys_clients(sidecars):
    tls = {"redisProxy": {"url": "rediss://a"}}
    unknown = {"redisProxy": {"existingSecret": "s", "urlKey": "url"}}
    rendered = sidecars([{}, PROXY, proxy_with(max_connections=128), tls, unknown])
    bare, *limits = (parse_size(each["resources"]["limits"]["memory"]) for each in rendered)
    usual = RedisProxySettings(url="redis://a").max_connections
    for limit, kib in zip(limits, [usual * 8, 128 * 8, usual * 96, usual * 96], strict=True):
        assert 0 <= limit - (bare + 2 * SHORT_BYTES + kib * 1024) < MIB


def test_the_application_is_told_the_redis_proxys_first_address(sidecars):
    told = {
        None: "127.0.0.1:6379",
        "0.0.0.0:6380": "127.0.0.1:6380",
        "unix:///run/pannier/redis.sock": "unix:///run/pannier/redis.sock",
    }
    bare, *rendered = sidecars([{}, *(proxy_with(listen=address) for address in told)])
    assert PROXY_ADDRESS not in variables_of(bare)
    assert [variables_of(each)[PROXY_ADDRESS] for each in rendered] == list(told.values())


def test_injection_gives_the_application_both_addresses():
    mutations = release("only-a-redis-proxy").one("MutatingAdmissionPolicy")["spec"]["mutations"]
    expressions = [mutation["jsonPatch"]["expression"] for mutation in mutations]
    for name in ("PANNIER_ADDRESS", PROXY_ADDRESS):
        assert sum(f'own.name == "{name}"' in each for each in expressions) == 2


def test_each_redis_has_its_own_secret():
    secret = {"existingSecret": "shop-redis", "urlKey": "url"}
    manifests = render({"redis": secret | {"existingSecret": "fleet"}, "redisProxy": secret})
    settings = manifests.settings("cache-pannier")
    secrets = {
        f"${{{each['name']}}}": each.get("valueFrom", {}).get("secretKeyRef")
        for each in containers_of(manifests.pod("cache-pannier-test"))["pannier"]["env"]
    }
    assert secrets[settings["redis"]["url"]] == {"name": "fleet", "key": "url"}
    assert secrets[settings["redis_proxy"]["url"]] == {"name": "shop-redis", "key": "url"}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({}, "cannot invalidate each other"),
        ({"redis": {"existingSecret": "redis"}}, "cannot invalidate each other"),
        (ALONE | {"redis": {"url": "redis://a"}}, "not both"),
        (TRIAL | {"redis": {"url": "redis://a"}}, "not both"),
        ({"redis": {"url": "redis://a", "existingSecret": "s", "urlKey": "url"}}, "URL once"),
        ({"redis": {"url": "redis://:hunter2@a"}}, "stored in a ConfigMap"),
        ({"settings": {"redis": {"url": "redis://a", "password": "hunter2"}}}, "in a ConfigMap"),
        ({"redisProxy": {"url": "redis://:hunter2@a"}}, "stored in a ConfigMap"),
        (ALONE | {"redisProxy": {"existingSecret": "s"}}, "needs the application's Redis"),
        (PROXY | {"settings": {"namespaces": {"a": {}}}}, "cannot invalidate each other"),
        (PROXY | {"redis": {"existingSecret": "redis"}}, "cannot invalidate each other"),
        (PROXY | {"redis": {"url": "redis://localhost/1"}}, "in this pod that `redis` names"),
        ({"redisProxy": {"url": "redis://[::1]:6379"}}, "in this pod that `redis_proxy` names"),
        (proxy_with(listen=["127.0.0.1:7420"]), "collides with settings.listen"),
        (proxy_with(listen=["[${POD_IP}]:6379"]), "the application is given it"),
        (proxy_with(max_connections="${MOST}"), "and no variable"),
        (ALONE | {"settings": {"l1": {"max_byte": "1Gi"}}}, "max_byte"),
        (ALONE | {"settings": {"l1": {"max_bytes": "${SIZE}"}}}, "and no variable"),
        (ALONE | {"settings": {"ops_listen": "127.0.0.1:7421"}}, "scrapes go to the pod's IP"),
        (ALONE | {"resources": {"limits": {"memory": "256Mi"}}}, "at least 400Mi"),
        (ALONE | {"env": [{"name": "PANNIER__L1__MAX_BYTES", "value": "9Gi"}]}, "not in `env`"),
        (ALONE | {"settings": {"allow_plaintext": True}}, "is for development"),
        (ALONE | {"settings": {"allow_plaintext": "${PLAIN}"}}, "is for development"),
        (ALONE | {"env": [{"name": "PANNIER__ALLOW_PLAINTEXT", "value": "1"}]}, "for development"),
        (ALONE | {"networkPolicy": {"enabled": True}}, "networkPolicy.appPorts"),
        (ALONE | {"injection": {"enabled": True}}, "1.34 or later"),
    ],
)
def test_rendering_fails_with_the_reason(values, complaint):
    result = run("helm", *template_arguments(kube="1.33"), stdin=yaml.safe_dump(values))
    assert result.returncode != 0
    assert complaint in result.stderr and "hunter2" not in result.stderr


def test_passwords_are_mounted_as_files_that_the_settings_name():
    origin = {"type": "postgres", "dsn": "postgresql://shop@db/shop", "query": "SELECT $1"}
    own = {"dsn": "postgresql://shop@other/shop", "password_file": "/own", "tables": {"a": "id"}}
    manifests = render(
        {
            "redis": {"url": "redis://redis", "existingSecret": "redis"},
            "postgres": {"existingSecret": "db", "passwordKey": "pass"},
            "settings": {"namespaces": {"prices": {"origin": origin, "outbox": own}, "bare": {}}},
        }
    )
    settings, pod = manifests.settings("cache-pannier"), manifests.pod("cache-pannier-test")
    volumes = {volume["name"]: volume.get("secret") for volume in pod["spec"]["volumes"]}
    files = {
        f"{mount['mountPath']}/{item['path']}": (secret["secretName"], item["key"])
        for mount in containers_of(pod)["pannier"]["volumeMounts"]
        if (secret := volumes[mount["name"]]) and "subPath" not in mount
        for item in secret["items"]
    }
    prices = settings["namespaces"]["prices"]
    assert files[settings["redis"]["password_file"]] == ("redis", "password")
    assert files[prices["origin"]["password_file"]] == ("db", "pass")
    assert prices["outbox"]["password_file"] == "/own"
