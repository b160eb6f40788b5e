"""The doctor's checks of what one load from Postgres does not show. They write nothing."""

from collections.abc import Iterator

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.origin_settings import PostgresOriginSettings
from pannier_sidecar.config.postgres_settings import OutboxSettings, PostgresLogin
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.origins.postgres_source import PostgresSource
from pannier_sidecar.tasks import wait_at_most
from pannier_sidecar.tools.doctor_redis import Finding
from pannier_sidecar.workers.outbox_coverage import Coverage, plan_of
from pannier_sidecar.workers.outbox_drainer import SETUP_HINT, OutboxReader

_REACH = "start Postgres, or correct the dsn"
_SET_UP = f"{SETUP_HINT}, with --grant if another role runs it"
_SPELL = (
    "put text, integer or uuid columns in braces, perhaps generated ones; list under `keys` what "
    "the query selects as key, and under `tags` what it returns as tags"
)


async def examine_write_query(
    origin: PostgresOriginSettings, limits: LimitSettings
) -> list[Finding]:
    source = PostgresSource(origin, limits)
    try:
        # With no record, the statement is only prepared.
        await wait_at_most(source.store({}), origin.timeout)
    except (CacheError, TimeoutError) as error:
        return [_explain(error, "correct the statement")]
    finally:
        await source.close()
    return [Finding("ok", "has the right parameters and columns")]


async def examine_outbox(
    namespace: NamespaceSettings, outbox: OutboxSettings, login: PostgresLogin
) -> list[Finding]:
    plan, reader = await plan_of(namespace), OutboxReader(login, outbox)
    try:
        if await reader.fetch("SELECT WHERE pg_is_in_recovery()"):
            cure = "point `outbox.dsn` at the primary"
            return [Finding("error", "this Postgres is a replica", cure)]
        await reader.check_format()
        coverage = await reader.coverage(plan)
    except (CacheError, TimeoutError) as error:
        return [_explain(error, _SET_UP)]
    finally:
        await reader.pool.leave()
    return list(_findings(coverage)) or [Finding("ok", "every table has its triggers")]


def _findings(coverage: Coverage) -> Iterator[Finding]:
    for gap in coverage.gaps:
        yield Finding("error", f"{gap}, so every poll invalidates the namespace", _SET_UP)
    for reason in dict.fromkeys(coverage.inexact.values()):
        yield Finding("warning", f"{reason}; each change invalidates the whole namespace", _SPELL)
    if coverage.unfollowed and not coverage.gaps:
        message = f"origin.query reads {', '.join(coverage.unfollowed)}, whose changes go unseen"
        yield Finding("warning", message, "add each to `outbox.tables`, and run the setup again")


def _explain(error: CacheError | TimeoutError, cure: str) -> Finding:
    if isinstance(error, TimeoutError):
        return Finding("error", "Postgres did not answer in time", _REACH)
    is_reached = error.code is Code.FAILED_PRECONDITION and "dsn is malformed" not in error.message
    message = error.message.removesuffix(f": {SETUP_HINT}")
    return Finding("error", message, cure if is_reached else _REACH)
