"""`enabled: false` leaves no sidecar, and an application that works."""

import pytest
import yaml

from tests.deploy.kubelet import LocalPod
from tests.deploy.tools import APP_CHART, EVERYTHING, render, run, template_arguments, variables_of

OFF = {"enabled": False}
APPLICATION = """
import os, pannier, redis
links = pannier.Client().namespace("links")
links.invalidate("a")
own = redis.Redis.from_url(f"redis://{os.environ['PANNIER_REDIS_PROXY_ADDRESS']}/0")
print(links.get_or_load("a", lambda _: b"loaded"), own.get("own"))
"""


@pytest.mark.parametrize("kube", ["1.28", "1.36"])
def test_only_the_variable_is_left_and_no_redis_is_needed(kube):
    jobs = {"migrate": ["true"], "cronJobs": {"a": {"schedule": "@daily", "command": ["true"]}}}
    manifests = render(jobs | {"pannier": OFF | {"redis": None}}, chart=APP_CHART, kube=kube)
    assert {each["kind"] for each in manifests} == {"Deployment", "Service", "Job", "CronJob"}
    assert "pannier" not in str(manifests)
    for _, pod in manifests.pods():
        [application] = pod["spec"]["containers"]
        assert variables_of(application) == {"PANNIER_ADDRESS": "off"}


def test_the_fleets_chart_keeps_only_the_injection_of_the_variable():
    policy, _ = manifests = render(EVERYTHING | OFF)
    assert all("MutatingAdmissionPolicy" in each["kind"] for each in manifests)
    assert all('dyn("off")' in str(mutation) for mutation in policy["spec"]["mutations"])
    assert not render(OFF | {"devRedis": {"enabled": True}})


async def test_the_application_loads_for_itself_and_reaches_its_own_redis(world, redis):
    await redis.client.set("own", "direct")
    values = OFF | {"redisProxy": {"url": "redis://shop-redis/0"}}
    manifests = render(
        {"migrate": ["python", "-c", APPLICATION], "pannier": values}, chart=APP_CHART
    )
    hosts = {"shop-redis:6379": redis.address}
    pod = LocalPod(world, manifests, manifests.pod("cache-migrate"), hosts=hosts)
    assert await pod.finish("shop") == 0, pod.logs("shop")
    assert "b'loaded' b'direct'" in pod.logs("shop")


@pytest.mark.parametrize(
    ("proxy", "settings", "address"),
    [
        ({"url": "redis://shop@[fd00::7]:6380/2"}, {}, "[fd00::7]:6380"),
        ({"url": "rediss://a", "directAddress": "a:6380"}, {}, "a:6380"),
        ({"url": "rediss://a"}, {}, None),
        ({"url": "redis://${HOST}"}, {}, None),
        ({"existingSecret": "s", "urlKey": "url"}, {}, None),
        ({"url": "redis://a"}, {"sentinel": {"service": "main"}}, None),
        ({"url": "redis://a"}, {"listen": "unix:///run/pannier/redis.sock"}, None),
    ],
)
def test_the_address_of_redis_is_never_a_guess(proxy, settings, address):
    values = {"pannier": OFF | {"redisProxy": proxy, "settings": {"redis_proxy": settings or None}}}
    result = run("helm", *template_arguments(chart=APP_CHART), stdin=yaml.safe_dump(values))
    if address:
        assert f'value: "{address}"' in result.stdout
    else:
        assert result.returncode != 0 and "redisProxy.directAddress" in result.stderr
