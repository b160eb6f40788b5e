"""`inspect` and `invalidate` take a key by the name that an adapter's application uses."""

import json

import pytest

from pannier.keys import shorten
from tests.api.test_atomics import put
from tests.cli.shell import call


@pytest.mark.parametrize(
    ("options", "name", "stored"),
    [
        (["--django"], "user:7", ":1:user:7"),
        (["--django-prefix", "shop:2"], "é" * 300, shorten("shop:2:" + "é" * 300)),
        (["--keyv", "app"], "k" * 300, "app:" + "k" * 300),
        (["--keyv", "app"], "k", "app::k"),
        (["--spring", "products"], "7", "products::7"),
        ([], "k" * 1511, shorten("k" * 1511)),
    ],
    ids=["django", "shortened", "long", "keyv 6", "spring", "too long"],
)
async def test_a_key_is_found_and_removed(world, options, name, stored):
    sidecar = await world.sidecar()
    await put(sidecar, stored, b"value")
    found = await call(sidecar, "inspect", "--json", *options, name)
    assert json.loads(found.stdout)["l1"]["value_bytes"] == 5
    assert (await call(sidecar, "invalidate", *options, name)).returncode == 0
    assert await sidecar.value(stored) is None
    assert b"by its key" in (await call(sidecar, "inspect", *options, name)).stdout


async def test_an_adapters_option_does_not_pass_for_a_narrower_all(world):
    sidecar = await world.sidecar()
    await put(sidecar, "other::7", b"value")
    refused = await call(sidecar, "invalidate", "--spring", "products", "--all")
    assert (refused.returncode, await sidecar.value("other::7")) == (2, b"value")


async def test_inspect_says_when_a_write_followed_a_miss_and_a_delete(world):
    sidecar = await world.sidecar()
    missed_at = (await sidecar.get("k")).missed_at
    await sidecar.invalidate("k")
    await sidecar.call("Set", key="k", record={}, authoritative=True, missed_at=missed_at)
    reasons = json.loads((await call(sidecar, "inspect", "--json", "k")).stdout)["reasons"]
    assert "deleted_since_miss" in [reason["cause"] for reason in reasons]
