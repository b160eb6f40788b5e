"""Django's own tests of a cache backend, from the source of the version that is installed."""

import asyncio
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import django
import pytest

from tests.support.resp import start_proxy

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build"


@pytest.fixture
def djangos_tests():
    folder = BUILD / f"django-{django.__version__}-tests"
    if not folder.exists():
        BUILD.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            pip = (
                f"-m pip download --quiet --no-deps --no-binary django django=={django.__version__}"
            )
            subprocess.run([sys.executable, *pip.split(), "--dest", scratch], check=True)
            (cache := Path(scratch, "tests", "cache")).mkdir(parents=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as source:
                for member in source:
                    if Path(member.name).parts[1:-1] == ("tests", "cache"):
                        (cache / Path(member.name).name).write_bytes(
                            source.extractfile(member).read()
                        )
            cache.parent.rename(folder)
    return folder


async def test_base_cache_tests_pass_on_default_settings(world, djangos_tests):
    """The three runs go at once, since they mostly sleep."""

    async def run(backend, redis):
        sidecar = await world.sidecar_process(redis, namespaces={"default": {}})
        done = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, HERE / "contract.py", djangos_tests, backend],
            env=os.environ | {"PANNIER_ADDRESS": sidecar.address},
            capture_output=True,
            text=True,
        )
        return done.returncode and f"{backend}, Redis at {redis and redis.address}:\n{done.stderr}"

    failures = await asyncio.gather(
        run("pannier.django.PannierCache", await world.redis()),
        run("pannier.django.PannierCache", None),
        run("__main__.AsyncOnly", await world.redis()),
    )
    assert not any(failures), "\n".join(filter(None, failures))


async def test_djangos_own_redis_cache_passes_them_through_the_proxy(world, redis, djangos_tests):
    sidecar = await start_proxy(world, redis)
    backend = "django.core.cache.backends.redis.RedisCache"
    command = [sys.executable, HERE / "contract.py", djangos_tests, backend, sidecar.proxy_url]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # A read that passes through is a GET in Redis, and so is each key of a fill.
    assert 0 < await redis.calls("get") < await sidecar.metric("cache_proxy_read_total")
    assert await sidecar.metric("cache_proxy_hit_ratio") > 0
