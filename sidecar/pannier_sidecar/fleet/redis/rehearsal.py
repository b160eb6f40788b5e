"""Tries what a sidecar does in Redis, for `pannier doctor`, in a way that no fleet can notice.

It writes only inside one script, to a key of its own that the script removes, and it publishes only
to an inbox of its own.
"""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Iterable, Sequence
from importlib.resources import files
from typing import Any

from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Argument, Connection, Redirected, Refused
from pannier_sidecar.fleet.redis.keys import Keys
from pannier_sidecar.fleet.redis.scripts import Script

TRY_COMMANDS = Script("try_commands")

# Arguments with which each command succeeds while KEY does not exist. The rest take KEY alone.
_ARGUMENTS = {
    "": "TIME",
    "0 MATCH KEY": "SCAN",
    "KEY a": "HDEL HEXISTS HGET HMGET HSTRLEN SET ZREM ZSCORE",
    "KEY 0": "HSCAN PEXPIRE",
    "KEY 0 1": "HINCRBY HSET HSETNX ZADD ZCOUNT ZINCRBY ZRANGE ZREMRANGEBYRANK ZREMRANGEBYSCORE",
    "KEY - +": "XRANGE XREVRANGE",
    "KEY * a a": "XADD",
    "KEY MAXLEN 0": "XTRIM",
    "KEY 1 KEY": "ZUNIONSTORE",
    "USAGE KEY": "MEMORY",
    "COUNT 1 BLOCK 1 STREAMS KEY 0-0": "XREAD",
}
_SAMPLES = {name: words for words, names in _ARGUMENTS.items() for name in names.split()}


def commands_in_scripts(*folder: str) -> list[str]:
    """Read from the scripts themselves, so that the list cannot fall behind them."""
    scripts_at = files("pannier_sidecar.fleet").joinpath("/".join(("lua", *folder)))
    texts = [each.read_text("utf-8") for each in scripts_at.iterdir() if each.is_file()]
    return sorted({"TIME", *re.findall(r"redis\.p?call\('([A-Z]+)'", "".join(texts))})


def _sample(command: str) -> str:
    return f"{command} {_SAMPLES.get(command, 'KEY')}"


class Rehearsal:
    """Notes each refusal and goes on. Any other failure is raised."""

    def __init__(self, keys: Keys, *, is_cluster: bool) -> None:
        self.refused: dict[str, str] = {}
        """Redis's reason, by the command, key or channel that it refused."""
        self.name = f"doctor-{secrets.token_hex(8)}"
        self._keys = keys
        self._is_cluster = is_cluster

    async def attempt(self, what: str, reply: Awaitable[Any], key: str = "") -> Any:
        try:
            return await reply
        except Refused as refusal:
            if key and re.search(r"NOPERM .*\bkeys?\b", refusal.message):
                what = f"using keys such as {key}"
            # A Cluster node checks permissions before it redirects.
            if not (self._is_cluster and isinstance(refusal, Redirected)):
                self.refused.setdefault(what, refusal.message)
            return None

    async def send(self, connection: Connection, *command: Argument) -> None:
        await self.attempt(str(command[0]), connection.call(*command))

    async def commands(self, connection: Connection, names: str, key: str) -> None:
        """For commands that write nothing while their key does not exist."""
        for name in names.split():
            command = [key if word == "KEY" else word for word in _sample(name).split()]
            await self.attempt(name, connection.call(*command), key)

    async def can_run_scripts(self, connection: Connection, key: str) -> bool:
        # The first call carries the source, and the second only its digest.
        for command in ("EVAL", "EVALSHA"):
            if await self.attempt(command, connection.run(scripts.READ_CLOCK, (key,)), key) is None:
                # Every script begins by reading the clock.
                await self.send(connection, "TIME")
                return False
        return True

    async def in_script(
        self, connection: Connection, names: Iterable[str], key: str, others: Sequence[str] = ()
    ) -> None:
        """`key` must be a made-up one, and `others` are the fleet's own keys in its slot."""
        samples = [_sample(name) for name in names if name != "PUBLISH"]  # `notify` tries that.
        reply = connection.run(TRY_COMMANDS, (key, *others), *samples)
        for what, reason in await self.attempt(f"a script that writes {key}", reply, key) or ():
            self.refused.setdefault(what.decode(), reason.decode(errors="replace")[:200])

    async def subscribe(self, connection: Connection, channel: str) -> None:
        await self.attempt(f"SUBSCRIBE to {channel}", connection.call("SUBSCRIBE", channel))

    async def notify(self, connection: Connection, subscriber: Connection, timeout: float) -> None:
        """Subscribes, publishes, and waits for the message."""
        heard, inbox = asyncio.Event(), self._keys.inbox(self.name)
        subscriber.on_message = lambda *_: heard.set()
        await self.subscribe(subscriber, inbox)
        await self.send(connection, "PUBLISH", inbox, "")
        if not self.refused.keys() & {"PUBLISH", f"SUBSCRIBE to {inbox}"}:
            try:
                await asyncio.wait_for(heard.wait(), timeout)
            except TimeoutError:
                self.refused["PUBLISH"] = "it was accepted, but the subscriber heard nothing"
