"""The daemon's settings. Durations are in seconds and sizes in bytes."""

from importlib.util import find_spec
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    SecretStr,
    StringConstraints,
    model_validator,
)

from pannier_sidecar.config.credentials import ApiTlsSettings, OriginTlsSettings
from pannier_sidecar.config.fields import (
    UNIX_SCHEME,
    Address,
    ApiAddresses,
    Duration,
    HostPort,
    PositiveDuration,
    Section,
    Size,
)
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.origin_settings import Headers
from pannier_sidecar.config.redis_settings import (
    RedisConnectionSettings,
    RedisProxySettings,
    RedisSettings,
)


# The sidecar's side of the near caches that live inside applications.
class NearCacheSettings(Section):
    enabled: bool = True
    """Whether clients may reuse replies inside their own process."""
    stamp_file: Annotated[str, StringConstraints(pattern=r"^/.*[^/]$")] | None = None
    """An absolute path. By default it is beside the first unix socket, or else in `/dev/shm`."""
    max_reuse: PositiveDuration = 1
    """The longest that a client reuses a reply before it asks again."""


MIN_TOKEN_CHARACTERS = 16


def _check_token(secret: SecretStr) -> SecretStr:
    # A token that was read from a file often ends in a line break.
    token = secret.get_secret_value().strip()
    if len(token) < MIN_TOKEN_CHARACTERS or not all("!" <= char <= "~" for char in token):
        raise ValueError(
            f"must be at least {MIN_TOKEN_CHARACTERS} characters of printable ASCII with no space, "
            "such as `openssl rand -hex 16` prints"
        )
    return SecretStr(token)


ApiToken = Annotated[SecretStr, AfterValidator(_check_token)]


class TracingSettings(Section):
    target: Address
    """The `host:port` or `unix:///path` of a collector that takes OTLP over gRPC."""
    sample_ratio: float = Field(default=0.01, ge=0, le=1)
    """The share of misses that are traced when the caller sent no `traceparent`."""
    headers: Headers = Field(default_factory=dict)
    """Metadata sent to the collector, and never logged."""
    tls: OriginTlsSettings | None = None
    """Turns TLS on. `tls: {}` trusts the usual CAs."""

    @model_validator(mode="after")
    def _check_extra(self) -> Self:
        try:
            if find_spec("opentelemetry.exporter.otlp.proto.grpc"):
                return self
        except ModuleNotFoundError:
            pass
        raise ValueError("needs the `otel` extra: see docs/installing.md")


class AuditSettings(Section):
    every: PositiveDuration = 60
    """How long each namespace's audit rests between two samples."""
    keys: int = Field(default=10, ge=1, le=1000)
    """How many cached keys one sample re-reads from the origin."""
    grace: Duration = 5
    """How long a writer may take to invalidate, before a difference counts."""


# No colon, so that a name ends unambiguously inside a Redis key.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$")]

KIB = 1024
MIB = 1024 * KIB


class L1Settings(Section):
    max_bytes: Size = 256 * MIB
    """The memory that L1 may use, bookkeeping included."""
    max_entries: PositiveInt | None = None
    """An optional second bound."""


class LimitSettings(Section):
    max_key_bytes: Size = KIB
    """The longest key or tag."""
    max_value_bytes: Size = MIB
    """The largest value that is cached. An origin's larger value is returned but not cached."""
    max_message_bytes: Size = 4 * MIB
    """The largest request or reply, also after decompression. By default, any value fits."""
    max_keys_per_call: PositiveInt = 10_000
    """The most keys and tags in one GetMany, SetMany, FillMany, RenewLeases or Invalidate."""
    max_tags_per_record: PositiveInt = 1024
    """The most tags on one record."""
    max_waiting_calls: PositiveInt = 10_000
    """The most calls that wait for a load at one time."""
    max_waiting_bytes: Size = 64 * MIB
    """About the most memory that GetMany, Set and Prewarm calls hold while they wait."""
    max_flights: PositiveInt = 20_000
    """The most keys of one namespace that are being fetched at one time."""
    max_purges_per_second: PositiveInt | None = None
    """Across the fleet; further purges wait and merge. By default 2,000 / members, at least 10."""
    max_tag_marks: PositiveInt = 50_000
    """The most tag invalidations remembered. Tagged copies older than a forgotten one reload."""
    max_history_bytes: Size = 32 * MIB
    """About the most memory for all namespaces' tag marks, hold-offs and versions together."""
    max_pending_invalidations: PositiveInt = 100_000
    """The most keys and tags awaiting a retry. Past it, their namespace's copies go instead."""

    def within(self, namespace: NamespaceSettings) -> Self:
        """The limits as they hold in that namespace."""
        if namespace.max_value_bytes is None:
            return self
        return self.model_copy(update={"max_value_bytes": namespace.max_value_bytes})

    def message_bytes_for(self, value_bytes: int) -> int:
        """What a request or reply takes with such a value, the longest key and the most tags."""
        return value_bytes + (self.max_tags_per_record + 1) * (self.max_key_bytes + 8) + KIB


