"""One namespace's settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from pannier_sidecar.config.fields import Duration, PositiveDuration, Section, Size
from pannier_sidecar.config.origin_settings import HttpOriginSettings, OriginSettings
from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.config.redis_settings import RedisConnectionSettings
from pannier_sidecar.config.templates import (
    WHOLE_KEY,
    KeyTemplate,
    fill,
    has_stray_braces,
    placeholders,
)


# The queue of a namespace whose `write_mode` is `behind`.
class WriteBehindSettings(Section):
    redis: RedisConnectionSettings | None = None
    """A Redis for the queue alone. Leave out to use the fleet's."""
    durability: Literal["aof", "replica"] = "aof"
    """What keeps a write if Redis dies. `replica` needs no AOF, and always waits for a replica."""
    min_replicas: NonNegativeInt | None = None
    """How many replicas must have a write before it is acknowledged. Unset: 1 while any is up."""
    max_keys: PositiveInt = 100_000
    """The most keys in the queue. Past it, a Set of another key is refused."""
    max_bytes: Size = 256 * 1024 * 1024
    """The most bytes of keys and records in the queue, dead letters included."""
    batch_keys: int = Field(default=200, ge=1, le=1000)
    """The most writes that one sidecar delivers at a time."""
    batch_window: Duration = 0.05
    """How long writes gather and merge before a batch that is not full."""
    max_refusals: PositiveInt = 5
    """How often the origin may refuse a write before it becomes a dead letter."""
    max_retry_delay: PositiveDuration = 5
    """The longest pause between two attempts at one write."""
    claim_ttl: PositiveDuration = 10
    """How long a sidecar that has died keeps the writes that it was delivering."""
    settle_time: PositiveDuration = 60
    """How long a request with an unknown outcome may still take effect at the origin."""

    @model_validator(mode="after")
    def _check_durability(self) -> Self:
        if self.durability == "replica" and self.min_replicas == 0:
            raise ValueError("min_replicas: must be at least 1 with `durability: replica`")
        return self


class RefreshSettings(Section):
    keys: list[Annotated[str, StringConstraints(min_length=1)]] = Field(min_length=1)
    """The keys that one sidecar of the fleet reloads, with or without traffic."""
    every: PositiveDuration
    """How often."""


class BloomSettings(Section):
    capacity: int = Field(default=1_000_000, gt=0)
    """How many keys the origin is expected to list."""
    error_rate: float = Field(default=0.01, gt=0, lt=1)
    """The share of made-up keys that still reach the origin."""
    rebuild_every: PositiveDuration = 600
    """How often the origin's keys are listed again."""


