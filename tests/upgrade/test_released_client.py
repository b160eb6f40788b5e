"""The client of 0.1.0 against this version's sidecar. Its cases are in released_application.py."""

import asyncio
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.support.versions import from_history
from tests.clients.every_language import python_driver
from tests.clients.every_language.application import Application, hold_near
from tests.clients.python.support import LONG_REUSE
from tests.upgrade import released_application

MAPS_THE_STAMP_FILE = "ea579b6"
"""The commit of 0.2.0."""


@pytest.mark.parametrize("case", released_application.CASES)
async def test_with_the_released_client(world, redis, release, tmp_path_factory, case):
    # Every record of a namespace with `tags` is tagged, so only one case has that setting.
    namespace = {"key": "{id}", "tags": ["thing:{id}"]} if "settings" in case else {}
    folder = tmp_path_factory.mktemp("pods")
    pods = [
        await world.sidecar(
            redis, None, namespace, listen=[f"unix://{folder}/{name}"], max_invalidation_delay=1
        )
        for name in "ab"
    ]
    application = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", released_application.__file__, case),
        *(pod.address for pod in pods),
        env=release.environment(),
        stdout=asyncio.subprocess.PIPE,
    )
    client_file, _ = await application.communicate()

    assert application.returncode == 0
    assert Path(client_file.decode()).is_relative_to(release.tree)


async def test_a_client_that_maps_the_stamp_file_keeps_its_near_cache(world, origin):
    settings = {"origin": origin, "listen": [f"unix://{world.folder}/s"], **LONG_REUSE}
    version = world.enter_context(from_history(MAPS_THE_STAMP_FILE))
    path = f"PYTHONPATH={version.environment()['PYTHONPATH']}"
    command = ["env", path, sys.executable, "-P", python_driver.__file__]
    app = world.enter_context(closing(Application(command)))

    async def follows(sidecar, value):
        origin.put("a", value)
        await sidecar.invalidate("a")
        assert await app.get("a") == value
        assert await hold_near(app, sidecar, "a") == value

    sidecar = await world.sidecar_process(**settings)
    await app.connect(sidecar)
    await follows(sidecar, b"first")
    await follows(sidecar, b"second")
    sidecar.kill()
    await follows(sidecar := await world.sidecar(**settings), b"after a kill")
    await sidecar.stop()
    await follows(await world.sidecar(**settings), b"after a stop")
