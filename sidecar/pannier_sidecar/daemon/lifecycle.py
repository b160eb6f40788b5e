"""One sidecar, from its start to its stop."""

import asyncio
import gc
import secrets
import signal
import socket
import time
from contextlib import AsyncExitStack, suppress
from random import Random

import structlog
import uvloop

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.alone import Alone
from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Fleet
from pannier_sidecar.cache.validity import Trust
from pannier_sidecar.config.changes import reloaded
from pannier_sidecar.config.load import SettingsError, SettingsSource
from pannier_sidecar.config.settings import Settings, TracingSettings
from pannier_sidecar.daemon.runtime import Dependencies, Namespaces
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.inspection import ServerStats
from pannier_sidecar.ops.logs import configure_logging, set_log_level
from pannier_sidecar.ops.metrics import OpsServer, Reloads, SidecarCollector
from pannier_sidecar.rpc.admin import AdminServicer
from pannier_sidecar.rpc.api import create_api
from pannier_sidecar.rpc.replies import encode_hit, value_of, version_of
from pannier_sidecar.rpc.transport import Server
from pannier_sidecar.tasks import TaskGroup
from pannier_sidecar.workers.eviction import Sweeper, keep_warm
from pannier_sidecar.workers.preload import report_hot_keys, warm_start
from pannier_sidecar.workers.regions import RegionFollower

log = structlog.get_logger()

# How many Redis timeouts the first reads may wait for the fleet, and a stop for its farewells.
PATIENCE_TIMEOUTS = 3
# How long a stop waits for applications to fill their leases. The application may be gone already,
# and Kubernetes may have left the sidecar only 2 s.
FILL_PATIENCE = 1.0
FILL_CHECK_INTERVAL = 0.01


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.member = f"{socket.gethostname().partition(' ')[0]}-{secrets.token_hex(4)}"
        l1 = L1(settings.l1.max_bytes, settings.l1.max_entries)
        trust = Trust(settings.max_invalidation_delay)
        self.cache = Cache(
            Context(
                l1,
                trust,
                settings.limits,
                time.monotonic,
                Random(),
                encode_hit,
                version_of,
                value_of,
            )
        )
        self.redis: RedisFleet | None = None
        if settings.redis is not None:
            self.redis = RedisFleet(self.cache, settings, settings.redis, self.member)
        self.fleet: Fleet = self.redis or Alone(self.cache, self.member, time.time_ns() // 1000)
        self._patience = PATIENCE_TIMEOUTS * settings.redis.timeout if settings.redis else 0
        dependencies = Dependencies(self.cache, self.fleet, self.redis, self._crashed, TaskGroup())
        self.namespaces = Namespaces(dependencies, settings, self._patience)
        self.reloads = Reloads()
        self.addresses = asyncio.Future[tuple[list[str], str]]()
        """Where the API and the ops port are bound, once they are."""
        self.until_stopping = TaskGroup(self._crashed)
        """Work that ends before the calls are drained."""
        self._tasks = TaskGroup(self._crashed)
        self._server_stats = ServerStats(self.redis) if self.redis else None
        self._regions: list[RegionFollower] = []
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._crash: BaseException | None = None

    def stop(self) -> None:
        self._stopping.set()

    async def run(self) -> None:
        settings = self.settings
        api = self._create_api()
        ops = self._create_ops(api.options.shed_counts)
        async with AsyncExitStack() as stack:
            if settings.tracing is not None:
                self._trace(api, settings.tracing, stack)
            stack.push_async_callback(self._wind_down)
            stack.push_async_callback(ops.stop)
            listening = await api.start(settings.listen)
            stack.push_async_callback(self._drain, api)
            ops_address = await ops.start(settings.ops_listen)
            self._tasks.spawn(self._run_in_background())
            log.info("serving", listen=listening, ops_listen=ops_address, member=self.member)
            self.addresses.set_result((listening, ops_address))
            await self._stopping.wait()
            log.info("stopping")
        if self._crash is not None:
            raise self._crash

    async def reload(self, wanted: Settings) -> None:
        """Applies what can change while it runs. After a SettingsError, nothing has changed."""
        await self._ready.wait()
        settings, waiting = reloaded(self.settings, wanted)
        names = await self.namespaces.reload(settings)
        old, self.settings = self.settings, settings
        if settings.l1 != old.l1:
            self.cache.context.l1.resize(settings.l1.max_bytes, settings.l1.max_entries)
        if settings.log_level != old.log_level:
            set_log_level(settings.log_level)
        if waiting:
            log.warning("these settings keep their old values until a restart", settings=waiting)
        log.info("reloaded the settings", **names)
        self.reloads.applied += 1
        self.reloads.is_refused, self.reloads.needs_restart = False, bool(waiting)

    def _create_api(self) -> Server:
        settings = self.settings
        api = create_api(settings, self.cache, self.fleet, self._ready)
        AdminServicer(self.cache, self.namespaces.runtimes, self.redis, self.member).add_to(api)
        api.options.tls = settings.tls
        if settings.token is not None:
            api.options.token = settings.token.get_secret_value().encode()
        return api

    def _create_ops(self, shed_counts: dict[str, int]) -> OpsServer:
        runtimes, region = self.namespaces.runtimes, self.settings.region
        collector = SidecarCollector(
            self.cache, runtimes, self.redis, self._server_stats, self.reloads, region, shed_counts
        )
        return OpsServer(collector.lines)

    def _trace(self, api: Server, settings: TracingSettings, stack: AsyncExitStack) -> None:
        from pannier_sidecar.ops.tracing import OtelTracer

        spans.tracer = tracer = OtelTracer(settings, self.member)
        api.options.around_calls = tracer.call
        stack.push_async_callback(tracer.close)
        stack.callback(setattr, spans, "tracer", spans.Tracer())

    async def _run_in_background(self) -> None:
        tasks, redis = self._tasks, self.redis
        tasks.spawn(self.cache.run_sweeps(), self.cache.run_prewarms())
        if redis is not None:
            others = self.settings.other_regions.items()
            self._regions = [RegionFollower(redis, name, its) for name, its in others]
            tasks.spawn(*redis.tasks(), *(region.run() for region in self._regions))
            tasks.spawn(keep_warm(redis), Sweeper(redis).run())
        # Reads before the first attempt to join would stampede around Redis.
        await self.namespaces.listen()
        await self.namespaces.start_workers()
        self._ready.set()
        if self._server_stats is not None:
            tasks.spawn(self._server_stats.run())
        if redis is not None and self.settings.warm_start.max_keys:
            tasks.spawn(warm_start(redis), report_hot_keys(redis))

    async def _drain(self, api: Server) -> None:
        await self.until_stopping.cancel()
        grace, began = self.settings.shutdown_grace, time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(FILL_PATIENCE, grace / 2)):
                namespaces = self.cache.namespaces.values()
                while any(each.client_leases.is_busy for each in namespaces):
                    await asyncio.sleep(FILL_CHECK_INTERVAL)
        for namespace in self.cache.namespaces.values():
            namespace.reader.stop_lending()
        await api.stop(max(began + grace - time.monotonic(), 0))

    async def _wind_down(self) -> None:
        await self.until_stopping.cancel()
        await self.namespaces.end_calls()
        if self.redis is not None and self.addresses.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience):
                    resignations = (region.resign() for region in self._regions)
                    await asyncio.gather(self.namespaces.resign(), *resignations)
            await self.redis.leave(max(self._patience, self.settings.shutdown_grace))
        await self._tasks.cancel()
        await self.namespaces.stop_workers()
        await self.namespaces.close()
        if self.redis is not None:
            self.redis.topology.close()

    def _crashed(self, error: BaseException) -> None:
        """Stops the sidecar, which cannot keep its promises once it has lost a part."""
        self._crash = self._crash or error
        self.stop()


