"""What a change of settings means for a sidecar that is running."""

import hashlib
import json
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from pydantic import SecretStr

from pannier_sidecar.config.load import SettingsError
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.origin_settings import OriginSettings
from pannier_sidecar.config.postgres_settings import parse_dsn
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.config.templates import placeholders

# So is `redis_proxy.cache`.
RELOADABLE = ("log_level", "shutdown_grace", "audit", "l1", "namespaces")
# How the name of a header, cookie or query parameter ends if it holds a credential. It errs toward
# too few: a credential that is missed costs a cold cache, and the opposite serves wrong values.
_CREDENTIAL = re.compile(
    r"(authorization|authentication|token|secret|password|passwd|signature|credentials?"
    r"|(api|app|access|auth|secret|subscription|functions)[-_.]?key([-_.]?id)?|client[-_.]?id"
    r"|(^|[-_.])(auth|jwt|sig|session([-_.]?id)?))$",
    re.IGNORECASE,
)


def reloaded(running: Settings, wanted: Settings) -> tuple[Settings, list[str]]:
    """The settings to go on with, and the names of the changed ones that wait for a restart."""
    _check_queues(running, wanted)
    if running.redis_proxy is not None and wanted.redis_proxy is not None:
        proxy = running.redis_proxy.model_copy(update={"cache": wanted.redis_proxy.cache})
        running = running.model_copy(update={"redis_proxy": proxy})
    kept = {
        name: value
        for name, value in running
        if name not in RELOADABLE and value != getattr(wanted, name)
    }
    merged = wanted.model_copy(update=kept)
    try:
        merged.check_fleet()
    except ValueError as error:
        raise SettingsError(f"{error}, which takes a restart") from None
    return merged, list(kept)


def schema_of(settings: NamespaceSettings) -> str:
    """The name under which a namespace's values are kept in Redis. Compute it once, not per call.

    It changes with all that decides which record a key has, so that sidecars whose settings give
    different records never share them. It is stored: a later release must compute the same name.
    """
    if settings.origin is None and not settings.tags:
        return settings.schema_version
    facts = _present(
        key=settings.key, tags=sorted(set(settings.tags)), origin=_origin_facts(settings.origin)
    )
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return f"{settings.schema_version}#{digest[:10]}"


def keeps_entries(old: NamespaceSettings, new: NamespaceSettings) -> bool:
    """Whether L1 stays right through a reload. A hit is not checked against the keys' shape."""
    return (schema_of(old), old.key, old.key_pattern) == (schema_of(new), new.key, new.key_pattern)


def _check_queues(running: Settings, wanted: Settings) -> None:
    """Refuses a change that would abandon a write-behind queue.

    Other sidecars go on adding to a queue, so finding it empty once would prove nothing.
    """
    for name, old in running.namespaces.items():
        new = wanted.namespaces.get(name)
        if old.write_mode == "behind" and not (
            new and new.write_mode == "behind" and new.write_behind.redis == old.write_behind.redis
        ):
            raise SettingsError(
                f"namespaces.{name}: the change would strand the writes in its queue; stop the "
                "writers, wait until cache_write_behind_queued is 0, and restart"
            )


def _origin_facts(origin: OriginSettings | None) -> dict[str, object]:
    """What is asked of the origin, without where it is, who asks, or how fast."""
    if origin is None:
        return {}
    match origin.type:
        case "http":
            url = urlsplit(origin.url.get_secret_value())
            facts = _present(
                path=url.path or "/",
                query=_without_credentials(url.query, "&"),
                headers=_header_facts(origin.headers),
                ignores_cache_control=origin.cache_control == "ignore",
            )
        case "grpc":
            facts = _present(headers=_header_facts(origin.headers))
        case "grpc_method":
            facts = _present(
                method=origin.method, request=origin.request, headers=_header_facts(origin.headers)
            )
        case "postgres":
            dsn = parse_dsn(origin.dsn.get_secret_value())
            facts = _present(
                query=origin.query.strip(),
                database=dsn.database,
                settings={
                    name: value
                    for name, value in dsn.settings.items()
                    if not name.endswith(("timeout", "application_name"))
                },
            )
        case "redis":
            facts = _present(
                key=origin.key,
                version_field=origin.version_field,
                fallback=_origin_facts(origin.fallback),
            )
    return {"type": origin.type, **facts}


def _header_facts(headers: Mapping[str, SecretStr]) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, secret in headers.items():
        value = secret.get_secret_value()
        if name.lower() == "cookie":
            facts["cookie"] = _without_credentials(value, ";")
        elif name.lower() == "host" or _is_credential(name):
            facts[name.lower()] = placeholders(value)
        else:
            facts[name.lower()] = [value]
    return _present(**facts)


def _without_credentials(pairs: str, separator: str) -> list[str]:
    """Returns the pairs that are no credentials.

    A pair that a key fills is kept, whatever its name.
    """
    return [
        pair
        for pair in map(str.strip, pairs.split(separator))
        if pair and (placeholders(pair) or not _is_credential(pair.partition("=")[0]))
    ]


def _is_credential(name: str) -> bool:
    return _CREDENTIAL.search(name) is not None


def _present(**facts: object) -> dict[str, object]:
    """Leaves out what is unset, so that a setting which is added later changes no digest."""
    return {name: fact for name, fact in facts.items() if fact}
