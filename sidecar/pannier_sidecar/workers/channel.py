"""Turns a plain pub/sub channel's messages into logged invalidations.

Pub/sub loses what nobody hears, so every sidecar listens and keeps the latest messages, while one
elected sidecar, the relay, logs them. The relay publishes unique beats on a second channel. Once
it has logged every message that came before a beat, it records that beat as the checkpoint.

A successor that was listening at the checkpoint logs the messages that it kept since. Any other
cannot know what was missed, and invalidates the namespace's copies.
"""

import asyncio
from collections import deque
from contextlib import closing, suppress

import structlog

from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation, Unavailable
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.log.entries import new_nonce
from pannier_sidecar.fleet.redis.connection import Address, Backoff, Connection
from pannier_sidecar.tasks import Wakeup
from pannier_sidecar.workers.election import Election, Outcome

log = structlog.get_logger()

# As shares of max_invalidation_delay: the time between beats, and the election's term and grace. A
# dead relay is replaced after TERM, or after TERM + GRACE if nobody heard its checkpoint.
BEAT, TERM, GRACE = 1 / 8, 1 / 2, 1 / 4
# The beat with which a relay says that it has resigned.
LEAVING = "-"
# Past these bounds a listener forgets what it kept, and so cannot resume from an old checkpoint.
MAX_KEPT_KEYS = 100_000
MAX_KEPT_BEATS = 64


class RecentMessages:
    """The keys that one subscription has heard, in stretches that each begin with a beat."""

    def __init__(self) -> None:
        self._stretches: deque[tuple[str, list[str]]] = deque([("", [])], MAX_KEPT_BEATS)

    def beats(self) -> list[str]:
        return [beat for beat, _ in self._stretches if beat]

    def keys(self) -> list[str]:
        return [key for _, keys in self._stretches for key in keys]

    def add_key(self, key: str) -> None:
        if sum(len(keys) for _, keys in self._stretches) >= MAX_KEPT_KEYS:
            self._stretches = deque([("", [])], MAX_KEPT_BEATS)
        self._stretches[-1][1].append(key)

    def add_beat(self, beat: str, checkpoint: str) -> None:
        self._stretches.append((beat, []))
        beats = [beat for beat, _ in self._stretches]
        if checkpoint in beats:
            # One stretch more than is needed: Cluster nodes may order beats and keys differently.
            for _ in range(beats.index(checkpoint) - 1):
                self._stretches.popleft()


