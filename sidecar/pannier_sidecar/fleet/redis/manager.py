"""The fleet's session with Redis, over which this sidecar follows the log and sends heartbeats."""

import asyncio
from contextlib import closing, suppress

import structlog

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.members import Inbox
from pannier_sidecar.fleet.redis.cluster import ClusterSession, Watermarks
from pannier_sidecar.fleet.redis.connection import FIRST_PAUSE, Address, unheeded
from pannier_sidecar.fleet.redis.fitness import report_fitness
from pannier_sidecar.fleet.redis.reconnector import Reconnector
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.fleet.redis.topology import Cluster, Topology
from pannier_sidecar.tasks import wait_at_most

log = structlog.get_logger()

# Three heartbeats in a row may be lost before trust runs out.
BEATS_PER_DELAY = 4
# How often the quiet connections are shown to be alive, and replicas and shards are looked for.
BEATS_PER_CHECK = 8
# Nobody gains trust during a roll call, so its end is looked for more often.
ROLL_CALL_INTERVAL = 0.1


class ConnectionManager(Reconnector[Session]):
    def __init__(
        self, topology: Topology, follower: Follower, inbox: Inbox, member: str, context: Context
    ) -> None:
        super().__init__(topology, "Redis is away")
        self.rejoined_at = float("-inf")
        self._follower = follower
        self._inbox = inbox
        self._member = member
        self._trust, self._clock = context.trust, context.clock
        self._interval = context.trust.delay / BEATS_PER_DELAY
        self._catch_up_patience = min(topology.settings.timeout, context.trust.delay / 2)
        self._gave_up_at = NEVER
        """When reads last waited in vain for this sidecar to catch up."""
        self._watermarks = Watermarks(topology.keys, follower)
        self._next_sync: asyncio.Future[None] | None = None
        """What callers of `sync` wait for, until a heartbeat is sent for them."""
        self._sync_under_way: asyncio.Future[None] | None = None

    def session(self) -> Session:
        """The session, if what is read through it can be believed."""
        session = super().session()
        if not self._follower.is_sound:
            raise Unavailable("the invalidation log is being repaired")
        return session

    async def sync(self) -> Session:
        """Waits for a heartbeat that is sent after this call, connecting first if need be."""
        if self._next_sync is None:
            self._next_sync = unheeded(asyncio.get_running_loop().create_future())
        self._follower.must_beat.set()
        await asyncio.shield(self._next_sync)
        return self.session()

    def may_catch_up(self) -> bool:
        """Whether a heartbeat may be all that reads lack, as after a pause of this process."""
        has_tried = self._gave_up_at > self._trust.until - self._trust.delay
        return self.is_connected and not (self._follower.absent_members or has_tried)

    async def catch_up(self) -> None:
        """Waits briefly for a heartbeat. If none comes, `may_catch_up` is false until one does."""
        try:
            await wait_at_most(self.sync(), self._catch_up_patience)
        except (TimeoutError, Unavailable):
            self._gave_up_at = self._clock()

    async def _attempt(self) -> None:
        self._begin_sync()
        try:
            with closing(self._new_session(await self._topology.primary())) as session:
                await self._join(session)
                await self._keep_beating(session)
        except BaseException as error:
            if (sync := self._sync_under_way) is not None:
                self._sync_under_way = None
                sync.set_exception(Unavailable(str(error) or "the sidecar is stopping"))
            raise

    def _new_session(self, address: Address) -> Session:
        if isinstance(self._topology, Cluster):
            return ClusterSession(self._topology, address, self._watermarks, self._interval)
        return Session(self._topology, address)

    async def _keep_beating(self, session: Session) -> None:
        loop, follower = asyncio.get_running_loop(), self._follower
        beats, began = 0, loop.time()
        while True:
            if follower.is_sound:
                self._announce()
                if (sync := self._sync_under_way) is not None:
                    self._sync_under_way = None
                    sync.set_result(None)
            longest = ROLL_CALL_INTERVAL if follower.absent_members else self._interval
            await self._pause(began + min(self._interval, longest) - loop.time())
            self._begin_sync()
            began, beats = loop.time(), beats + 1
            if beats % BEATS_PER_CHECK == 0:
                session.inbox.call("PING")
                session.writer.call("PING")
                session.spawn(session.look_for_replicas())
                session.spawn(session.look_for_hidden_shards())
            await follower.beat(session)

    async def _join(self, session: Session) -> None:
        follower = self._follower
        await session.open_as_member(self._member, self._inbox.receive)
        await follower.beat(session)
        session.spawn(follower.tail(session))
        session.spawn(report_fitness(session.main))
        await session.start()
        if self.attempted.is_set():
            self.rejoined_at = asyncio.get_running_loop().time()
        log.info("joined the fleet", redis=session.main.name, member=self._member)
        # The next heartbeat then fails at once, and a new session is opened.
        session.on_close = follower.must_beat.set
        if session.failure is not None:
            raise session.failure
        self._trust.regained_at = self._clock()
        self._offer(session)

    def _begin_sync(self) -> None:
        if self._sync_under_way is None:
            self._sync_under_way, self._next_sync = self._next_sync, None
            self._follower.must_beat.clear()

    async def _back_off(self, seconds: float) -> None:
        # A caller of `sync` may cut the pause short, but not to nothing.
        await asyncio.sleep(FIRST_PAUSE / 10)
        await self._pause(seconds)

    async def _pause(self, seconds: float) -> None:
        if self._next_sync is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._follower.must_beat.wait()