class NamespaceSettings(Section):
    ttl: PositiveDuration = 300
    """How long a value is fresh, counted from its load, in any tier."""
    ttl_jitter: float = Field(default=0.1, ge=0, lt=1)
    """The largest share by which a TTL is shortened at random."""
    l1_ttl: PositiveDuration = 60
    """How long L1 keeps a value before asking Redis again."""
    negative_ttl: Duration = 5
    """How long "not found" is cached; 0 for never."""
    lease_ttl: PositiveDuration = 5
    """How long a loader that stops renewing keeps its lease."""
    lease_takeover: PositiveDuration = 20
    """How long callers wait for an application's load before one of them is asked to load too."""
    early_refresh_beta: float = Field(default=1, ge=0, allow_inf_nan=False)
    """XFetch's beta: larger refreshes earlier, and 0 never refreshes early."""
    stale_while_revalidate: Duration = 0
    """How long past its TTL a value is served, marked stale, while it is reloaded."""
    stale_if_error: Duration = 0
    """How long past its TTL a value is served, marked stale, when its load fails."""
    stale_if_disconnected: Duration = 0
    """How long L1 is served, marked stale, while Redis is away."""
    soft_timeout: PositiveDuration | None = None
    """How long a read waits before it takes the value that `stale_if_error` keeps."""
    when_loading: Literal["wait", "stale", "return"] = "wait"
    """What a read does when someone else is already loading its key."""
    min_reload_interval: Duration = 0.01
    """The least time between two loads of a key that is invalidated constantly."""
    min_version_ttl: PositiveDuration = 300
    """How long `min_versions` are enforced, and an invalidated key's version is remembered."""
    max_value_bytes: Size | None = None
    """Replaces `limits.max_value_bytes` here. `limits.max_message_bytes` grows to fit it."""
    schema_version: Annotated[str, StringConstraints(max_length=64)] = ""
    """Sidecars with different versions share invalidations, but never values."""
    key: str | None = None
    """A template that names a key's parts, such as `{tenant}/{sku}`."""
    key_pattern: re.Pattern[str] | None = None
    """A regular expression that a whole key must match. Other keys are "not found"."""
    tags: list[str] = Field(default_factory=list)
    """Templates of tags that every record gets."""
    channel: Annotated[str, StringConstraints(min_length=1)] | None = None
    """A plain pub/sub channel whose messages are keys to invalidate."""
    channel_key_prefix: str = ""
    """Stripped from each message. Messages that do not start with it are ignored."""
    origin: OriginSettings | None = None
    """Leave out for cache-aside."""
    write_mode: Literal["around", "through", "behind"] = "around"
    """What Set does where the origin can be written."""
    write_behind: WriteBehindSettings = WriteBehindSettings()
    set_hold_off: Duration = 10
    """With no origin: for how long after an Invalidate a Set with no `as_of` only invalidates."""
    outbox: OutboxSettings | None = None
    """Postgres tables whose commits invalidate keys. `pannier postgres setup` prints their SQL."""
    refresh: RefreshSettings | None = None
    bloom: BloomSettings | None = None
    """A filter of the keys that exist, built from the origin's listing."""

    @property
    def hold_off(self) -> float:
        return self.set_hold_off if self.origin is None else 0

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        self._check_templates()
        if "write_mode" in self.model_fields_set and not (self.origin and self.origin.is_writable):
            raise ValueError("write_mode: needs an `origin` that can be written")
        if self.outbox and not (self.outbox.dsn or (self.origin and self.origin.postgres_login)):
            raise ValueError("outbox.dsn: is required unless the `origin` is Postgres")
        if self.refresh and self.origin is None:
            raise ValueError("refresh: needs an `origin`")
        if self.bloom and not (self.origin and self.origin.lists_keys):
            raise ValueError("bloom: needs an `origin` that lists its keys")
        if self.soft_timeout and not self.stale_if_error:
            raise ValueError("soft_timeout: needs `stale_if_error`, which keeps the stale value")
        if self.channel_key_prefix and self.channel is None:
            raise ValueError("channel_key_prefix: needs a `channel`")
        return self

    def _check_templates(self) -> None:
        """Raises ValueError, led by the setting's name, unless every template can be filled."""
        try:
            key = KeyTemplate(self.key)
        except ValueError as error:
            raise ValueError(f"key: {error}") from None
        known = dict.fromkeys((WHOLE_KEY, *key.names), "x")
        if not all(self.tags) or any(map(has_stray_braces, self.tags)):
            raise ValueError("tags: each must be some text, with braces only around a part's name")
        templates, origin = [("tags", tag) for tag in self.tags], self.origin
        if origin is not None:
            templates += [(f"origin.{path}", text) for path, text in origin.templates().items()]
        for path, template in templates:
            # The unknown name is not quoted: in a header it could be a piece of a secret.
            if not known.keys() >= set(placeholders(template)):
                names = ", ".join(f"{{{name}}}" for name in known)
                raise ValueError(f"{path}: uses a part that `key` does not name; allowed: {names}")
        plainest = known | {WHOLE_KEY: fill(key.template, known)}
        if isinstance(origin, HttpOriginSettings) and (why := origin.url_path.objection(plainest)):
            raise ValueError(f"origin.url: would refuse every key that fits `key`, since {why}")
