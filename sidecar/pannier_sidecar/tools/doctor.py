"""`pannier doctor`: checks the settings, the origins and Redis, and names each cure."""

import argparse
import asyncio
import json
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Iterator, Mapping
from urllib.parse import urlsplit

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.ports import load_one
from pannier_sidecar.config.fields import is_loopback
from pannier_sidecar.config.load import SettingsError, load_settings
from pannier_sidecar.config.origin_settings import (
    DirectOriginSettings,
    HttpOriginSettings,
    OriginSettings,
    PostgresOriginSettings,
    RedisOriginSettings,
)
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.config.templates import KeyTemplate, fill
from pannier_sidecar.ops.logs import configure_logging
from pannier_sidecar.origins import open_origin
from pannier_sidecar.terminal import CommandError, Exit, printable
from pannier_sidecar.tools.doctor_redis import Checkup, Finding

# It fills each part of a made-up key. Digits suit text and number columns alike.
MADE_UP_PART = "0"

_CURES = {
    "another route": "correct `origin.url`, or give --key another key",
    r"^origin\.query (?!failed)|SQLSTATE (42|3F|0A)": "correct `origin.query`, or its grants",
    r"origin\.(method|request|descriptor_set)": "make the setting agree with the service's .proto",
    "certificate|TLS|handshake": "check `origin.tls`: a private CA needs `ca_file`",
    "HTTP 40[13]|UNAUTHENTICATED|PERMISSION_DENIED": "check the credentials in `origin.headers`",
    "HTTP 3": "set `origin.url` to where the redirect leads",
    "origin.timeout": "make the origin faster, or raise `origin.timeout`",
    "max_message_bytes": "raise `limits.max_message_bytes`",
    "template": "give --key a key that fits the namespace's `key`",
    "HTTP 5": "see the origin's log; for a key that it lacks, it must answer 404",
    "": "start the origin, or correct its address and credentials",
}


def run(args: argparse.Namespace) -> int:
    try:
        settings = load_settings(args.config, os.environ)
    except SettingsError as error:
        cure = "correct it; until then nothing else can be checked"
        found = {"settings": [Finding("error", line, cure) for line in str(error).splitlines()]}
    else:
        for name, _ in args.key:
            if name not in settings.namespaces or settings.namespaces[name].origin is None:
                raise CommandError(f"--key: there is no namespace {name!r} with an origin")
        configure_logging("error")
        found = asyncio.run(examine(settings, dict(args.key)))

    findings = [{"subject": path, **each._asdict()} for path in found for each in found[path]]
    levels = Counter(finding["level"] for finding in findings)
    if args.json:
        print(json.dumps({"findings": findings}))
    else:
        for finding in findings:
            print(printable(f"{finding['level']:9}{finding['subject']}: {finding['message']}"))
            if finding["cure"]:
                print(printable(f"{'':9}cure: {finding['cure']}"))
        print(f"errors: {levels['error']}, warnings: {levels['warning']}")
    return Exit.FAILED if levels["error"] else Exit.OK


async def examine(settings: Settings, keys: Mapping[str, str]) -> dict[str, list[Finding]]:
    """The findings, by the path of the setting that they concern."""
    checks: dict[str, Awaitable[list[Finding]]] = {}
    if settings.redis is not None:
        checks["redis"] = Checkup(settings.redis).as_cache(settings)
    if settings.redis_proxy is not None:
        checks["redis_proxy"] = Checkup(settings.redis_proxy).as_proxied()
    for region, redis in settings.other_regions.items():
        checks[f"regions.{region}"] = Checkup(redis).as_other_region()
    for name, namespace in settings.namespaces.items():
        path, origin, outbox = f"namespaces.{name}", namespace.origin, namespace.outbox
        if _direct(origin) is not None:
            checks[f"{path}.origin"] = _examine_origin(settings, name, keys.get(name))
        # asyncpg is an extra, so the checks of Postgres are imported only where they are needed.
        if isinstance(origin, PostgresOriginSettings) and origin.is_writable:
            from pannier_sidecar.tools.doctor_postgres import examine_write_query

            checks[f"{path}.origin.write_query"] = examine_write_query(origin, settings.limits)
        if outbox and (login := outbox.postgres_login or (origin and origin.postgres_login)):
            from pannier_sidecar.tools.doctor_postgres import examine_outbox

            checks[f"{path}.outbox"] = examine_outbox(namespace, outbox, login)
        queue = namespace.write_behind.redis or settings.redis
        if namespace.write_mode == "behind" and queue is not None:
            checks[f"{path}.write_behind"] = Checkup(queue).as_queue(settings, name)
    found = dict(zip(checks, await asyncio.gather(*checks.values()), strict=True))
    return {"settings": [Finding("ok", "are valid"), *_judge_settings(settings)], **found}


