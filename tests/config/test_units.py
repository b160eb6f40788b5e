import re

import pytest
from pydantic import TypeAdapter, ValidationError

from pannier_sidecar.config.fields import (
    ApiAddresses,
    Duration,
    PositiveDuration,
    Size,
    split_host_port,
)


@pytest.mark.parametrize(
    ("kind", "written", "meant"),
    [
        (Duration, 90, 90),
        (Duration, "90", 90),
        (Duration, "0s", 0),
        (Duration, "1h30m", 5400),
        (Duration, "1h 30m", 5400),
        (Duration, "1m500ms", 60.5),
        (Duration, "1.5d", 129_600),
        (Duration, 1e-05, 1e-05),
        (Size, "256MiB", 256 * 2**20),
        (Size, "256Mi", 256 * 2**20),
        (Size, "256MB", 256 * 10**6),
        (Size, "1.5 GiB", 3 * 2**29),
        (Size, "64kb", 64_000),
        (Size, "2.68435456e+08", 2**28),
        (Size, 512, 512),
    ],
)
def test_units_mean_what_people_write(kind, written, meant):
    adapter = TypeAdapter(kind)
    assert adapter.validate_python(written) == meant
    assert re.match(adapter.json_schema()["anyOf"][1]["pattern"], str(written))


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        *((Duration, text) for text in ("", -1, "1:30", "1h30", "5M", True, "inf", "nan", "9e99")),
        *((PositiveDuration, text) for text in (0, "0s", "1us")),
        *((Size, text) for text in (0, "0.1", "-1Mi", "1,5GB", "MiB", True, "1e99", None)),
    ],
)
def test_nonsense_is_refused(kind, written):
    with pytest.raises(ValidationError, match="must be"):
        TypeAdapter(kind).validate_python(written)


@pytest.mark.parametrize("address", ["127.0.0.1:0", "localhost:1", "[::1]:7420", "unix:///a/b"])
def test_the_api_takes_local_addresses(address):
    assert TypeAdapter(ApiAddresses).validate_python(address) == [address]


@pytest.mark.parametrize(
    "addresses",
    [
        *("0.0.0.0:1", "[::]:1", ":1", "127.0.0.1.example:1", "127.0.0.1", "127.0.0.1:65536"),
        *("unix://relative", "unix:///" + "a" * 107, [], ["127.0.0.1:1", "127.0.0.1:1"]),
    ],
)
def test_the_api_takes_no_other_address(addresses):
    with pytest.raises(ValidationError):
        TypeAdapter(ApiAddresses).validate_python(addresses)


def test_an_ipv6_host_loses_its_brackets():
    assert split_host_port("[::1]:80") == ("::1", 80)
