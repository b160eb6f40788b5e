"""A short run on each topology, and proof that the checker can fail."""

import pytest

from tests.chaos import atomics, faults, workloads
from tests.chaos.trial import Trial

SHORT_RUNS = {
    "standalone": [faults.restart_from_snapshot, faults.flush],
    "sentinel": [faults.fail_over_to_a_lagging_replica],
    "cluster": [faults.fail_over_to_a_lagging_replica, faults.migrate_slots],
}
MOST_ROUNDS = 20


@pytest.mark.parametrize("kind", SHORT_RUNS)
async def test_no_promise_is_broken(kind):
    async with Trial.running(kind, seed=1) as trial:
        for fault in [*SHORT_RUNS[kind], None]:
            await trial.play_round(fault)
        if kind == "standalone":
            await trial.restart_under_a_client(then_reads=False)
            await trial.restart_under_a_client(then_reads=True)
        await trial.finish()

    assert not trial.violations, "\n".join(map(str, trial.violations[:5]))
    counts = trial.history.counts
    assert counts["keys read from a near cache"]
    assert counts["loads that found nothing"]
    assert counts["loads held across a round"]
    assert counts["originals read"]
    assert counts["Sets applied as of a miss"]
    assert all(counts[f"recorded in {workload.name}"] for workload in trial.workloads)


@pytest.mark.parametrize(
    ("safeguard", "fault", "promise"),
    [
        ("lease check", faults.delay, "P2"),
        ("flight revocation", faults.delay, "P2"),
        ("trust check", faults.silence, "P3"),
        ("mark check", faults.step_clock, "P8"),
    ],
)
async def test_it_catches_a_sidecar_without_its(safeguard, fault, promise):
    only = [atomics.Atomics if promise == "P8" else workloads.ReadThrough]
    async with Trial.running("standalone", 1, kinds=only, without=safeguard, near=False) as trial:
        for _ in range(MOST_ROUNDS):
            await trial.play_round(None, [fault])
            if promise in (broken := {violation.promise for violation in trial.violations}):
                break

    assert promise in broken