# The daemon as a process: its signals, its settings file and its last words.


# The default of 700 is less than one batch of misses makes, so the collector would walk them all.
YOUNG_OBJECTS = 10_000


def serve(settings: Settings, source: SettingsSource) -> bool:
    """Runs until SIGTERM or SIGINT, and returns False after a crash. Raises if it cannot start."""
    configure_logging(settings.log_level)
    return uvloop.run(_serve(settings, source))


async def _serve(settings: Settings, source: SettingsSource) -> bool:
    loop, daemon, hung_up = asyncio.get_running_loop(), Daemon(settings), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, daemon.stop)
    loop.add_signal_handler(signal.SIGHUP, hung_up.set)
    daemon.until_stopping.spawn(_watch(source, hung_up), _reload(daemon, source, hung_up))
    # What exists now lives for good, so no collection needs to look at it again.
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        await daemon.run()
    except Exception:
        if not daemon.addresses.done():
            raise
        log.exception("stopped, because a part of the sidecar failed")
        return False
    log.info("stopped")
    return True


async def _watch(source: SettingsSource, is_due: asyncio.Event) -> None:
    while True:
        await source.wait_for_change()
        is_due.set()


def _read(source: SettingsSource) -> Settings:
    """Loads the settings. Any failure is a SettingsError, so that no file stops a sidecar."""
    try:
        return source.load()
    except SettingsError:
        raise
    except Exception as error:
        log.exception("reading the settings failed")
        raise SettingsError(f"the file cannot be read: {type(error).__name__}") from None


async def _reload(daemon: Daemon, source: SettingsSource, is_due: asyncio.Event) -> None:
    while await is_due.wait():
        is_due.clear()
        try:
            await daemon.reload(_read(source))
        except SettingsError as error:
            daemon.reloads.refused += 1
            daemon.reloads.is_refused = True
            problems = str(error).splitlines()
            log.error("refused the new settings; the old ones stay", problems=problems)
