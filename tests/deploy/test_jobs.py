"""The sidecar of a Job, from its manifest to its last words."""

import asyncio
import json

import pytest
import yaml

import pannier
from pannier_sidecar.config.fields import parse_size
from tests.deploy.kubelet import LocalPod
from tests.deploy.tools import (
    APP_CHART,
    EVERYTHING,
    containers_of,
    render,
    run,
    template_arguments,
    variables_of,
)
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually
from tests.write_behind.support import DURABLE, behind, drained, put, queue_key

# It goes on when Redis is away, as a framework's adapter does.
REPRICE = f"""
import pannier
try:
    pannier.Client().namespace("{NAMESPACE}").invalidate("boots")
except pannier.Unavailable as error:
    print(error)
"""


def values_with(**more):
    command = ["python", "-c", REPRICE]
    return {
        "migrate": command,
        "cronJobs": {"nightly": {"schedule": "@daily", "command": command}},
        "pannier": {"settings": {"namespaces": {"links": None, NAMESPACE: {"ttl": "1h"}}}} | more,
    }


def hook_pod(world, url, **more):
    """As at `pre-install`: nothing else of the release exists."""
    pod = render(values_with(**more), chart=APP_CHART).pod("cache-migrate")
    return LocalPod(world, [], pod, secrets={"redis": {"url": url}})


def logged(pod, event):
    lines = pod.logs("pannier").split("\n")[:-1]
    return next((json.loads(line) for line in lines if event in line), None)


@pytest.mark.parametrize("name", ["cache-migrate", "cache-nightly"])
def test_a_jobs_sidecar_is_small_and_needs_nothing_of_the_release(name):
    manifests = render(values_with(), chart=APP_CHART)
    pod = manifests.pod(name)
    [sidecar] = pod["spec"]["initContainers"]
    variables = variables_of(sidecar)
    assert sidecar["restartPolicy"] == "Always"
    assert int(variables["PANNIER__L1__MAX_BYTES"]) == parse_size("1MiB")
    assert sidecar["resources"] == {
        "requests": {"cpu": "50m", "memory": "96Mi"},
        "limits": {"memory": "210Mi"},
    }
    assert pod["spec"]["terminationGracePeriodSeconds"] > int(variables["PANNIER__SHUTDOWN_GRACE"])
    assert not any("configMap" in volume for volume in pod["spec"]["volumes"])
    assert "app" not in pod["metadata"]["labels"]

    own = yaml.safe_load(pod["metadata"]["annotations"]["pannier/settings"])
    assert own == manifests.settings("cache-shop-pannier") | {"l1": {"max_bytes": "1MiB"}}
    lasting = containers_of(manifests.pod("cache"))["pannier"]
    assert "PANNIER__JOB" not in variables_of(lasting)


def test_a_job_is_refused_where_its_sidecar_would_never_end():
    arguments = template_arguments(chart=APP_CHART, kube="1.28")
    result = run("helm", *arguments, stdin=yaml.safe_dump(values_with()))
    assert result.returncode != 0 and "1.29 or later" in result.stderr


@pytest.mark.parametrize(
    ("origin", "name"),
    [
        ({"headers": {"X-Api-Key": "hunter2"}}, "X-Api-Key"),
        ({"headers": {"Cookie": "id=hunter2"}}, "Cookie"),
        ({"url": "http://a/{key}?v=1&access_token=hunter2"}, "access_token"),
        ({"headers": {"X-Api-Key": "${KEY}", "Accept": "text/plain"}}, None),
        ({"url": "http://a/?token={key}&api_key=${KEY}"}, None),
    ],
)
def test_a_secret_stays_out_of_the_pods_annotations(origin, name):
    values = {"migrate": ["true"], "pannier": {"settings": {"namespaces": {"links": {}}}}}
    values["pannier"]["settings"]["namespaces"]["links"]["origin"] = origin
    result = run("helm", *template_arguments(chart=APP_CHART), stdin=yaml.safe_dump(values))
    assert (result.returncode != 0) == bool(name), result.stderr
    assert not name or f"`{name}` looks secret" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


def test_injection_has_a_sidecar_for_pods_that_end():
    mutations = render(EVERYTHING).one("MutatingAdmissionPolicy")["spec"]["mutations"]
    expressions = [mutation["jsonPatch"]["expression"] for mutation in mutations]
    [choice] = [each for each in expressions if "startupProbe" in each]
    ending, lasting = choice.split(': dyn({"args"')
    assert "PANNIER__JOB" in ending and "PANNIER__JOB" not in lasting


@pytest.mark.parametrize("away", ["from the start", "after the start"])
async def test_a_job_ends_only_once_its_invalidation_is_logged(world, redis, away):
    shop = await world.sidecar(redis)
    await shop.fill("boots", (await shop.get("boots", want_lease=True)).lease, b"80")
    route = await world.proxy(redis)
    pod = hook_pod(world, route.url)
    if away == "from the start":
        route.cut()
    sidecar = await pod.start("pannier")
    route.cut()
    assert await pod.finish("shop") == 0
    assert "being retried" in pod.logs("shop")

    stopping = asyncio.create_task(pod.stop(sidecar))
    waiting = await eventually(lambda: logged(pod, "waiting to log invalidations"))
    assert waiting["namespaces"] == {NAMESPACE: 1}
    attempts = len(route.connected_at)
    await eventually(lambda: len(route.connected_at) > attempts + 5 or stopping.done())
    assert not stopping.done() and await shop.value("boots") == b"80"

    route.restore()
    assert await stopping == 0
    await shop.serves("boots", None)


async def test_a_job_that_waits_in_vain_says_what_it_lost(world, redis):
    pod = hook_pod(world, redis.url, job={"waitSeconds": 1})
    sidecar = await pod.start("pannier")
    redis.kill()
    assert await pod.finish("shop") == 0
    assert await pod.stop(sidecar) == 4
    lost = logged(pod, "never reached Redis")
    assert (lost["level"], lost["namespaces"]) == ("error", {NAMESPACE: 1})


async def test_a_job_reads_values_that_its_l1_cannot_hold_and_has_no_need_to_wait(world, redis):
    pod = hook_pod(world, redis.url)
    sidecar, value = await pod.start("pannier"), b"x" * parse_size("1MiB")
    async with pannier.AsyncClient(pod.environment("shop")["PANNIER_ADDRESS"]) as cache:
        things = cache.namespace(NAMESPACE)
        assert await things.get_or_load("large", lambda _: value, timeout=30) == value
        await eventually(lambda: things.get("large"))
    redis.kill()
    assert await pod.stop(sidecar) == 0
    assert not logged(pod, "waiting to log")


async def test_a_jobs_sidecar_leaves_background_work_to_the_others(world, origin):
    redis = await world.redis(*DURABLE)
    namespace = behind() | {"channel": "changes"}
    job = await world.sidecar(redis, origin.settings(writable=True), namespace, job=True)
    assert await put(job, "boots", b"80")
    assert await redis.client.pubsub_numsub("changes") == [(b"changes", 0)]
    await job.stop()
    assert await redis.client.exists(queue_key("writes"))

    await world.sidecar(redis, origin.settings(writable=True), namespace)
    await drained(redis)
    assert origin.value("boots") == b"80"
