"""The namespaces that a sidecar runs, and the way from one set of them to another."""

import asyncio
from contextlib import suppress

import structlog

from pannier_sidecar.config.load import SettingsError
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.daemon.runtime import Dependencies, NamespaceRuntime
from pannier_sidecar.tasks import TaskGroup
from pannier_sidecar.workers.channel import ChannelRelay

log = structlog.get_logger()

# A namespace, its channel and its key prefix. A relay outlives every other change.
Subscription = tuple[str, str, str]


class Namespaces:
    def __init__(self, dependencies: Dependencies, settings: Settings, patience: float) -> None:
        self.runtimes = {
            name: NamespaceRuntime(dependencies, name, settings) for name in settings.namespaces
        }
        self._dependencies = dependencies
        self._settings = settings
        self._patience = patience
        self._relays: dict[Subscription, tuple[ChannelRelay, TaskGroup]] = {}
        self._draining = TaskGroup(dependencies.on_crash)

    async def listen(self) -> None:
        """Starts a relay for each channel that lacks one, and waits for their first attempts."""
        if (redis := self._dependencies.redis) is None:
            return
        for subscription in self._subscriptions() - self._relays.keys():
            relay, tasks = (
                ChannelRelay(redis, *subscription[:2]),
                TaskGroup(self._dependencies.on_crash),
            )
            self._relays[subscription] = relay, tasks
            tasks.spawn(relay.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                await redis.connections.attempted.wait()
                for relay, _ in self._relays.values() if redis.connections.is_connected else ():
                    await relay.attempted.wait()

    async def start_workers(self) -> None:
        for runtime in self.runtimes.values():
            runtime.start_workers()
            await runtime.restart_audit(self._settings)

    async def reload(self, settings: Settings) -> dict[str, list[str]]:
        """Returns which were added, changed and removed. After a SettingsError, none was."""
        old, new = self._settings.namespaces, settings.namespaces
        added = [name for name in new if name not in old]
        changed = [name for name in new if name in old and new[name] != old[name]]
        removed = [name for name in old if name not in new]
        has_new_audit = settings.audit != self._settings.audit
        for name in (*added, *changed):
            await self._rehearse(name, settings)
        await asyncio.gather(*(self.runtimes[name].stop_workers() for name in (*changed, *removed)))
        redis = self._dependencies.redis
        admit = None
        if redis is not None and added:
            admit = await redis.follower.repairer.prepare_for(
                {name: new[name] for name in added}, redis.connections.session
            )

        # No `await` until every namespace has its new settings and its marks.
        self._settings = settings
        if redis is not None:
            redis.settings = settings
        for name in added:
            self.runtimes[name] = NamespaceRuntime(self._dependencies, name, settings)
        if admit is not None:
            admit()
        drains = [self.runtimes[name].reconfigure(settings) for name in changed]
        drains += [self.runtimes.pop(name).remove() for name in removed]
        self._draining.spawn(*drains)

        for name in (*added, *changed):
            self.runtimes[name].start_workers()
        for name in new if has_new_audit else (*added, *changed):
            await self.runtimes[name].restart_audit(settings)
        await self.listen()
        await self._stop_listening(self._relays.keys() - self._subscriptions())
        return {"added": added, "changed": changed, "removed": removed}

    async def end_calls(self) -> None:
        """Cuts loads and writes short, which gives their leases back."""
        await self._dependencies.origin_writes.cancel()
        for runtime in self.runtimes.values():
            runtime.namespace.close()
        await self._draining.cancel()

    async def resign(self) -> None:
        await asyncio.gather(
            *(relay.resign() for relay, _ in self._relays.values()),
            *(runtime.resign() for runtime in self.runtimes.values()),
        )

    async def stop_workers(self) -> None:
        await asyncio.gather(
            *(tasks.cancel() for _, tasks in self._relays.values()),
            *(runtime.stop_workers() for runtime in self.runtimes.values()),
        )

    async def close(self) -> None:
        await asyncio.gather(
            *(runtime.backend.closing.aclose() for runtime in self.runtimes.values())
        )

    async def _rehearse(self, name: str, settings: Settings) -> None:
        try:
            await self._dependencies.rehearse(name, settings)
        except Exception as error:
            log.exception("cannot set a namespace up", namespace=name)
            problem = f"namespaces.{name}: cannot be set up: {type(error).__name__}"
            raise SettingsError(problem) from None

    async def _stop_listening(self, subscriptions: set[Subscription]) -> None:
        for subscription in subscriptions:
            relay, tasks = self._relays[subscription]
            with suppress(TimeoutError):
                await asyncio.wait_for(relay.resign(), self._patience)
            await tasks.cancel()
            del self._relays[subscription]

    def _subscriptions(self) -> set[Subscription]:
        namespaces = self._settings.namespaces.items()
        return {(n, its.channel, its.channel_key_prefix) for n, its in namespaces if its.channel}
