"""One sidecar: wires the parts together, starts them, reloads them, and stops them in order."""

import asyncio
import gc
import secrets
import signal
import socket
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from random import Random

import structlog
import uvloop

from pannier_sidecar.build import describe_build
from pannier_sidecar.cache import spans
from pannier_sidecar.cache.alone import Alone
from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.namespace import Cache, Namespace
from pannier_sidecar.cache.ports import Fleet
from pannier_sidecar.cache.provenance import LoadIds
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import Trust
from pannier_sidecar.config.changes import reloaded
from pannier_sidecar.config.fields import is_local
from pannier_sidecar.config.load import SettingsError, SettingsSource
from pannier_sidecar.config.settings import MIB, Settings, TracingSettings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.server_stats import ServerStats
from pannier_sidecar.ops.logs import configure_logging, set_log_level
from pannier_sidecar.ops.metrics import Reloads, SidecarCollector
from pannier_sidecar.ops.server import OpsServer
from pannier_sidecar.redis_proxy.proxy import RedisProxy
from pannier_sidecar.rpc.admin import AdminServicer
from pannier_sidecar.rpc.api import create_api
from pannier_sidecar.rpc.replies import encode_hit, value_of, version_of
from pannier_sidecar.rpc.transport import Server
from pannier_sidecar.tasks import TaskGroup, wait_at_most
from pannier_sidecar.workers.channel import ChannelRelay
from pannier_sidecar.workers.eviction import Sweeper, keep_warm
from pannier_sidecar.workers.preload import report_hot_keys, warm_start
from pannier_sidecar.workers.regions import RegionFollower
from pannier_sidecar.workers.runtime import Backend, NamespaceRuntime

log = structlog.get_logger()