class WarmStartSettings(Section):
    max_keys: int = Field(default=1000, ge=0, le=100_000)
    """How many of the fleet's hottest keys a new sidecar copies from Redis, per namespace."""
    timeout: PositiveDuration = 5
    """How long the copying may take."""
    report_interval: PositiveDuration = 30
    """How often a sidecar tells the fleet which keys are hot."""


class Settings(Section):
    tls: ApiTlsSettings | None = None
    """Turns TLS on for every `host:port` of `listen`. Unix sockets stay plain."""
    token: ApiToken | None = None
    """Calls to a `host:port` of `listen` must carry `authorization: Bearer TOKEN`."""
    allow_plaintext: bool = False
    """For development: lets `listen` go beyond loopback with no `tls`. Charts refuse it."""
    listen: ApiAddresses = Field(default_factory=lambda: ["127.0.0.1:7420"])
    """Where the API listens: `host:port` or `unix:///path`. Beyond loopback it needs `tls`."""
    ops_listen: HostPort = "127.0.0.1:7421"
    """Where `/metrics` and `/healthz` are served."""
    transport: Literal["nghttp2", "grpcio"] = "nghttp2"
    """The gRPC server. `grpcio` serves the same API, more slowly."""
    max_invalidation_delay: PositiveDuration = 2
    """The longest that a sidecar may serve a value invalidated on another, even under faults."""
    shutdown_grace: Duration = 10
    """After SIGTERM, how long calls may take to finish, and then invalidations to reach Redis."""
    job: bool = False
    """For a batch job's sidecar: leaves the fleet's background work to those that keep running."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe level that is logged."""
    tracing: TracingSettings | None = None
    """Turns on OpenTelemetry traces of the miss path."""
    audit: AuditSettings | None = None
    """Turns on a comparison of cached values with their origins. `audit: {}` is enough."""
    l1: L1Settings = L1Settings()
    limits: LimitSettings = LimitSettings()
    near_cache: NearCacheSettings = NearCacheSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    redis: RedisSettings | None = None
    """Leave out for a single sidecar with no L2."""
    redis_proxy: RedisProxySettings | None = None
    """Turns on a port for Redis clients, in front of the application's own Redis."""
    region: Name | None = None
    """This fleet's name among `regions`."""
    regions: dict[Name, RedisConnectionSettings] = Field(default_factory=dict)
    """Every region's Redis. This region's own entry is ignored, so one list can serve all."""
    namespaces: dict[Name, NamespaceSettings] = Field(
        default_factory=lambda: {"default": NamespaceSettings()}, min_length=1
    )
    """With none given there is one, `default`, with no origin."""

    @property
    def other_regions(self) -> dict[str, RedisConnectionSettings]:
        return {name: redis for name, redis in self.regions.items() if name != self.region}

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        self.check_fleet()
        if self.redis and self.redis_proxy and self.redis_proxy.is_named_by(self.redis):
            raise ValueError("redis.url: names `redis_proxy.listen`, and must name Redis")
        self._check_guards()
        self._fit_values_in_messages()
        return self

    def _fit_values_in_messages(self) -> None:
        for name, namespace in self.namespaces.items():
            limits = self.limits
            needed = limits.message_bytes_for(limits.within(namespace).max_value_bytes)
            if needed <= limits.max_message_bytes:
                continue
            if "max_message_bytes" not in limits.model_fields_set:
                # Both are frozen, and the grown limit must still count as a default.
                grown = limits.model_dump() | {"max_message_bytes": needed}
                vars(self)["limits"] = limits.model_construct(limits.model_fields_set, **grown)
            elif (namespace.max_value_bytes or 0) >= limits.max_message_bytes:
                raise ValueError(
                    f"namespaces.{name}.max_value_bytes: does not fit `limits.max_message_bytes`; "
                    "raise that, or leave it out"
                )

    def check_fleet(self) -> None:
        if self.regions and (self.redis is None or self.region is None):
            raise ValueError("regions: needs both `redis` and `region` to be set")
        for name, namespace in self.namespaces.items():
            if namespace.channel is not None and self.redis is None:
                raise ValueError(f"namespaces.{name}.channel: needs `redis` to be set")
            if namespace.write_mode == "behind" and self.redis is None:
                raise ValueError(f"namespaces.{name}.write_mode: `behind` needs `redis` to be set")
            if namespace.origin and namespace.origin.type == "redis" and self.redis is None:
                raise ValueError(f"namespaces.{name}.origin: type `redis` needs `redis` to be set")

    def _check_guards(self) -> None:
        if self.allow_plaintext and self.tls:
            raise ValueError("allow_plaintext: set either this or `tls`, not both")
        if (self.tls or self.token) and all(a.startswith(UNIX_SCHEME) for a in self.listen):
            name = "tls" if self.tls else "token"
            raise ValueError(f"{name}: guards only host:port addresses, and `listen` has none")
