import gc

import pytest
import uvloop

from pannier import link
from tests.support.waiting import releasing_ports
from tests.support.world import World

pytest_plugins = ["tests.support.tracing"]

# These share the folders in which Go, Node and Java are built.
BUILDING = {"benchmarks", "clients", "every_language", "examples", "packaging"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps a file on one worker, so that its servers are started once."""
    for item in items:
        folder = item.path.parent.name
        group = "building" if folder in BUILDING else f"{folder}/{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        if folder == "api":
            item.add_marker(pytest.mark.both_builds)


def pytest_collection_finish():
    """Keeps the modules and tests out of garbage collections, which would pause a test's daemon."""
    gc.collect()
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def released_ports():
    """Fixtures of a wider scope are set up before this one, so they keep their ports."""
    with releasing_ports():
        yield


@pytest.fixture(autouse=True)
def no_kept_invalidations():
    """What one test's clients kept must not reach a later test's sidecar on the same port."""
    yield
    for resender in link._resenders.values():
        for entries in resender.backlog.due(with_held=True):
            resender.backlog.settle(entries)


@pytest.fixture
async def world(tmp_path):
    async with World(tmp_path) as world:
        yield world


@pytest.fixture
async def redis(world):
    return await world.redis()


@pytest.fixture
async def origin(world):
    return await world.origin()


@pytest.fixture(params=["alone", "with-redis"])
async def maybe_redis(request, world):
    """For behaviour that is the same with no Redis."""
    return await world.redis() if request.param == "with-redis" else None
