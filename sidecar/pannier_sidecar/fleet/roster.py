"""The names of the sidecars that run or ran lately. A value holds only its sidecar's short tag."""

import asyncio
from contextlib import suppress

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.cache.provenance import tag_of_member
from pannier_sidecar.fleet.log.members import list_members
from pannier_sidecar.fleet.redis.connection import Refused
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import Session

SIGN = Script("sign_roster")
# About 300 kB of Redis when it is full.
MAX_NAMES = 2_000
# A sidecar signs again, so that it stays among the newest, and in case Redis has lost the roster.
INTERVAL = 300.0
RETRY_INTERVAL = 1.0


async def keep_on_roster(connections: ConnectionManager, member: str) -> None:
    while True:
        try:
            session = await connections.next_session()
            with suppress(Refused):
                await session.main.run(SIGN, (session.keys.roster,), member, MAX_NAMES)
        except Unavailable:
            await asyncio.sleep(RETRY_INTERVAL)
        else:
            await asyncio.sleep(INTERVAL)


async def names_by_tag(session: Session) -> dict[int, list[str]]:
    """Rarely, two names have the same tag."""
    signed = await session.main.call("ZRANGE", session.keys.roster, -MAX_NAMES, -1)
    present = (await list_members(session)).trust_left
    names: dict[int, list[str]] = {}
    for name in sorted({*present, *(each.decode(errors="replace") for each in signed)}):
        names.setdefault(tag_of_member(name), []).append(name)
    return names
