"""A seeded part of the matrix: one fault at each site, against every cell."""

from random import Random

import pytest

from tests.chaos.matrix.cells import AFTER, BEFORE, places
from tests.chaos.matrix.rounds import FAULTS, Round

SEED = 1
DRAWN = {site: Random(f"{SEED} {site}").choice(faults) for site, faults in FAULTS.items()}


@pytest.mark.parametrize(("site", "fault"), DRAWN.items())
async def test_no_promise_is_broken(site, fault):
    played = await Round.play(site, fault)

    assert not played.violations, "\n".join(map(str, played.violations[:5]))
    expected = {place for place in places() if place.timing in (BEFORE, AFTER)}
    assert expected <= {cell.place for cell in played.cells}
