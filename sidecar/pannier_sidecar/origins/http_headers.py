"""What a reply's status and headers mean: a version and tags, a lifetime, or an error."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Final, NamedTuple

from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.cache.ports import Written
from pannier_sidecar.origins.source import SourceError, parse_version

Headers = dict[bytes, bytes]
"""By names in lower case. The values of a repeated header are joined by commas."""

KNOWN_HEADERS: Final = frozenset(
    b"age cache-control cache-tag content-encoding content-length date expires pannier-version "
    b"retry-after transfer-encoding vary".split()
)
"""A reply's other headers are not kept."""

_UNFIT_FOR_CACHE_TAG: Final = re.compile(r"[,\x00-\x1f\x7f]|^ | $")


def read_record(value: bytes | None, headers: Headers) -> Record:
    record = Record(value)
    if b"cache-tag" in headers:
        record.tags = _tags(headers[b"cache-tag"])
    if b"pannier-version" in headers:
        record.version = _version(headers[b"pannier-version"])
    return record


def record_headers(record: Record) -> dict[str, str]:
    """The reverse of `read_record`."""
    headers = {"Pannier-Version": str(record.version)} if record.version else {}
    if any(_UNFIT_FOR_CACHE_TAG.search(tag) for tag in record.tags):
        message = "Cache-Tag cannot carry a tag with a comma, a control character or outer spaces"
        raise SourceError(Code.INVALID_ARGUMENT, message)
    if record.tags:
        headers["Cache-Tag"] = ",".join(record.tags)
    return headers


def _tags(header: bytes) -> tuple[str, ...]:
    try:
        text = header.decode()
    except UnicodeDecodeError:
        raise SourceError(Code.UNAVAILABLE, "the origin's Cache-Tag is not UTF-8") from None
    return tuple({tag: None for piece in text.split(",") if (tag := piece.strip(" \t"))})


def _version(header: bytes) -> int:
    if (version := parse_version(header.decode("latin-1"))) is None:
        message = "the origin's Pannier-Version is not one whole number below 2**64"
        raise SourceError(Code.UNAVAILABLE, message)
    return version


# How long a reply may be cached, by RFC 9111's rules for a shared cache that cannot revalidate.
#
# Section 3.5 keeps one user's authorized reply from another. It does not apply here: a key's
# request always has the same credentials, which are the sidecar's own. Likewise `Vary` matters only
# as `*`.


_DIRECTIVE: Final = re.compile(rb'([^\s,;="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')
_NOT_SHARED: Final = frozenset((b"no-store", b"no-cache", b"private"))
_NEVER_STALE: Final = frozenset((b"must-revalidate", b"proxy-revalidate", b"s-maxage"))
# RFC 9110's three forms. Python's parser alone would take far more, such as two dates joined.
_DATE: Final = re.compile(
    rb"[a-z]+, \d\d?[ -][a-z]{3}[ -]\d\d(\d\d)? \d\d:\d\d:\d\d GMT"
    rb"|[a-z]{3} [a-z]{3} [ \d]\d \d\d:\d\d:\d\d \d{4}",
    re.IGNORECASE,
)
# RFC 9111, section 1.2.2.
_MAX_SECONDS: Final = 2**31


class _Directives(NamedTuple):
    refusal: str
    """The directive that forbids caching, with its header's name."""
    must_revalidate: bool
    lifetime: float | None


def limit_lifetime(record: Record, headers: Headers, seconds_taken: float) -> None:
    """Limits the record's caching to what the headers allow.

    With no lifetime in the headers, the namespace's TTL stands.
    """
    lifetime = None
    if b"cache-control" in headers:
        refusal, record.must_revalidate, lifetime = _directives(headers[b"cache-control"])
        if refusal:
            _forbid(record, refusal)
    if b"vary" in headers and b"*" in map(bytes.strip, headers[b"vary"].split(b",")):
        _forbid(record, "Vary: *")
    if lifetime is None and b"expires" not in headers:
        return
    now = time.time()
    date = _date(headers.get(b"date", b"")) or now
    ruling = "Expires" if lifetime is None else "Cache-Control"
    if lifetime is None:
        lifetime = _date(headers[b"expires"]) - date
    # Section 4.2.3. A date has whole seconds, so it is compared with whole seconds.
    ages = headers.get(b"age", b"").split(b",")
    age = max(int(now) - date, max(map(_seconds, ages)) + seconds_taken)
    if lifetime > age:
        record.max_ttl = lifetime - age
    elif lifetime > 0:
        _forbid(record, f"{ruling} gives it {lifetime:.0f}s, and its Age or Date uses that up")
    else:
        _forbid(record, f"{ruling} gives it no time")