# How many Redis timeouts the first reads may wait for the fleet, and a stop for its farewells.
PATIENCE_TIMEOUTS = 3
# How long a stop waits for applications to fill their leases. The application may be gone already,
# and Kubernetes may have left the sidecar only 2 s.
FILL_PATIENCE = 1.0
FILL_CHECK_INTERVAL = 0.01
# A namespace, its channel and its key prefix. A relay outlives every other change.
Subscription = tuple[str, str, str]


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
                LoadIds(self.member, Random()),
            )
        )
        self.redis: RedisFleet | None = None
        if settings.redis is not None:
            self.redis = RedisFleet(self.cache, settings, settings.redis, self.member)
        self.fleet: Fleet = self.redis or Alone(self.cache, self.member, time.time_ns() // 1000)
        self._patience = PATIENCE_TIMEOUTS * settings.redis.timeout if settings.redis else 0
        self._has_workers = not (settings.job and settings.redis)
        """A job's pod ends at any moment, and may lack the origins that workers would call."""
        self.has_lost_invalidations = False
        self._origin_writes = TaskGroup()
        """The Sets under way, which outlive their callers and their namespace."""
        self._runtimes: dict[str, NamespaceRuntime] = {}
        for name in settings.namespaces:
            self._add_namespace(name)
        self._relays: dict[Subscription, tuple[ChannelRelay, TaskGroup]] = {}
        self._old_backends = TaskGroup(self._crashed)
        """Each task closes a backend once its last call has ended."""
        self.reloads = Reloads()
        self.addresses = asyncio.Future[tuple[list[str], str]]()
        """Where the API and the ops port are bound, once they are."""
        self.until_stopping = TaskGroup(self._crashed)
        """Work that ends before the calls are drained."""
        self._tasks = TaskGroup(self._crashed)
        self._server_stats = ServerStats(self.redis) if self.redis else None
        self.redis_proxy: RedisProxy | None = None
        if settings.redis_proxy is not None:
            self.redis_proxy = RedisProxy(settings.redis_proxy, self.cache.context, self._tasks)
        self._regions: list[RegionFollower] = []
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._crash: BaseException | None = None

    def stop(self) -> None:
        self._stopping.set()

    async def run(self) -> None:
        settings = self.settings
        api = self._create_api()
        ops = self._create_ops(api.budget.shed_counts)
        async with AsyncExitStack() as stack:
            if settings.tracing is not None:
                self._trace(api, settings.tracing, stack)
            stack.push_async_callback(self._wind_down)
            stack.push_async_callback(ops.stop)
            listening = await api.start(settings.listen)
            stack.push_async_callback(self._drain, api)
            where: dict[str, object] = {"listen": listening}
            if self.redis_proxy is not None:
                await self.redis_proxy.start()
                where["redis_proxy"] = self.redis_proxy.addresses
            ops_address = await ops.start(settings.ops_listen)
            self._tasks.spawn(self._run_in_background())
            log.info("serving", **where, ops_listen=ops_address, member=self.member)
            if settings.allow_plaintext and not all(is_local(each) for each in settings.listen):
                log.warning("the API is served beyond loopback in plain text: for development only")
            self.addresses.set_result((listening, ops_address))
            await self._stopping.wait()
            log.info("stopping")
        if self._crash is not None:
            raise self._crash

    async def reload(self, wanted: Settings) -> None:
        """Applies what can change while it runs. After a SettingsError, nothing has changed."""
        await self._ready.wait()
        old = self.settings
        settings, waiting = reloaded(old, wanted)
        names = await self._change_namespaces(settings)
        if settings.l1 != old.l1:
            self.cache.context.l1.resize(settings.l1.max_bytes, settings.l1.max_entries)
        if self.redis_proxy and settings.redis_proxy and settings.redis_proxy != old.redis_proxy:
            self.redis_proxy.copies.set_prefixes(settings.redis_proxy.cache)
            names["redis_proxy_cache"] = settings.redis_proxy.cache
        if settings.log_level != old.log_level:
            set_log_level(settings.log_level)
        if waiting:
            log.warning("these settings keep their old values until a restart", settings=waiting)
        log.info("reloaded the settings", **names)
        self.reloads.applied += 1
        self.reloads.is_refused, self.reloads.needs_restart = False, bool(waiting)

    async def _change_namespaces(self, settings: Settings) -> dict[str, list[str]]:
        """Adds, changes and removes namespaces, and names them. A SettingsError changes none."""
        old, new, runtimes = self.settings.namespaces, settings.namespaces, self._runtimes
        added = [name for name in new if name not in old]
        changed = [name for name in new if name in old and new[name] != old[name]]
        removed = [name for name in old if name not in new]
        has_new_audit = settings.audit != self.settings.audit
        for name in (*added, *changed):
            await self._rehearse(name, settings)
        await asyncio.gather(*(runtimes[name].stop_workers() for name in (*changed, *removed)))
        redis, admit = self.redis, None
        if redis is not None and added:
            admit = await redis.follower.repairer.prepare_for(
                {name: new[name] for name in added}, redis.connections.session
            )

        # No `await` until every namespace has its new settings and its marks.
        self.settings = settings
        if redis is not None:
            redis.settings = settings
        for name in added:
            self._add_namespace(name)
        if admit is not None:
            admit()
        for name in changed:
            self._old_backends.spawn(runtimes[name].reconfigure(settings))
        for name in removed:
            self._old_backends.spawn(runtimes.pop(name).remove())
            del self.cache.namespaces[name]

        if self._has_workers:
            for name in (*added, *changed):
                runtimes[name].start_workers()
            for name in new if has_new_audit else (*added, *changed):
                await runtimes[name].restart_audit(settings)
        await self._update_relays()
        return {"added": added, "changed": changed, "removed": removed}

    async def _rehearse(self, name: str, settings: Settings) -> None:
        """Raises a SettingsError if the namespace could not run, and changes nothing."""
        try:
            context = replace(self.cache.context, l1=L1(MIB), listeners=[])
            store = Store(name, settings.namespaces[name], context, None)
            await Backend(store, settings, self.fleet).closing.aclose()
        except Exception as error:
            log.exception("cannot set a namespace up", namespace=name)
            problem = f"namespaces.{name}: cannot be set up: {type(error).__name__}"
            raise SettingsError(problem) from None

    def _add_namespace(self, name: str) -> None:
        its = self.settings.namespaces[name]
        store = Store(name, its, self.cache.context, self.fleet.l2(name, its))
        self.cache.namespaces[name] = namespace = Namespace(store, self.fleet, self._origin_writes)
        self._runtimes[name] = NamespaceRuntime(namespace, self.settings, self.fleet, self._crashed)

    async def _update_relays(self) -> None:
        """Starts a relay for each new channel, waits for their first attempts, and ends the old."""
        if (redis := self.redis) is None:
            return
        namespaces = (self.settings.namespaces if self._has_workers else {}).items()
        wanted = {(n, its.channel, its.channel_key_prefix) for n, its in namespaces if its.channel}
        for subscription in wanted - self._relays.keys():
            relay, tasks = ChannelRelay(redis, *subscription[:2]), TaskGroup(self._crashed)
            self._relays[subscription] = relay, tasks
            tasks.spawn(relay.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                await redis.connections.attempted.wait()
                for relay, _ in self._relays.values() if redis.connections.is_connected else ():
                    await relay.attempted.wait()
        for subscription in self._relays.keys() - wanted:
            relay, tasks = self._relays[subscription]
            with suppress(TimeoutError):
                await wait_at_most(relay.resign(), self._patience)
            await tasks.cancel()
            del self._relays[subscription]

    def _create_api(self) -> Server:
        settings = self.settings
        api = create_api(settings, self.cache, self.fleet, self._ready)
        proxy = self.redis_proxy.copies if self.redis_proxy else None
        redis, stats = self.redis, self._server_stats
        AdminServicer(self.cache, self._runtimes, redis, stats, self.member, proxy).add_to(api)
        api.options.tls = settings.tls
        if settings.token is not None:
            api.options.token = settings.token.get_secret_value().encode()
        return api

    def _create_ops(self, shed_counts: dict[str, int]) -> OpsServer:
        context, runtimes, region = self.cache.context, self._runtimes, self.settings.region
        collector = SidecarCollector(
            context,
            runtimes,
            self.redis,
            self._server_stats,
            self.reloads,
            region,
            shed_counts,
            self.redis_proxy,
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
            tasks.spawn(*redis.tasks())
        if redis is not None and self._has_workers:
            others = self.settings.other_regions.items()
            self._regions = [RegionFollower(redis, name, its) for name, its in others]
            tasks.spawn(*(region.run() for region in self._regions))
            tasks.spawn(keep_warm(redis), Sweeper(redis).run())
        # Reads before the first attempt to join would stampede around Redis.
        await self._update_relays()
        if self._has_workers:
            for runtime in self._runtimes.values():
                runtime.start_workers()
                await runtime.restart_audit(self.settings)
        self._ready.set()
        if self._server_stats is not None:
            tasks.spawn(self._server_stats.run())
        if redis is not None and self._has_workers and self.settings.warm_start.max_keys:
            tasks.spawn(warm_start(redis), report_hot_keys(redis))

    async def _drain(self, api: Server) -> None:
        await self.until_stopping.cancel()
        grace, proxy = self.settings.shutdown_grace, self.redis_proxy
        await asyncio.gather(self._drain_api(api, grace), *([proxy.stop(grace)] if proxy else []))

    async def _drain_api(self, api: Server, grace: float) -> None:
        began = time.monotonic()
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
        runtimes, relays = self._runtimes.values(), self._relays.values()
        # Cutting loads and writes short gives their leases back.
        await self._origin_writes.cancel()
        for runtime in runtimes:
            runtime.namespace.close()
        await self._old_backends.cancel()
        if self.redis is not None and self.addresses.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience):
                    await asyncio.gather(
                        *(relay.resign() for relay, _ in relays),
                        *(runtime.resign() for runtime in runtimes),
                        *(region.election.resign() for region in self._regions),
                    )
            has_logged_all = await self.redis.leave(self.settings.shutdown_grace, self._patience)
            self.has_lost_invalidations = not has_logged_all
        await self._tasks.cancel()
        await asyncio.gather(
            *(tasks.cancel() for _, tasks in relays),
            *(runtime.stop_workers() for runtime in runtimes),
        )
        await asyncio.gather(*(runtime.backend.closing.aclose() for runtime in runtimes))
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
    """Runs until SIGTERM or SIGINT. Raises if it cannot start.

    Returns False after a crash, or if it took invalidations with it.
    """
    configure_logging(settings.log_level)
    log.info("starting", version=describe_build())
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
    return not daemon.has_lost_invalidations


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
