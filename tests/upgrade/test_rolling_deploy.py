"""The history checker on a fleet that goes from 0.2.0 to this version, pod by pod."""

import pytest

from benchmarks.support.versions import WORKING_TREE, from_history
from tests.chaos import faults
from tests.chaos.trial import Trial


async def test_no_promise_is_broken_while_the_fleet_is_mixed(last_release):
    async with Trial.running("standalone", 1, versions=[last_release] * 4) as trial:
        # Pods a and b keep the released client. Pod c reads mostly from Redis.
        a, b, c, d = trial.pods
        await trial.replace([a, c], WORKING_TREE)
        await trial.play_round(None)
        await trial.play_round(faults.restart_from_snapshot)
        # One pod is rolled back, and the deploy then goes on to its end.
        await trial.replace([a], last_release)
        await trial.replace([b, d], WORKING_TREE)
        await trial.replace([a], WORKING_TREE)
        await trial.finish()

    assert not trial.violations, "\n".join(map(str, trial.violations[:5]))
    counts = trial.history.counts
    assert counts["purges"]
    assert counts["keys read with a token"]
    assert counts["keys read from a near cache"]
    assert all(counts[f"recorded in {workload.name}"] for workload in trial.workloads)


def test_a_commit_that_history_lacks_is_named():
    with pytest.raises(LookupError, match=r"0000000.*--unshallow"), from_history("0000000"):
        pass
