"""How to reach Redis."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    SecretStr,
    StringConstraints,
    model_validator,
)

from pannier_sidecar.config.credentials import PasswordSettings, RedisTlsSettings
from pannier_sidecar.config.fields import (
    UNIX_SCHEME,
    Addresses,
    Duration,
    HostPort,
    PositiveDuration,
    Size,
    check_url_text,
    is_local,
    is_loopback,
    split_host_port,
)

# Each key is compared with each, and each is a label of the metrics.
MAX_CACHED_PREFIXES = 100
_FORM = "must be redis://[user:password@]host[:port][/db], rediss://... for TLS, or unix:///path"
_ESCAPES = (
    "in a user or password, write @ as %40, / as %2F, ? as %3F and [ as %5B; "
    "`password` and `password_file` need no escapes"
)


def _check_url(secret: SecretStr) -> SecretStr:
    # A URL that was read from a file often ends in a line break.
    url = secret.get_secret_value().strip()
    if not url.lower().startswith(("redis://", "rediss://", "unix:/")):
        raise ValueError(_FORM)
    check_url_text(url)
    if "?" in url:
        raise ValueError(f"must have no query, since options are settings of their own; {_ESCAPES}")
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        # Its message could quote a part of the password.
        raise ValueError(f"has a wrong host or port; {_ESCAPES}") from None
    login, _, host = parts.netloc.rpartition("@")
    if "@" in login or ("@" in parts.path and parts.netloc):
        raise ValueError(f"has an @ that does not end the login; {_ESCAPES}")
    if parts.scheme == "unix":
        if host or len(parts.path) < 2:
            raise ValueError("must be unix:// and a socket's absolute path, such as unix:///a.sock")
    elif not re.fullmatch(r"[\w.:%-]+", parts.hostname or "") or port == 0 or host.endswith(":"):
        raise ValueError(f"has a wrong host or port: it {_FORM}")
    elif not re.fullmatch(r"(/[0-9]{1,9})?/?", parts.path):
        raise ValueError("must end in a database's number, such as /0, or in the host or port")
    return SecretStr(url)


class SentinelSettings(PasswordSettings):
    service: str
    """The name under which the Sentinels know the primary."""
    addresses: list[HostPort] = Field(default_factory=list)
    """More Sentinels, beside the one in `url`. A majority of them all must answer."""
    username: str | None = None
    """The Sentinels' own ACL user."""
    password: SecretStr | None = None
    """The Sentinels' own password."""
    password_file: Path | None = None
    """A file that holds the Sentinels' own password. It is read for each new connection."""


class RedisServerSettings(PasswordSettings):
    url: Annotated[SecretStr, AfterValidator(_check_url)]
    """The server; with `sentinel`, one Sentinel; with `cluster`, any node."""
    username: str | None = None
    """An ACL user, in place of the URL's."""
    password: SecretStr | None = None
    """A password, in place of the URL's."""
    password_file: Path | None = None
    """A file that holds the password, in place of the URL's. It is read for each new connection."""
    tls: RedisTlsSettings | None = None
    """Certificates for a `rediss://` URL."""
    sentinel: SentinelSettings | None = None
    cluster: bool = False
    """Whether this is a Redis Cluster. Shards behind one address need no setting."""
    timeout: PositiveDuration = 1
    """How long Redis may stay silent before it counts as away."""

    @model_validator(mode="after")
    def _check_topology(self) -> Self:
        url = urlsplit(self.url.get_secret_value())
        scheme = url.scheme
        if url.username and url.password is None and not self.has_password:
            raise ValueError(
                "url: has a user and no password; write a password alone as redis://:password@host"
            )
        if self.cluster and self.sentinel:
            raise ValueError("set either `cluster` or `sentinel`, not both")
        if scheme == "unix" and (self.cluster or self.sentinel):
            raise ValueError("a unix:// url works only with a standalone Redis")
        if self.cluster and int(url.path.strip("/") or 0):
            raise ValueError("url: a Redis Cluster has only the database 0")
        if self.tls and scheme != "rediss":
            raise ValueError("`tls` needs a rediss:// url")
        return self


