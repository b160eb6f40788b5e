"""Too long for `make test`. Run it with: pytest -s tests/long/twenty_failovers.py"""

import pytest

from tests.topologies.test_originals import deploy_without_origin, planned_failovers


@pytest.mark.timeout(900)
@pytest.mark.parametrize("place", ["sentinel", "cluster-log"])
async def test_twenty_planned_failovers_under_writes_empty_nothing(deploy, place):
    fleet, _ = await deploy_without_origin(deploy, place)
    counts = await planned_failovers(fleet, 20)
    assert counts
    print(f"\n{place}: 20 failovers under {counts:,} counts, with nothing emptied")
