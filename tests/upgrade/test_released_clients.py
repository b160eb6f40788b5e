"""The four clients of 0.2.0, built from git's history, against this version's sidecar.

They run those of every language's scenarios that need no later call or conduct.
"""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.clients.every_language import (
    conftest,
    test_calls,
    test_loading,
    test_near_cache,
    test_outages,
)
from tests.clients.every_language.application import Application, hold_near
from tests.support.sidecar import NAMESPACE

BUILD = "from tests.conformance import languages; print('', '', *languages.{}(), sep='\\n')"
LATER_FIELDS = {"shape", "traceparent", "min_versions", "as_of", "ttl_ms", "version"}
LATER_FIELDS |= {"authoritative", "exact_ttl"}
SCENARIOS = {
    test_calls: [
        "odd_keys_stay_apart",
        "an_empty_value_is_not_a_miss",
        "large_values_come_back_whole_even_if_one_reply_cannot_hold_them",
        "long_lists_are_split_to_fit_the_sidecars_limits",
        "an_origins_failure_is_unavailable_and_fails_only_its_keys",
    ],
    test_loading: [
        "a_stampede_across_the_fleet_causes_one_load",
        "a_slow_load_does_not_bring_an_invalidated_value_back",
        "not_found_is_cached_until_one_of_its_tags_is_invalidated",
        "a_loader_that_ends_early_passes_its_lease_on",
    ],
    test_near_cache: [
        "a_write_by_another_process_on_the_pod_is_read_at_once",
        "each_kind_of_invalidation_by_another_process_ends_a_copy",
        "a_purge_from_another_pod_ends_a_copy",
    ],
    test_outages: ["a_restart_fails_no_call_and_ends_every_copy"],
}
for module, names in SCENARIOS.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names})

app, other_app, socket = conftest.app, conftest.other_app, conftest.socket
start, pod, fleet = conftest.start, conftest.pod, conftest.fleet


class ReleasedApplication(Application):
    def send(self, **message):
        super().send(**{name: message[name] for name in message.keys() - LATER_FIELDS})

    def _on_things(self, op, result_of, **fields):
        # Its driver does not say whether a Set was applied.
        return self._call(op, bool if op == "set" else result_of, namespace=NAMESPACE, **fields)


@pytest.fixture(scope="module", params=["python", "node", "java", "go"])
def applications(request, last_release):
    env = last_release.environment()
    build = [sys.executable, "-c", BUILD.format(request.param)]
    output = subprocess.check_output(build, cwd=last_release.tree, env=env, text=True)
    command = output.rpartition("\n\n")[2].splitlines()
    assert str(last_release.tree) in output
    command = ["env", f"PYTHONPATH={env['PYTHONPATH']}", *command]
    with (
        closing(ReleasedApplication(command)) as first,
        closing(ReleasedApplication(command)) as second,
    ):
        yield first, second


async def test_a_near_cache_outlasts_a_kill_and_a_stop(start, origin, socket, app):
    async def follows(sidecar, value):
        origin.put("a", value)
        await sidecar.invalidate("a")
        assert await app.get("a") == value
        assert await hold_near(app, sidecar, "a") == value

    sidecar = await start(None, origin, own_process=True, listen=[socket])
    await app.connect(sidecar)
    await follows(sidecar, b"first")
    await follows(sidecar, b"second")
    sidecar.kill()
    await follows(sidecar := await start(None, origin, listen=[socket]), b"after a kill")
    await sidecar.stop()
    await follows(await start(None, origin, listen=[socket]), b"after a stop")
