"""Where a namespace's values come from, and how that origin is protected."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, FilePath, PositiveInt, SecretStr, model_validator

from pannier_sidecar.config.credentials import OriginTlsSettings, PasswordSettings
from pannier_sidecar.config.fields import Address, Duration, PositiveDuration, Section
from pannier_sidecar.config.postgres_settings import Dsn, PostgresLogin
from pannier_sidecar.config.templates import (
    STRAY_BRACES,
    UrlPath,
    check_origin_url,
    has_stray_braces,
    placeholders,
)

_NEEDS_KEY = "needs {key} or a part of it, or all keys would have one value"
_FRAMING_HEADERS = ("connection", "content-length", "te", "transfer-encoding", "upgrade")


def _check_method(method: str) -> str:
    if not re.fullmatch(r"/?\w+(\.\w+)*/\w+", method, re.ASCII):
        raise ValueError("must be package.Service/Method")
    return method.removeprefix("/")


def _check_headers(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    if len({name.lower() for name in headers}) < len(headers):
        raise ValueError("must not name a header twice")
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
            raise ValueError("a header's name may hold only letters, digits, `_`, `.` and `-`")
        if name.lower() in _FRAMING_HEADERS:
            raise ValueError(f"{name}: is set by the sidecar itself")
        if not re.fullmatch(r"[ -~]*", value.get_secret_value().strip()):
            raise ValueError(f"{name}: must be one line of printable ASCII")
    # A token that was read from a file often ends in a line break.
    return {name: SecretStr(value.get_secret_value().strip()) for name, value in headers.items()}


def _header_templates(headers: dict[str, SecretStr]) -> dict[str, str]:
    return {f"headers.{name}": value.get_secret_value() for name, value in headers.items()}


Url = Annotated[SecretStr, AfterValidator(check_origin_url)]
Headers = Annotated[dict[str, SecretStr], AfterValidator(_check_headers)]
Sql = Annotated[str, Field(min_length=1)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class BreakerSettings(Section):
    failures: PositiveInt = 20
    """How many requests for different keys must fail in a row before loads are refused."""
    probe_interval: PositiveDuration = 0.25
    """The longest pause before a load is let through meanwhile. A success ends the refusals."""


class CommonOriginSettings(Section):
    timeout: PositiveDuration = 5
    """How long one request may take, body included, before it is cancelled."""
    max_concurrency: PositiveInt = 32
    """The most requests under way from this sidecar. It sends fewer if the origin queues them."""
    max_rate: Rate | None = None
    """The most requests a second from this sidecar."""
    fleet_max_rate: Rate | None = None
    """The most requests a second from the whole fleet."""
    max_queued: PositiveInt = 20_000
    """The most keys that wait their turn. Background loads have a queue of their own."""
    queue_timeout: PositiveDuration = 30
    """How long a key may wait its turn."""
    breaker: BreakerSettings = BreakerSettings()
    """When to stop asking an origin that is down."""
    listing_timeout: PositiveDuration = 300
    """How long a listing of all keys may take."""

    @property
    def lists_keys(self) -> bool:
        return False

    @property
    def is_writable(self) -> bool:
        return False

    @property
    def postgres_login(self) -> PostgresLogin | None:
        return None

    def templates(self) -> dict[str, str]:
        """The templates that a key fills, by the path of their setting."""
        return {}


class BatchingOriginSettings(CommonOriginSettings):
    max_batch_keys: int = Field(default=100, ge=1, le=10_000)
    """The most keys in one request."""
    batch_window: Duration = 0.002
    """How long misses gather after a request that is still under way. A lone miss never waits."""


class HttpOriginSettings(CommonOriginSettings):
    type: Literal["http"]
    url: Url
    """Where to GET a value. `{key}` and the key's parts may fill the path and the query."""
    keeps_encoded_slashes: bool = False
    """Whether the origin routes before it decodes `%2F`. If not, no slash may fill the path."""
    headers: Headers = Field(default_factory=dict)
    """Sent with each request, and never logged. The key's parts may fill the values."""
    cache_control: Literal["respect", "ignore"] = "respect"
    """Whether a reply's `Cache-Control`, `Expires` and `Vary` may limit its caching."""
    keys_url: Url | None = None
    """Lists every key for `bloom`: one a line, percent-encoded."""
    tls: OriginTlsSettings | None = None
    """Certificates for an `https://` URL."""
    writable: bool = False
    """Whether Set may PUT a value to `url`."""

    @property
    def is_writable(self) -> bool:
        return self.writable

    @property
    def lists_keys(self) -> bool:
        return self.keys_url is not None

    @property
    def url_path(self) -> UrlPath:
        return UrlPath(self.url, keeps_encoded_slashes=self.keeps_encoded_slashes)

    def templates(self) -> dict[str, str]:
        return {"url": self.url.get_secret_value()} | _header_templates(self.headers)

    @model_validator(mode="after")
    def _check_requests(self) -> Self:
        url = urlsplit(self.url.get_secret_value())
        if not any(map(placeholders, self.templates().values())):
            raise ValueError(f"url: {_NEEDS_KEY}")
        if self.tls and url.scheme != "https":
            raise ValueError("tls: needs an https:// url")
        if self.keys_url and placeholders(self.keys_url.get_secret_value()):
            raise ValueError("keys_url: lists every key, so no key can fill it")
        urls = [urlsplit(each.get_secret_value()) for each in (self.url, self.keys_url) if each]
        if any("@" in each.netloc for each in urls) and "authorization" in map(
            str.lower, self.headers
        ):
            raise ValueError("set either credentials in the URL or an Authorization header")
        return self


