"""One holder for each role."""

import time

import pytest

from pannier_sidecar.workers.election import Election

KEY = "pannier:{pannier}:job"
TERM, GRACE = 60, 600


@pytest.fixture
def candidate(world, redis):
    async def start(grace=0):
        sidecar = await world.sidecar(redis)
        return Election(sidecar.daemon.redis, "job", TERM, grace)

    return start


async def test_a_role_has_one_holder_until_it_resigns(candidate, redis):
    a, b = await candidate(), await candidate()
    assert await a.hold() == await a.hold() == 0
    await b.resign()
    assert 0 < await b.hold() <= TERM
    assert await redis.client.pttl(KEY) > 0

    await a.resign()
    assert await b.hold() == 0


async def test_a_successor_that_can_resume_goes_first(candidate):
    a, b = await candidate(GRACE), await candidate(GRACE)
    assert await a.stand() == (0, False)
    assert await a.stand("first") == (0, True)
    assert 0 < (await b.stand(resumable=["first"])).wait <= TERM

    await a.stand("second", is_resigning=True)
    assert TERM < (await b.stand(resumable=["first"])).wait <= GRACE
    assert await b.stand(resumable=["first", "second"]) == (0, True)


async def test_a_holder_is_respected_until_its_term_has_passed(candidate, redis):
    plain, resuming = await candidate(), await candidate(GRACE)
    await redis.client.set(KEY, "other-pod", ex=TERM)
    assert await plain.hold() > 0

    await redis.client.set(KEY, f"other-pod beat {int(time.time() * 1000)}")
    assert (await resuming.stand(resumable=["beat"])).wait > 0
    await redis.client.set(KEY, f"other-pod beat {int((time.time() - TERM - 1) * 1000)}")
    assert await resuming.stand(resumable=["beat"]) == (0, True)
    assert (await redis.client.get(KEY)).split()[1] == b"beat"
