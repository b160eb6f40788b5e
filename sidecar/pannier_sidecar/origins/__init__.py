"""The sources of truth, and the gateway that protects each of them."""

from pannier_sidecar.cache.ports import SharedRate
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.origin_settings import (
    DirectOriginSettings,
    GrpcMethodOriginSettings,
    GrpcOriginSettings,
    HttpOriginSettings,
    PostgresOriginSettings,
    RedisOriginSettings,
)
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.config.templates import KeyTemplate
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.source import Source


def open_origin(
    namespace: str,
    settings: NamespaceSettings,
    limits: LimitSettings,
    fleet_rate: SharedRate | None,
) -> Gateway:
    """The origin that can be reached with no fleet. Of a redis origin, that is its fallback."""
    origin = settings.origin
    if isinstance(origin, RedisOriginSettings):
        origin = origin.fallback
    if origin is None:
        raise ValueError(f"namespace {namespace} has no origin outside Redis")
    return open_gateway(namespace, origin, KeyTemplate(settings.key), limits, fleet_rate)


def open_gateway(
    namespace: str,
    settings: DirectOriginSettings,
    template: KeyTemplate,
    limits: LimitSettings,
    fleet_rate: SharedRate | None,
) -> Gateway:
    """Call it inside the event loop. Nothing connects before the first load."""
    source: Source
    # Each client library costs start-up time and memory, so only those in use are imported.
    match settings:
        case HttpOriginSettings():
            from pannier_sidecar.origins.http_source import HttpSource

            source = HttpSource(settings, template, limits)
        case GrpcOriginSettings():
            from pannier_sidecar.origins.grpc_source import GrpcSource

            source = GrpcSource(namespace, settings, limits)
        case GrpcMethodOriginSettings():
            from pannier_sidecar.origins.grpc_method import GrpcMethodSource

            source = GrpcMethodSource(settings, template, limits)
        case PostgresOriginSettings():
            from pannier_sidecar.origins.postgres_source import PostgresSource

            source = PostgresSource(settings, limits)
    return Gateway(namespace, source, settings, template, fleet_rate)
