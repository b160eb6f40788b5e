"""What settings are made of: their base class, durations, sizes and addresses."""

import ipaddress
import os
import re
from decimal import Decimal
from typing import Annotated
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        # Most sections are only ever validated as a part of another, so need no validator.
        defer_build=True,
        frozen=True,
        use_attribute_docstrings=True,
        validate_default=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )


# Durations and sizes, as people write them.


_SECONDS = {"us": "0.000001", "ms": "0.001", "s": "1", "m": "60", "h": "3600", "d": "86400"}
_MAX_DAYS = 3650
_MAX_BYTES = 2**50

# JSON Schema shares these patterns, so they keep to what every dialect understands.
# Tools that pass numbers through floats write large ones with an exponent.
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_TERM = rf"({_NUMBER}) ?({'|'.join(_SECONDS)})"
_DURATION = rf"^(?:{_NUMBER}|(?:{_TERM} ?)+)$"
_SIZE = rf"^({_NUMBER}) ?(?:([kKmMgGtT])([iI])?)?[bB]?$"


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `250ms` or `1h30m`."""
    text = str(value).strip()
    if not re.match(_DURATION, text):
        raise ValueError(
            "must be a duration such as 90 (seconds), 250ms or 1h30m, and not negative; "
            f"the units are {', '.join(_SECONDS)}"
        )
    terms = re.findall(_TERM, text) or [(text, "s")]
    seconds = sum(Decimal(number) * Decimal(_SECONDS[unit]) for number, unit in terms)
    if seconds > _MAX_DAYS * 86400:
        raise ValueError(f"must be at most {_MAX_DAYS}d")
    return float(seconds)


def parse_size(value: object) -> int:
    """Bytes, from `1048576`, `256MiB`, `256Mi` or `256MB`."""
    match = re.match(_SIZE, str(value).strip())
    if not match:
        raise ValueError(
            "must be a size such as 1048576 (bytes), 256MiB or 256Mi (powers of 1024), "
            "or 256MB (powers of 1000)"
        )
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if not 0 < size <= _MAX_BYTES:
        raise ValueError("must be between 1 byte and 1024TiB")
    return size


def _check_positive(seconds: float) -> float:
    if seconds < 0.001:
        raise ValueError("must be at least 1ms")
    return seconds


def _schema(unit: str, number: dict[str, object], pattern: str) -> WithJsonSchema:
    return WithJsonSchema(
        {"anyOf": [number, {"type": "string", "pattern": pattern}], "x-unit": unit}
    )


Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    _schema("duration", {"type": "number", "minimum": 0}, _DURATION),
]
PositiveDuration = Annotated[
    float,
    BeforeValidator(parse_duration),
    AfterValidator(_check_positive),
    _schema("duration", {"type": "number", "minimum": 0.001}, _DURATION),
]
Size = Annotated[
    int, BeforeValidator(parse_size), _schema("size", {"type": "integer", "minimum": 1}, _SIZE)
]


# Addresses to listen on and to connect to.


UNIX_SCHEME = "unix://"
# Linux's sun_path, less its terminator.
_MAX_SOCKET_PATH_BYTES = 107
_HOST_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+)):([0-9]{1,5})")


def split_host_port(address: str) -> tuple[str, int]:
    """The host, without an IPv6 address's brackets, and the port."""
    match = _HOST_PORT.fullmatch(address)
    if not match or int(match[3]) > 65535:
        raise ValueError(
            "must be host:port, such as 127.0.0.1:7420 or [::1]:7420, with a port up to 65535"
        )
    return match[1] or match[2], int(match[3])


def check_address(address: str) -> str:
    """Passes `host:port` and `unix:///path`."""
    if not address.startswith("unix:"):
        return _check_host_port(address)
    if not address.startswith(f"{UNIX_SCHEME}/") or address.endswith("/"):
        raise ValueError("must be unix:// and a socket's absolute path, such as unix:///run/a.sock")
    if len(os.fsencode(address.removeprefix(UNIX_SCHEME))) > _MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"a socket's path must be at most {_MAX_SOCKET_PATH_BYTES} bytes long")
    return address


def _check_host_port(address: str) -> str:
    split_host_port(address)
    return address


def check_url_text(url: str) -> None:
    """Refuses what Python's URL parser would silently drop or replace."""
    if "#" in url:
        raise ValueError("has a #, which would cut it short: in a password, write it as %23")
    if not url.isprintable():
        raise ValueError("has a line break or another invisible character")
    if "\N{REPLACEMENT CHARACTER}" in unquote(url):
        raise ValueError("has an escape that is not UTF-8: in a password, write % as %25")


def is_local(address: str) -> bool:
    """Whether only this machine, or this pod, can reach the address."""
    return address.startswith(UNIX_SCHEME) or is_loopback(split_host_port(address)[0])


def _check_guarded(address: str, info: ValidationInfo) -> str:
    """Refuses an address that others could reach unguarded.

    `info.data` holds the settings that come before `listen`.
    """
    tls, token, is_allowed = map((info.data or {}).get, ("tls", "token", "allow_plaintext"))
    if is_local(address) or is_allowed or (tls and (token or tls.client_ca_file)):
        return address
    raise ValueError(
        "must be a loopback address, such as 127.0.0.1:7420, or unix:///path; "
        "any other needs `tls` with `token` or `tls.client_ca_file`, "
        "or for development `allow_plaintext`"
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_distinct(addresses: list[str]) -> list[str]:
    fixed = [address for address in addresses if not address.endswith(":0")]
    if len(set(fixed)) < len(fixed):
        raise ValueError("must not name an address twice")
    return addresses


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


HostPort = Annotated[str, AfterValidator(_check_host_port)]
Address = Annotated[str, AfterValidator(check_address)]
Addresses = Annotated[
    list[Address],
    Field(min_length=1),
    BeforeValidator(_as_list, json_schema_input_type=list[str] | str),
    AfterValidator(_check_distinct),
]
ApiAddresses = Annotated[
    list[Annotated[Address, AfterValidator(_check_guarded)]],
    Field(min_length=1),
    BeforeValidator(_as_list, json_schema_input_type=list[str] | str),
    AfterValidator(_check_distinct),
]
