"""For `pannier top`: a namespace's misses, loads, Sets and memory by key prefix.

The prefixes are learned anew from the keys at hand, so nothing is kept between two calls.
"""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from time import monotonic
from typing import TypeVar

from pannier.v1 import admin_pb2 as pb
from pannier_sidecar.cache.prefixes import Prefixes
from pannier_sidecar.cache.store import Store

Item = TypeVar("Item")

MAX_SAMPLED_ENTRIES = 2000
# The work goes on for this long, and then hits get their turn.
SECONDS_PER_TURN = 0.001
# Two keys show which part varies.
MISSED_KEYS_SHOWN = 2
TOO_LARGE_KEYS_SHOWN = 5
_SESSION_ID = re.compile(r"django\.contrib\.sessions\.cache(?:d_db)?(.+)", re.DOTALL)
# A random ID is a long run of these characters, less any words that lead it.
_LONG_RUN = re.compile(r"(?:/?[a-z]{3,}[/_-])*([A-Za-z0-9+/_-]{20,})")
# Random text often switches between digits, letters and capitals. Words and numbers seldom do.
_SWITCH = re.compile(r"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])|[a-z](?=[A-Z])")
_LEAST_SWITCHES = 4
# Enough to tell two keys apart.
_ID_CHARACTERS_SHOWN = 8


def secrets_in(key: str) -> list[tuple[int, int]]:
    """Where the key has a session's ID or another random ID, with which a reader might log in."""
    if session := _SESSION_ID.search(key):
        return [session.span(1)]
    return [
        (run.start(1) + _ID_CHARACTERS_SHOWN, run.end())
        for run in _LONG_RUN.finditer(key)
        if len(_SWITCH.findall(run[1])) >= _LEAST_SWITCHES
    ]


def shown(key: str) -> str:
    """The key with no secrets, for output that names keys unasked and is pasted for others."""
    for start, end in reversed(secrets_in(key)):
        key = f"{key[:start]}...{key[end:]}"
    return key


async def by_prefix(store: Store, count: int) -> list[pb.KeyPrefixStats]:
    """The prefixes with the most misses, and those with the most memory: up to `count` of each."""
    now, stats, entries = store.context.clock(), store.stats, len(store.table)
    missed, missed_seconds = stats.missed_keys.latest(now)
    loaded, loaded_seconds = stats.loaded_keys.latest(now)
    written, written_seconds = stats.set_keys.latest(now)
    sample = store.table.sample(MAX_SAMPLED_ENTRIES)
    held = [row async for row in _in_turns(sample) if row]
    prefix_of = await _learn([*missed, *loaded, *written, *(key for key, _ in held)])

    rows = defaultdict[str, pb.KeyPrefixStats](pb.KeyPrefixStats)
    misses, keys = Counter(map(prefix_of.__getitem__, missed)), Counter[str]()
    for key in dict.fromkeys(missed):
        keys[prefix := prefix_of[key]] += 1
        if keys[prefix] <= MISSED_KEYS_SHOWN:
            rows[prefix].missed_keys.append(shown(key))
    for prefix, times in misses.items():
        rows[prefix].misses_per_second = times / missed_seconds
        rows[prefix].misses_per_key = times / keys[prefix]
    for prefix, times in Counter(map(prefix_of.__getitem__, loaded)).items():
        rows[prefix].loads_per_second = times / loaded_seconds
    for prefix, times in Counter(map(prefix_of.__getitem__, written)).items():
        rows[prefix].sets_per_second = times / written_seconds
    for prefix, weights in _weights_by_prefix(held, prefix_of).items():
        rows[prefix].entries = len(weights) * entries // len(held)
        rows[prefix].memory_bytes = sum(weights) * entries // len(held)
    for prefix, row in rows.items():
        row.prefix = prefix
    return _foremost(rows.values(), count)


def too_large(store: Store) -> list[pb.TooLargeValue]:
    """The last few keys whose values were too large, newest first."""
    now, values = store.context.clock(), dict[str, pb.TooLargeValue]()
    for key, size, at in reversed(store.absences.too_large):
        value = pb.TooLargeValue(key=shown(key), value_bytes=size, age_seconds=now - at)
        values.setdefault(key, value)
    return list(values.values())[:TOO_LARGE_KEYS_SHOWN]


async def _learn(keys: list[str]) -> dict[str, str]:
    """Each key's prefix. That is known only once all of them have been seen."""
    prefixes, distinct = Prefixes(), dict.fromkeys(keys)
    async for key in _in_turns(distinct):
        prefixes.of(key)
    return {key: prefixes.of(key) async for key in _in_turns(distinct)}


def _weights_by_prefix(
    held: list[tuple[str, int]], prefix_of: Mapping[str, str]
) -> dict[str, list[int]]:
    weights = defaultdict(list)
    for key, weight in held:
        weights[prefix_of[key]].append(weight)
    return weights


def _foremost(rows: Iterable[pb.KeyPrefixStats], count: int) -> list[pb.KeyPrefixStats]:
    by_memory = sorted(rows, key=lambda row: -row.memory_bytes)
    largest = {row.prefix for row in by_memory[:count]}
    by_misses = sorted(by_memory, key=lambda row: -row.misses_per_second)
    return [row for rank, row in enumerate(by_misses) if rank < count or row.prefix in largest]


async def _in_turns(items: Iterable[Item]) -> AsyncIterator[Item]:
    pause_at = monotonic() + SECONDS_PER_TURN
    for item in items:
        yield item
        if monotonic() >= pause_at:
            await asyncio.sleep(0)
            pause_at = monotonic() + SECONDS_PER_TURN