class ChannelRelay:
    def __init__(self, fleet: RedisFleet, namespace: str, channel: str) -> None:
        self.attempted = asyncio.Event()
        self._fleet = fleet
        self._namespace = namespace
        self._channel = channel
        self._prefix = fleet.settings.namespaces[namespace].channel_key_prefix.encode()
        self._max_key_bytes = fleet.settings.limits.max_key_bytes
        self._delay = fleet.settings.max_invalidation_delay
        role = f"relay:{namespace}:{channel}"
        self._election = Election(fleet, role, TERM * self._delay, GRACE * self._delay)
        self._beats_channel = fleet.topology.keys.control(role)
        self._now = fleet.cache.context.clock
        self._heard = RecentMessages()
        self._is_relaying = False
        self._turn_due_at = self._beat_heard_at = 0.0
        self._wakeup = Wakeup()
        self._is_stopping = False
        self._has_resigned = asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(self._keep_listening(), self._watch_for_silence())

    async def _watch_for_silence(self) -> None:
        """Keeps invalidating the namespace while no sidecar can listen, as any key may change."""
        patience = (TERM + GRACE) * self._delay
        self._beat_heard_at = self._now()
        while not self._is_stopping:
            wait = self._beat_heard_at + patience - self._now()
            if wait <= 0:
                wait = patience
                with suppress(Unavailable):
                    # Winning shows that there is no relay. This sidecar cannot be it, and resigns.
                    outcome = await self._election.stand(is_resigning=True)
                    wait = outcome.wait or patience
                    if not outcome.wait:
                        self._invalidate_all()
            await asyncio.sleep(wait)

    async def _keep_listening(self) -> None:
        backoff = Backoff()
        while not self._is_stopping:
            address = (await self._fleet.connections.next_session()).address
            try:
                await self._listen(address)
            except Unavailable as failure:
                log.warning("not listening", namespace=self._namespace, reason=failure.message)
            self.attempted.set()
            await asyncio.sleep(backoff.pause())

    async def resign(self) -> None:
        """Hands the relay over at a checkpoint that even the newest listener has heard."""
        self._is_stopping = True
        if self._is_relaying:
            self._has_resigned.clear()
            self._wakeup.set()
            await self._has_resigned.wait()

    async def _listen(self, address: Address) -> None:
        with closing(await self._fleet.topology.connect(address)) as connection:
            self._heard = RecentMessages()
            connection.on_message = self._hear
            connection.on_close = lambda _: self._wakeup.set()
            # In this order, so that whoever hears a beat also hears the keys after it.
            await connection.call("SUBSCRIBE", self._channel)
            await connection.call("SUBSCRIBE", self._beats_channel)
            self._turn_due_at = 0
            while not self._is_stopping:
                if (await self._fleet.connections.next_session()).address != address:
                    return
                if self._now() >= self._turn_due_at:
                    await self._stand(connection)
                self.attempted.set()
                await self._wakeup.sleep(self._turn_due_at - self._now())
                await connection.call("PING")

    async def _stand(self, connection: Connection) -> None:
        """Takes the relay over if it is free, and keeps it for as long as possible."""
        self._turn_due_at = self._now() + BEAT * self._delay
        try:
            with suppress(Unavailable):
                beat = new_nonce()
                if not (outcome := await self._take_turn(beat, "")).wait:
                    await self._relay(connection, beat, has_gap=not outcome.can_resume)
        finally:
            self._is_relaying = False
            self._has_resigned.set()

    async def _relay(self, connection: Connection, beat: str, *, has_gap: bool) -> None:
        self._is_relaying = True
        if has_gap:
            self._invalidate_all()
        else:
            self._submit(self._heard.keys())
        is_last = False
        while True:
            await connection.call("PING")  # By its answer, all before the beat has been heard.
            await self._fleet.writer.drain()
            self.attempted.set()
            if is_last:
                await self._take_turn(LEAVING, beat)
                return
            if not self._is_stopping:
                await self._wakeup.sleep(BEAT * self._delay)
            if not self._fleet.connections.session().keeps_order:
                # A key from before the beat may have come through a slower shard than the PING.
                await self._fleet.writer.drain()
            checkpoint, beat, is_last = beat, new_nonce(), self._is_stopping
            if not (await self._take_turn(beat, checkpoint)).can_resume:
                return

    async def _take_turn(self, beat: str, checkpoint: str) -> Outcome:
        """Stands for the role, and publishes the beat if it has won."""
        outcome = await self._election.stand(
            checkpoint, self._heard.beats(), is_resigning=beat == LEAVING
        )
        if outcome.wait:
            self._turn_due_at = self._now() + outcome.wait
        else:
            session = self._fleet.connections.session()
            await session.main.call("PUBLISH", self._beats_channel, f"{beat} {checkpoint or '-'}")
        return outcome

    def _invalidate_all(self) -> None:
        log.info("nobody was listening without a break; invalidating", namespace=self._namespace)
        copies = Invalidation(self._namespace, all=True, source="pubsub", spared_from=COPIES_ONLY)
        self._fleet.writer.submit(copies)

    def _hear(self, channel: bytes, message: bytes) -> None:
        if channel == self._beats_channel.encode():
            beat, _, checkpoint = message.decode(errors="replace").partition(" ")
            if beat == LEAVING:
                self._turn_due_at = 0
                self._wakeup.set()
            else:
                self._turn_due_at = self._now() + TERM * self._delay
                self._beat_heard_at = self._now()
                self._heard.add_beat(beat, checkpoint)
        elif key := self._key_of(message):
            self._heard.add_key(key)
            if self._is_relaying:
                self._submit([key])

    def _key_of(self, message: bytes) -> str | None:
        """Returns the key that a message names, or None if no cached key can have that name."""
        key = message.removeprefix(self._prefix)
        if message.startswith(self._prefix) and len(key) <= self._max_key_bytes:
            with suppress(UnicodeDecodeError):
                return key.decode()
        return None

    def _submit(self, keys: list[str]) -> None:
        if keys:
            self._fleet.writer.submit(Invalidation(self._namespace, keys, source="pubsub"))
