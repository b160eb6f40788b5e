from tests.long.write_behind_soak import Soak


async def test_no_acknowledged_write_is_lost_to_kills_and_outages(world):
    # Long enough that writes also meet deliveries while the origin is up.
    result = await Soak(world, writes=12_000, faults=2, seed=1).run()
    assert (result["acknowledged"], result["kills"], result["outages"]) == (12_000, 2, 2)
    assert (result["wrong_keys"], result["dead_letters"]) == (0, 0)
