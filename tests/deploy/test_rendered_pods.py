import copy

import aiohttp
import pytest
import yaml

import pannier
from pannier_sidecar.config.load import load_settings
from pannier_sidecar.config.settings import Settings
from tests.deploy.kubelet import LocalPod
from tests.deploy.tools import APP_CHART, EVERYTHING, ROOT, render
from tests.support.resp import Connection, string
from tests.support.sidecar import SidecarProcess
from tests.support.waiting import eventually, free_port

SECRETS = {"redis": {"user": "fleet", "password": "p@ss/w:rd${X}"}, "origin": {"token": "token"}}


@pytest.fixture
async def guarded_redis(redis):
    await redis.client.execute_command(
        "ACL", "SETUSER", "fleet", "on", f">{SECRETS['redis']['password']}", "~*", "&*", "+@all"
    )
    await redis.client.execute_command("ACL", "SETUSER", "default", "off")
    return redis


def pod_of_everything(world, name, redis, secrets=SECRETS):
    manifests = render(EVERYTHING)
    hosts = {"redis.test:6379": redis.address}
    return LocalPod(world, manifests, manifests.pod(name), secrets=secrets, hosts=hosts)


async def test_an_apps_sidecar_starts_with_redis_down_serves_and_follows_its_config_map(
    world, origin
):
    manifests = render({}, chart=APP_CHART, kube="1.29")
    pod = LocalPod(
        world,
        manifests,
        manifests.pod("cache"),
        secrets={"redis": {"url": f"redis://127.0.0.1:{free_port()}"}},
        hosts={"http://127.0.0.1:8080/links": f"{origin.url}/values"},
    )
    sidecar = await pod.start("pannier")
    assert await pod.passes("pannier", "livenessProbe")
    origin.put("a", b"1")
    async with pannier.AsyncClient(pod.environment("shop")["PANNIER_ADDRESS"]) as cache:
        assert await cache.namespace("links").get("a", timeout=30) == b"1"

        data = manifests.one("ConfigMap")["data"]
        data["pannier.yaml"] = data["pannier.yaml"].replace("  links:", "  renamed:")
        pod.update_config_maps(manifests)
        await eventually(lambda: "reloaded" in pod.logs("pannier"))
        assert await cache.namespace("renamed").get("a", timeout=30) == b"1"
    assert not any("subPath" in mount for mount in pod.containers["pannier"]["volumeMounts"])

    sidecar.terminate()
    await eventually(lambda: sidecar.poll() is not None)
    assert sidecar.returncode == 0


async def test_the_daemon_reads_the_settings_as_they_were_meant(world, redis):
    pod = pod_of_everything(world, "cache-pannier-test", redis)
    file = ROOT / pod.containers["pannier"]["command"][-1]
    variables = pod.environment("pannier")
    del variables["PANNIER__L1__MAX_BYTES"]
    settings = load_settings(file, variables)
    assert (settings.l1.max_bytes, settings.l1.max_entries) == (2**30, 20_000_000)
    assert settings.redis.password_file.read_text() == SECRETS["redis"]["password"]
    assert list(settings.namespaces) == ["links", "no"]
    links = settings.namespaces["links"]
    assert (links.ttl, links.schema_version) == (3600, "2")
    for address in ("10.1.2.3", "fd00::7"):
        variables["POD_IP"] = address
        assert load_settings(file, variables).ops_listen.startswith(f"[{address}]:")


async def test_the_examples_replicas_share_loads_and_invalidations(world, guarded_redis):
    pods = [pod_of_everything(world, "cache-pannier-example", guarded_redis) for _ in range(2)]
    for pod in pods:
        await pod.start("pannier")
        await pod.start("app", "readinessProbe")

    async def call(method, pod):
        async with aiohttp.request(method, pod.localize("http://127.0.0.1:8080/hello")) as reply:
            assert reply.ok, pod.logs("app")
            return await reply.text()

    first = await call("GET", pods[0])
    assert first.startswith("hello") and await call("GET", pods[1]) == first
    await call("DELETE", pods[0])
    assert await call("GET", pods[1]) != first


@pytest.mark.parametrize("fault", [None, "password", "settings"])
async def test_helm_test_passes_only_with_a_working_redis_and_settings(world, guarded_redis, fault):
    secrets = copy.deepcopy(SECRETS)
    if fault == "password":
        secrets["redis"]["password"] = "wrong"
    if fault == "settings":
        secrets["origin"]["token"] = "two\nlines"
    pod = pod_of_everything(world, "cache-pannier-test", guarded_redis, secrets)
    test = pod.launch("pannier")
    await eventually(lambda: test.poll() is not None, within=90)
    logs = pod.logs("pannier")
    assert (test.returncode == 0) == (fault is None), logs
    assert ("settings are right" in logs) == (fault != "settings")
    assert SECRETS["redis"]["password"] not in logs


def proxied(redis):
    secret = {"existingSecret": "redis", "usernameKey": "user"}
    return {"redisProxy": {"url": f"redis://{redis.address}", **secret}}