class GrpcConnectionSettings(CommonOriginSettings):
    target: Address
    """The service's `host:port` or `unix:///path`."""
    headers: Headers = Field(default_factory=dict)
    """Metadata sent with each call, and never logged."""
    tls: OriginTlsSettings | None = None
    """Turns TLS on. `tls: {}` trusts the usual CAs."""

    @model_validator(mode="after")
    def _check_metadata(self) -> Self:
        for name in self.headers:
            if name.lower().startswith("grpc-") or name.lower().endswith("-bin"):
                raise ValueError(f"headers.{name}: must not start with grpc- or end in -bin")
        return self


class GrpcOriginSettings(GrpcConnectionSettings, BatchingOriginSettings):
    type: Literal["grpc"]
    list_keys: bool = False
    """Whether the origin implements `ListKeys`, which `bloom` needs."""
    writable: bool = False
    """Whether the origin implements `Store`, which Set needs."""

    @property
    def is_writable(self) -> bool:
        return self.writable

    @property
    def lists_keys(self) -> bool:
        return self.list_keys

    @model_validator(mode="after")
    def _check_no_templates(self) -> Self:
        for name, value in self.headers.items():
            if placeholders(value.get_secret_value()):
                raise ValueError(f"headers.{name}: one call carries many keys, so none can fill it")
        return self


class GrpcMethodOriginSettings(GrpcConnectionSettings):
    type: Literal["grpc_method"]
    method: Annotated[str, AfterValidator(_check_method)]
    """A unary method, as `package.Service/Method`. Its reply's bytes are the value."""
    request: dict[str, str] = Field(default_factory=dict)
    """The request's fields, such as `user.id`. The key's parts may fill them, and `headers`."""
    descriptor_set: FilePath | None = None
    """From `protoc --include_imports --descriptor_set_out`. Without it, reflection is asked."""

    def templates(self) -> dict[str, str]:
        fields = {f"request.{path}": text for path, text in self.request.items()}
        return fields | _header_templates(self.headers)

    @model_validator(mode="after")
    def _check_request(self) -> Self:
        if not any(map(placeholders, self.templates().values())):
            raise ValueError(f"request: {_NEEDS_KEY}")
        for path, text in self.request.items():
            if has_stray_braces(text):
                raise ValueError(f"request.{path}: {STRAY_BRACES}")
        return self


class PostgresOriginSettings(BatchingOriginSettings, PasswordSettings):
    type: Literal["postgres"]
    max_concurrency: PositiveInt = 4
    """The most queries under way from this sidecar, each on a connection of its own."""
    dsn: Dsn
    """Where to connect: `postgresql://user:password@host/database`."""
    password: SecretStr | None = None
    """A password, in place of the dsn's."""
    password_file: Path | None = None
    """A file that holds the password, in place of the dsn's. It is read for each new connection."""
    query: Sql
    """Takes an array of keys as `$1`. Returns `key`, `value`, and perhaps `version` and `tags`."""
    write_query: Sql | None = None
    """Stores key `$1`, value `$2`, version `$3`, tags `$4`. Returns `key`, `version`, `tags`."""
    keys_query: Sql | None = None
    """Lists every key for `bloom`, as the column `key`."""

    @property
    def is_writable(self) -> bool:
        return self.write_query is not None

    @property
    def lists_keys(self) -> bool:
        return self.keys_query is not None

    @property
    def postgres_login(self) -> PostgresLogin:
        return PostgresLogin(self.dsn, self.password, self.password_file)

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if "$1" not in self.query:
            raise ValueError("query: must take the keys as $1, as in WHERE id = ANY($1)")
        if self.write_query and not ("$1" in self.write_query and "$2" in self.write_query):
            raise ValueError("write_query: must take the key as $1 and the value as $2")
        return self


DirectOriginSettings = (
    HttpOriginSettings | GrpcOriginSettings | GrpcMethodOriginSettings | PostgresOriginSettings
)


class RedisOriginSettings(BatchingOriginSettings):
    type: Literal["redis"]
    batch_window: Duration = 0
    """How long misses gather after a request that is still under way."""
    key: str
    """The string's key in the fleet's Redis, such as `user:{key}`."""
    version_field: str | None = None
    """The field of a JSON value that holds its version."""
    fallback: Annotated[DirectOriginSettings, Field(discriminator="type")] | None = None
    """The origin for keys that Redis lacks, and for all while Redis is away."""

    @property
    def lists_keys(self) -> bool:
        return self.fallback is not None and self.fallback.lists_keys

    @property
    def postgres_login(self) -> PostgresLogin | None:
        return self.fallback.postgres_login if self.fallback else None

    def templates(self) -> dict[str, str]:
        behind = self.fallback.templates() if self.fallback else {}
        return {"key": self.key} | {f"fallback.{path}": text for path, text in behind.items()}

    @model_validator(mode="after")
    def _check_key_and_fallback(self) -> Self:
        if not placeholders(self.key):
            raise ValueError(f"key: {_NEEDS_KEY}")
        if self.fallback and self.fallback.is_writable:
            raise ValueError("fallback: must be read-only, since Redis would keep the old value")
        return self


OriginSettings = Annotated[DirectOriginSettings | RedisOriginSettings, Field(discriminator="type")]
