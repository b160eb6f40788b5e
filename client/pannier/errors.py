"""Everything that a client raises, apart from what a loader raises and mistakes of type."""

from collections.abc import Mapping
from typing import Any

# The gRPC status codes that the client tells from their neighbours.
INVALID_ARGUMENT, NOT_FOUND, UNIMPLEMENTED, UNAUTHENTICATED = 3, 5, 12, 16


class PannierError(Exception):
    """The base of them all."""

    status: int | None = None
    """The gRPC status code, if the sidecar answered with one."""
    was_not_kept = False
    """An invalidation failed, and there was no room to keep it for later."""


class InvalidRequest(PannierError):
    """Trying again cannot help: an unknown namespace, a bad key, a call that does not apply."""


class LimitExceeded(PannierError):
    """A value is too large, or the sidecar is protecting itself or the origin."""


class DeadlineExceeded(PannierError, TimeoutError):
    """No answer came in time. A write may have been carried out all the same."""


class Unavailable(PannierError):
    """The origin or Redis failed, or the sidecar is away."""


class Unreachable(Unavailable):
    """The sidecar is away."""


class CodecError(PannierError):
    """A value could not be encoded or decoded."""


class PartialResult(PannierError):
    """Some keys of a batch failed. `found` has the others' values, or their results."""

    def __init__(self, found: dict[str, Any], failures: Mapping[str, PannierError]) -> None:
        super().__init__(found, failures)
        self.found = found
        self.failures = failures

    def __str__(self) -> str:
        key, error = next(iter(self.failures.items()))
        return f"{len(self.failures)} of the keys failed; the first is {key!r}: {error}"


_BY_STATUS: dict[int, type[PannierError]] = {
    INVALID_ARGUMENT: InvalidRequest,
    4: DeadlineExceeded,
    NOT_FOUND: InvalidRequest,  # of a namespace
    7: InvalidRequest,  # PERMISSION_DENIED, by the origin
    8: LimitExceeded,  # RESOURCE_EXHAUSTED
    9: InvalidRequest,  # FAILED_PRECONDITION
    14: Unavailable,
    UNAUTHENTICATED: InvalidRequest,
}


def error_of(status: int, message: str) -> PannierError:
    """Takes a gRPC status code."""
    error = _BY_STATUS.get(status, PannierError)(message or f"gRPC status {status}")
    error.status = status
    return error