async def is_from_l1(client, redis, key, value):
    before = await redis.calls("get")
    assert await client.call("GET", key) == value
    return await redis.calls("get") == before


async def test_an_apps_redis_proxy_measures_and_then_caches_with_no_restart(world, guarded_redis):
    def manifests_with(**settings):
        no_fleet = {"redis": {"existingSecret": "", "urlKey": ""}}
        values = proxied(guarded_redis) | no_fleet
        values["settings"] = {"namespaces": None, "redis_proxy": settings}
        return render({"pannier": values}, chart=APP_CHART)

    manifests = manifests_with()
    assert "redis" not in manifests.settings(manifests.one("ConfigMap")["metadata"]["name"])
    pod = LocalPod(world, manifests, manifests.pod("cache"), secrets=SECRETS)
    await pod.start("pannier")
    address = pod.environment("shop")["PANNIER_REDIS_PROXY_ADDRESS"]
    async with await Connection.open(address) as client:
        assert (await client.call("GET", "a:1")).startswith(b"-NOAUTH")
        await client.pipeline(("AUTH", *SECRETS["redis"].values()), ("SET", "a:1", "x"))
        for _ in range(2):
            assert not await is_from_l1(client, guarded_redis, "a:1", string("x"))
        pod.update_config_maps(manifests_with(cache=["a:"]))
        await eventually(lambda: is_from_l1(client, guarded_redis, "a:1", string("x")))


def test_the_redis_proxy_finds_its_certificate_in_a_secret(world):
    items = [{"key": "ca", "path": "ca.crt"}]
    manifests = render(
        {
            "redisProxy": {"url": "rediss://shop-redis"},
            "settings": {"redis_proxy": {"tls": {"ca_file": "/etc/redis-tls/ca.crt"}}},
            "volumes": [{"name": "tls", "secret": {"secretName": "tls", "items": items}}],
            "volumeMounts": [{"name": "tls", "mountPath": "/etc/redis-tls"}],
        }
    )
    test = manifests.pod("cache-pannier-test")
    pod = LocalPod(world, manifests, test, secrets={"tls": {"ca": "a certificate"}})
    file = ROOT / pod.containers["pannier"]["command"][-1]
    settings = load_settings(file, pod.environment("pannier"))
    assert settings.redis_proxy.tls.ca_file.read_text() == "a certificate"


@pytest.mark.parametrize("is_right", [True, False])
async def test_helm_test_tries_the_redis_proxys_login(world, guarded_redis, is_right):
    secrets = SECRETS if is_right else {"redis": {"user": "fleet", "password": "wrong"}}
    manifests = render(proxied(guarded_redis))
    pod = LocalPod(world, manifests, manifests.pod("cache-pannier-test"), secrets=secrets)
    test = pod.launch("pannier")
    await eventually(lambda: test.poll() is not None, within=90)
    logs = pod.logs("pannier")
    assert (test.returncode == 0) == is_right == ("WRONGPASS" not in logs), logs


async def test_the_compose_files_sidecars_serve_the_host_and_form_a_fleet(world, redis, origin):
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    published = [port for service in services.values() for port in service.get("ports", ())]
    assert all(port.startswith("127.0.0.1:") for port in published)
    sidecars, ports = [], []
    for name in ("sidecar-a", "sidecar-b"):
        service = services[name]
        source, target, _ = service["volumes"][0].split(":")
        variables = {"REDIS_URL": redis.url, "ORIGIN_URL": f"{origin.url}/values"}
        assert variables.keys() == service["environment"].keys()
        file = ROOT / service["command"][-1].replace(target, source)
        assert load_settings(file, variables).listen == ["0.0.0.0:7420"]
        settings = yaml.safe_load(file.read_text())
        settings |= {"listen": "127.0.0.1:0", "ops_listen": "127.0.0.1:0"}
        ports.append(free_port())
        settings["redis_proxy"]["listen"] = f"127.0.0.1:{ports[-1]}"
        sidecars.append(await SidecarProcess().start(settings, world.folder, env=variables))
        world.push_async_callback(sidecars[-1].stop)
        await sidecars[-1].joined()

    assert f"{Settings().listen[0]}:7420" in services["sidecar-a"]["ports"]
    async with pannier.AsyncClient(sidecars[0].address) as host:
        assert await host.namespace("default").get_or_load("a", lambda _: b"1") == b"1"
    await sidecars[1].serves("a", b"1", namespace="default")
    for value in (b"hello", b"goodbye"):
        origin.put("greeting", value)
        await sidecars[0].invalidate("greeting", namespace="files", wait_for_fleet=True)
        assert [await each.value("greeting", namespace="files") for each in sidecars] == [value] * 2
    assert origin.loads["greeting"] == 2

    assert services["app"]["network_mode"] == "service:sidecar-a"
    key = services["app"]["command"][-1]
    await redis.client.set(key, "79")
    async with await Connection.open(ports[0]) as client:
        await eventually(lambda: is_from_l1(client, redis, key, string("79")))
