"""Settings for the API's token, for traces and for the audit."""

from importlib.util import find_spec
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from pannier_sidecar.config.addresses import Address
from pannier_sidecar.config.base import Section
from pannier_sidecar.config.origin import Headers
from pannier_sidecar.config.tls import OriginTlsSettings
from pannier_sidecar.config.units import Duration, PositiveDuration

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
        raise ValueError("needs the `otel` extra: pip install 'pannier[otel]'")


class AuditSettings(Section):
    every: PositiveDuration = 60
    """How long each namespace's audit rests between two samples."""
    keys: int = Field(default=10, ge=1, le=1000)
    """How many cached keys one sample re-reads from the origin."""
    grace: Duration = 5
    """How long a writer may take to invalidate, before a difference counts."""