class RedisConnectionSettings(RedisServerSettings):
    key_prefix: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")] = "pannier"
    """Starts every key and channel. Fleets with different prefixes can share one Redis."""


class RedisProxySettings(RedisServerSettings):
    url: Annotated[SecretStr, AfterValidator(_check_url)]
    """The application's own Redis, with its login and database; with `sentinel`, one Sentinel."""
    cluster: bool = False
    """A Redis Cluster is not supported, so this must be false."""
    listen: Addresses = Field(default_factory=lambda: ["127.0.0.1:6379"])
    """Where Redis clients connect: `host:port` or `unix:///path`."""
    allow_remote: bool = False
    """Lets `listen` go beyond loopback. The port has no TLS, so passwords then travel as text."""
    cache: list[str] = Field(default_factory=list, max_length=MAX_CACHED_PREFIXES)
    """The key prefixes that L1 may answer; `""` is every key. With none, it only measures."""
    max_connections: PositiveInt = 2_000
    """The most clients at one time. Each has a connection of its own to Redis."""

    def is_named_by(self, redis: RedisServerSettings) -> bool:
        """Whether those settings lead to this proxy, in place of a Redis."""
        url = urlsplit(redis.url.get_secret_value())
        return not redis.sentinel and any(_leads_to(url, address) for address in self.listen)

    @model_validator(mode="after")
    def _check_proxy(self) -> Self:
        if self.cluster:
            raise ValueError("cluster: the Redis proxy does not support a Redis Cluster")
        for address in self.listen:
            if not (self.allow_remote or is_local(address)):
                raise ValueError(
                    "listen: must be a loopback address, such as 127.0.0.1:6379, or unix:///path; "
                    "any other needs `allow_remote`"
                )
        if self.is_named_by(self):
            raise ValueError("url: names the proxy's own `listen`, and must name Redis")
        for prefix in self.cache:
            if prefix.endswith("*"):
                raise ValueError(f"cache: {prefix!r} is a pattern: give the prefix, without the *")
        return self


def _leads_to(url: SplitResult, address: str) -> bool:
    if address.startswith(UNIX_SCHEME):
        return url.scheme == "unix" and url.path == address.removeprefix(UNIX_SCHEME)
    host, port = split_host_port(address)
    if url.scheme == "unix" or (url.port or 6379) != port:
        return False
    is_everywhere = host in ("0.0.0.0", "::", "localhost") and is_loopback(url.hostname or "")
    return is_everywhere or url.hostname in (host, "localhost" if is_loopback(host) else host)


class RedisSettings(RedisConnectionSettings):
    read_from: Literal["primary", "replicas"] = "primary"
    """With `replicas`, a replica answers the reads for which it has caught up."""
    replicas: list[HostPort] = Field(default_factory=list)
    """A standalone primary's replicas. Sentinel finds its own."""
    replica_wait: Duration = 0.1
    """How long an Invalidate waits for a replica to have it, where there is one."""
    log_max_entries: PositiveInt = 10_000
    """The most entries in the invalidation log."""
    log_retention: PositiveDuration = 3600
    """How long the log keeps an entry for sidecars and regions that are cut off."""
    max_bookkeeping_bytes: Size | None = None
    """For the log and the tag marks, half each. By default 5% of `maxmemory`, from 1 to 32 MiB."""

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.read_from == "replicas" and self.cluster:
            raise ValueError(
                "read_from: must be `primary` with `cluster`, where one read cannot also show "
                "that a replica has caught up with the log"
            )
        if self.read_from == "replicas" and not (self.replicas or self.sentinel):
            raise ValueError("read_from: `replicas` needs `replicas` or `sentinel` to be set")
        return self
