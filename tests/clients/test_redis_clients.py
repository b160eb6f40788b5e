"""Other languages' Redis clients, through the Redis proxy with every key cached.

Each has a program that plays the same scenario, and prints what it sees. Its arguments are the
proxy's port, Redis's own port for another pod's client, and the version of the protocol.
"""

import asyncio
import subprocess

import pytest

from tests.support import go
from tests.support.java import java_command
from tests.support.resp import start_proxy

SEEN = """\
protocol: {protocol}
100 rounds of GET and MGET: old old absent, with 2 GETs in Redis
another pod's write: new
pipeline: 1 2 2
transaction: 3 3, then 3
transaction after another pod's write: aborted, then 10
script: 11, then 11
message: hello
blocking pop: job, after a read of new
100 rounds of GET and MGET: new new absent, with 0 GETs in Redis
"""


def ioredis():
    subprocess.run([go.ROOT / "scripts/build_node_client.sh"], check=True)
    return ["node", go.ROOT / "client/node/test/ioredis-scenario.js"]


def go_redis():
    return [go.build("tests/clients/go_redis")]


def lettuce():
    return java_command("io.pannier.proxy.LettuceScenario")


@pytest.fixture(scope="module", params=[ioredis, go_redis, lettuce])
def program(request):
    return request.param()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("protocol", [2, 3])
async def test_it_works_as_on_redis_and_reads_from_l1(program, world, redis, protocol):
    sidecar = await start_proxy(world, redis)
    command = [*program, *map(str, (sidecar.proxy_port, redis.port, protocol))]
    run = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=40
    )
    assert (run.stdout, run.returncode) == (SEEN.format(protocol=protocol), 0), run.stderr
