from contextlib import closing

import pytest

from benchmarks.support.versions import RELEASES, from_history
from tests.clients.every_language.application import Application
from tests.clients.every_language.languages import LANGUAGES

# No copy or lease runs out during a test, so only the client's own conduct can end one.
LONG_REUSE = {"near_cache": {"max_reuse": 600}, "max_invalidation_delay": 600}
LONG_LEASES = {"lease_ttl": 600, "lease_takeover": 600, "negative_ttl": 600}


@pytest.fixture(scope="package", params=LANGUAGES)
def command(request):
    return request.param()


@pytest.fixture(scope="package")
def applications(command):
    with closing(Application(command)) as first, closing(Application(command)) as second:
        yield first, second


@pytest.fixture(scope="package")
def release_0_2():
    with from_history(RELEASES["0.2.0"]) as version:
        yield {"env": version.environment()}


@pytest.fixture
def app(applications):
    applications[0].log.clear()
    return applications[0]


@pytest.fixture
def other_app(applications):
    applications[1].log.clear()
    return applications[1]


@pytest.fixture
def socket(tmp_path):
    """An address as the chart gives it."""
    return f"unix://{tmp_path}/s"


@pytest.fixture
def start(world):
    """Starts a sidecar. One with its own process can be frozen or killed."""

    def start(redis=None, origin=None, namespace=None, *, own_process=False, **more):
        launch = world.sidecar_process if own_process else world.sidecar
        return launch(redis, origin, LONG_LEASES | (namespace or {}), **LONG_REUSE | more)

    return start


@pytest.fixture
async def pod(start, socket, app, other_app):
    """One sidecar on a unix socket, with both applications connected."""
    sidecar = await start(listen=[socket])
    await app.connect(sidecar)
    await other_app.connect(sidecar)
    return sidecar


@pytest.fixture
async def fleet(start, redis, app, other_app):
    """Two sidecars on TCP, each with one application."""
    sidecars = await start(redis), await start(redis)
    await app.connect(sidecars[0])
    await other_app.connect(sidecars[1])
    return sidecars
