"""What an HTTP status means to the caller. UNAVAILABLE is kept for those worth trying again."""

from pannier_sidecar.cache.model import Code
from pannier_sidecar.origins.http.freshness import retry_after
from pannier_sidecar.origins.http.headers import Headers
from pannier_sidecar.origins.source import SourceError

# A 203 is a 200 that a proxy has transformed.
OK = (200, 203)
FOUND = (*OK, 204)
NOT_FOUND = (404, 410)
WRITTEN = (*OK, 201, 204)
# The request was not carried out, and another connection may do (RFC 9110, 15.5.9 and 15.5.20).
# Some servers send a 408 as they close an idle connection, which may cross a request.
WRONG_CONNECTION = (408, 421)

_OVERLOADED = (408, 429)
_CODES = {
    **dict.fromkeys((400, 413, 414, 415, 422, 431), Code.INVALID_ARGUMENT),
    **dict.fromkeys((401, 403, 407, 451), Code.PERMISSION_DENIED),
    **dict.fromkeys((202, 206, 408, 421, 423, 425), Code.UNAVAILABLE),
    429: Code.RESOURCE_EXHAUSTED,
}


def read_failure(status: int, headers: Headers) -> SourceError:
    hint = "; redirects are not followed" if 300 <= status < 400 else ""
    return _failure(status, headers, _code(status), f"the origin answered HTTP {status}{hint}")


def write_failure(status: int, headers: Headers) -> SourceError:
    code, message = _code(status), f"the origin answered the PUT with HTTP {status}"
    if status < 400:
        code, message = Code.UNAVAILABLE, f"{message}; only 200, 201, 203 and 204 mean done"
    elif status in (403, 451):
        # These refuse the write itself, so write-behind must not try it for ever.
        code = Code.FAILED_PRECONDITION
    return _failure(status, headers, code, message)


def _code(status: int) -> Code:
    return _CODES.get(status, Code.UNAVAILABLE if status >= 500 else Code.FAILED_PRECONDITION)


def _failure(status: int, headers: Headers, code: Code, message: str) -> SourceError:
    is_outage = status >= 500 or status in _OVERLOADED
    return SourceError(code, message, is_outage=is_outage, retry_after=retry_after(headers))