def _forbid(record: Record, cause: str) -> None:
    record.no_store, record.no_store_cause = True, record.no_store_cause or cause


def retry_after(headers: Headers) -> float:
    """Returns the seconds that Retry-After asks for, or 0."""
    text = headers.get(b"retry-after", b"")
    if until := _date(text):
        return max(0, until - (_date(headers.get(b"date", b"")) or time.time()))
    return _seconds(text)


@lru_cache(maxsize=64)
def _directives(header: bytes) -> _Directives:
    """Reads Cache-Control. Of repeated or conflicting directives, the strictest holds."""
    found = [(name, quoted or bare) for name, quoted, bare in _DIRECTIVE.findall(header.lower())]
    names = {name for name, _ in found}
    ruling = b"s-maxage" if b"s-maxage" in names else b"max-age"
    lifetime = min((_seconds(value) for name, value in found if name == ruling), default=None)
    forbidding = b", ".join(sorted(names & _NOT_SHARED)).decode()
    refusal = forbidding and f"Cache-Control: {forbidding}"
    return _Directives(refusal, bool(names & _NEVER_STALE), lifetime)


def _seconds(text: bytes) -> float:
    """Reads a number of seconds. A malformed number counts as 0."""
    return min(float(text), _MAX_SECONDS) if text.strip().isdigit() else 0


@lru_cache(maxsize=64)
def _date(text: bytes) -> float:
    """Seconds since 1970. A malformed date counts as 0, which is in the past."""
    if not _DATE.fullmatch(text):
        return 0
    try:
        return parsedate_to_datetime(text.decode()).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return 0


# What an HTTP status means to the caller. UNAVAILABLE is kept for those worth trying again.


# A 203 is a 200 that a proxy has transformed.
OK: Final = (200, 203)
# The request was not carried out, and another connection may do (RFC 9110, 15.5.9 and 15.5.20).
# Some servers send a 408 as they close an idle connection, which may cross a request.
WRONG_CONNECTION: Final = (408, 421)

_OVERLOADED: Final = (408, 429)
_CODES: Final = {
    **dict.fromkeys((400, 413, 414, 415, 422, 431), Code.INVALID_ARGUMENT),
    **dict.fromkeys((401, 403, 407, 451), Code.PERMISSION_DENIED),
    **dict.fromkeys((202, 206, 408, 421, 423, 425), Code.UNAVAILABLE),
    429: Code.RESOURCE_EXHAUSTED,
}


def loaded(status: int, headers: Headers, body: bytes) -> Record:
    """What the reply to a GET says. Raises SourceError if that is a failure."""
    if status in OK or status == 204:
        return read_record(body, headers)
    if status in (404, 410):
        return read_record(None, headers)
    raise read_failure(status, headers)


def read_failure(status: int, headers: Headers) -> SourceError:
    hint = "; redirects are not followed" if 300 <= status < 400 else ""
    return _failure(status, headers, _code(status), f"the origin answered HTTP {status}{hint}")


def written(status: int, headers: Headers) -> Written:
    """What the reply to a PUT says. Raises SourceError if that is a failure."""
    if status in OK or status in (201, 204):
        stored = read_record(None, headers)
        return Written(stored.version, stored.tags if b"cache-tag" in headers else None)
    code, message = _code(status), f"the origin answered the PUT with HTTP {status}"
    if status < 400:
        code, message = Code.UNAVAILABLE, f"{message}; only 200, 201, 203 and 204 mean done"
    elif status in (403, 451):
        # These refuse the write itself, so write-behind must not try it for ever.
        code = Code.FAILED_PRECONDITION
    raise _failure(status, headers, code, message)


def _code(status: int) -> Code:
    return _CODES.get(status, Code.UNAVAILABLE if status >= 500 else Code.FAILED_PRECONDITION)


def _failure(status: int, headers: Headers, code: Code, message: str) -> SourceError:
    is_outage = status >= 500 or status in _OVERLOADED
    return SourceError(code, message, is_outage=is_outage, retry_after=retry_after(headers))
