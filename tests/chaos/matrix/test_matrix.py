"""A seeded part of the matrix, with one fault at each site, and proof that the matrix can fail."""

import asyncio
from random import Random

import pytest

from tests.chaos import faults
from tests.chaos.matrix.cells import AFTER, BEFORE, places
from tests.chaos.matrix.rounds import FAULTS, Round, deliver_late

SEED = 1
DRAWN = {site: Random(f"{SEED} {site}").choice(some) for site, some in FAULTS.items()}


@pytest.mark.parametrize(("site", "fault"), DRAWN.items())
async def test_no_promise_is_broken(site, fault):
    played = await Round.play(site, fault)

    assert not played.violations, "\n".join(map(str, played.violations[:5]))
    expected = {place for place in places() if place.timing in (BEFORE, AFTER)}
    assert expected <= {cell.place for cell in played.cells}


@pytest.mark.parametrize(
    ("safeguard", "fault", "cells", "promise"),
    [
        ("epoch in a lease", faults.evict_the_log, "^load/tag/", "P2"),
        ("reading own entries", deliver_late, "^increment.*/nothing/", "P3"),
        ("ordering a batch", faults.flush_scripts, "^(increment|plain).*/(nothing|version)/", "P4"),
        ("provisional values", faults.restart_cleanly, "^default/nothing/", "P9"),
    ],
)
async def test_it_catches_a_sidecar_without(safeguard, fault, cells, promise):
    whole, broken = await asyncio.gather(
        Round.play("standalone", fault, only=cells),
        Round.play("standalone", fault, only=cells, without=safeguard),
    )

    assert not whole.violations, "\n".join(map(str, whole.violations[:5]))
    assert promise in {violation.promise for violation in broken.violations}