def _direct(origin: OriginSettings | None) -> DirectOriginSettings | None:
    """Returns the origin to try. A redis origin is the fleet's Redis, which is examined anyway."""
    return origin.fallback if isinstance(origin, RedisOriginSettings) else origin


def _judge_settings(settings: Settings) -> Iterator[Finding]:
    # Redis's key tracking keeps the proxies of all pods in step. Only namespaces need `redis`.
    is_only_proxy = settings.redis_proxy and settings.namespaces == Settings().namespaces
    if settings.redis is None and not is_only_proxy:
        cure = "set `redis`, unless only one sidecar ever runs"
        yield Finding("warning", "with no Redis, sidecars cannot invalidate each other", cure)
    limits = map(settings.limits.within, settings.namespaces.values())
    if any(settings.l1.max_bytes < each.max_value_bytes for each in limits):
        cure = "raise `l1.max_bytes`, or lower `max_value_bytes`"
        yield Finding("warning", "the largest values do not fit L1", cure)
    for name, namespace in settings.namespaces.items():
        if isinstance(origin := _direct(namespace.origin), HttpOriginSettings):
            url = urlsplit(origin.url.get_secret_value())
            has_login = url.password or "authorization" in map(str.lower, origin.headers)
            if has_login and url.scheme == "http" and not is_loopback(url.hostname or ""):
                message = f"the credentials for {name}'s origin cross the network in clear"
                yield Finding("warning", message, "use an https:// url")


async def _examine_origin(settings: Settings, name: str, key: str | None) -> list[Finding]:
    namespace = settings.namespaces[name]
    template = KeyTemplate(namespace.key)
    made_up = fill(template.template, dict.fromkeys(template.names, MADE_UP_PART))
    limits = settings.limits.within(namespace)
    gateway = open_origin(name, namespace, limits, None)
    began = time.monotonic()
    try:
        record = await load_one(gateway, key or made_up, background=False)
        milliseconds = (time.monotonic() - began) * 1000
    except CacheError as error:
        if not key and error.code is Code.INVALID_ARGUMENT:
            cure = f"try a real key: --key {name}=KEY"
            return [Finding("warning", f"a made-up key was refused: {error.message}", cure)]
        cure = next(cure for sign, cure in _CURES.items() if re.search(sign, error.message))
        return [Finding("error", error.message, cure)]
    finally:
        await gateway.close()

    answer = '"not found"' if record.value is None else f"{len(record.value):,} bytes"
    findings = [Finding("ok", f"answers {key or made_up!r} with {answer} in {milliseconds:.0f} ms")]
    if key and record.value is None:
        cure = "if the key exists, check how the origin's settings turn it into a request"
        findings.append(Finding("warning", "the origin does not have the key", cure))
    if record.no_store or record.max_ttl == 0:
        cure = "allow it at the origin, or for HTTP set `cache_control: ignore`"
        findings.append(Finding("warning", "the origin forbids caching this reply", cure))
    if len(record.value or b"") > limits.max_value_bytes:
        cure = "raise the namespace's `max_value_bytes`, or `limits.max_value_bytes`"
        findings.append(Finding("warning", "the value is too large to be cached", cure))
    return findings
