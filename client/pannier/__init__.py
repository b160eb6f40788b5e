"""The Python client of Pannier, a caching sidecar."""

from importlib import import_module
from typing import TYPE_CHECKING

from pannier import codecs
from pannier.client import Client, Namespace
from pannier.codecs import Codec
from pannier.errors import (
    CodecError,
    DeadlineExceeded,
    InvalidRequest,
    LimitExceeded,
    PannierError,
    PartialResult,
    Unavailable,
    Unreachable,
)
from pannier.values import FOREVER, Change, Progress, Receipt, Record, Reply, SetResult, Stats

if TYPE_CHECKING:
    from pannier.async_client import AsyncClient, AsyncNamespace
    from pannier.decorator import cached
else:
    # Imported on first use, so that a program pays for asyncio and hashing only if it needs them.
    _LAZY = {"AsyncClient": "async_client", "AsyncNamespace": "async_client", "cached": "decorator"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'pannier' has no attribute {name!r}")
        return getattr(import_module(f"pannier.{_LAZY[name]}"), name)


__all__ = [
    "FOREVER",
    "AsyncClient",
    "AsyncNamespace",
    "Change",
    "Client",
    "Codec",
    "CodecError",
    "DeadlineExceeded",
    "InvalidRequest",
    "LimitExceeded",
    "Namespace",
    "PannierError",
    "PartialResult",
    "Progress",
    "Receipt",
    "Record",
    "Reply",
    "SetResult",
    "Stats",
    "Unavailable",
    "Unreachable",
    "cached",
    "codecs",
]
