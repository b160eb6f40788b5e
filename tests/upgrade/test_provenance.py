"""In a mixed fleet, each version reads the other's values, and `inspect` invents no writer."""

from pannier.v1.cache_pb2 import CacheRecord
from tests.cli.shell import call


async def test_a_value_of_the_last_release_has_a_time_and_no_writer(world, redis, last_release):
    old = await world.sidecar_process(redis, launch={"env": last_release.environment()})
    new = await world.sidecar(redis)
    for key, writer, reader in (("theirs", old, new), ("ours", new, old)):
        reply = await writer.call("Set", key=key, record=CacheRecord(value=b"1"))
        # Without the token, the Set's own log entry could come later and drop the copy.
        assert await reader.value(key, consistency_token=reply.consistency_token) == b"1"
    text = (await call(new, "inspect", "theirs")).stdout.decode()
    assert text.count(" UTC\n         by an unknown call, on an unknown pod") == 2

    # The old sidecar cannot look for keys, which costs only that part of the answer.
    absent = await call(old, "inspect", "absent")
    assert absent.returncode == 1
    assert b"could not look for keys" in absent.stderr
    assert b"stored " in (await call(old, "inspect", "ours")).stdout
