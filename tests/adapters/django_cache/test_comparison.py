"""The same random calls on PannierCache and on RedisCache, by three callers on two pods.

Every answer must be equal. Where the manual says that Pannier leaves a key absent, the test
evicts that key from RedisCache, so it also fails if that protection is missing.
"""

import hashlib
import itertools
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
from asgiref.sync import async_to_sync
from django.core.cache.backends.base import DEFAULT_TIMEOUT
from django.core.cache.backends.redis import RedisCache
from django.core.cache.utils import make_template_fragment_key
from django.db import connection, transaction

from pannier.django import PannierCache, tolerant
from tests.adapters.transactions.support import set_up_django

pytestmark = pytest.mark.filterwarnings("ignore::django.core.cache.CacheKeyWarning")

SEEDS, STEPS = 12, 250
ABSENT = "absent"
FRAGMENT = make_template_fragment_key("menu")
# The keys of a pair are equal, or nearly so.
KEY_PAIRS = [
    (7, "7"),
    ("", " "),
    ("a", "A"),
    ("x\0\n", "x\0"),
    ("\N{LATIN SMALL LETTER E WITH ACUTE}", "e\N{COMBINING ACUTE ACCENT}"),
    ("\N{BASKET}" * 247, "\N{BASKET}" * 248),
    ("k" * 1510 + "1", "k" * 1510 + "2"),
    ("{a}*", "%7Ba%7D*"),
]
KEY_FUNCTIONS = [
    None,
    lambda key, prefix, version: str(key),
    lambda key, prefix, version: hashlib.sha256(f"{version}:{key}".encode()).hexdigest(),
]
LASTING = [DEFAULT_TIMEOUT, None, 600, 600.7, "600", 10**12]
EXPIRED = [0, -1, 0.5]


def outcome(cache, method, is_async, *args):
    call = async_to_sync(getattr(cache, f"a{method}")) if is_async else getattr(cache, method)
    try:
        return call(*args)
    except ValueError:
        return "no such key"
    except (TypeError, redis.ResponseError):
        return "not a counter"


class Caller:
    """A thread with its own database, and what the manual says that it remembers."""

    def __init__(self, cache):
        self.cache, self.thread, self.block = cache, ThreadPoolExecutor(1), ExitStack()
        self.missed_at, self.added, self.repeats = {}, set(), {}
        self.began_at, self.has_written = None, False
        self.sql("CREATE TABLE rows (n int)")

    def run(self, function, *args):
        return self.thread.submit(function, *args).result(60)

    def sql(self, statement):
        self.run(lambda: connection.cursor().execute(statement).close())

    def close(self):
        self.run(self.block.close)
        self.thread.shutdown()


class History:
    def __init__(self, seed, stock, callers):
        self.random, self.stock, self.callers = random.Random(seed), stock, callers
        self.keys = [FRAGMENT, *KEY_PAIRS[seed % len(KEY_PAIRS)]]
        self.name = stock.make_key
        self.clock = itertools.count(1)
        self.deleted_at, self.changed_at = defaultdict(int), defaultdict(int)
        self.protections = Counter()

    def step(self):
        weights = {
            self.read: 8,
            self.get_many: 2,
            self.set: 5,
            self.set_many: 1,
            self.add: 3,
            self.incr: 2,
            self.touch: 1,
            self.delete: 6,
            self.clear: 0.5,
            self.copy: 3,
            self.go_on: 6,
        }
        (action,) = self.random.choices(list(weights), weights.values())
        action(self.random.choice(self.callers), self.random.choice(self.keys))

    def read(self, caller, key):
        if key == FRAGMENT:  # Only Django misses one, in `copy`.
            self.compare_all()
            return
        call = self.random.choice([("get", key, ABSENT), ("has_key", key)])
        self.note_read(caller, key, self.both(caller, *call) not in (ABSENT, False))

    def get_many(self, caller, _):
        keys = list({self.name(key): key for key in self.keys[1:]}.values())
        found = self.both(caller, "get_many", keys)
        for key in keys:
            self.note_read(caller, key, key in found)

    def set(self, caller, key, timeout=None):
        timeout = timeout or self.timeout()
        self.both(caller, "set", key, self.value(), timeout)
        self.note_set(caller, key, timeout)

    def set_many(self, caller, key):
        timeout, keys = self.timeout(), {key, FRAGMENT}
        self.both(
            caller, "set_many", {key: self.value() for key in self.keys if key in keys}, timeout
        )
        for each in keys:
            self.note_set(caller, each, timeout)

    def add(self, caller, key):
        timeout = self.timeout()
        call = "add", key, self.value(), timeout
        if self.was_deleted_since_miss(caller, key) and timeout not in EXPIRED:
            self.protections["add"] += 1
            assert self.ours(caller, *call) is False
        elif self.both(caller, *call) and timeout not in EXPIRED:
            caller.added.add(self.name(key))
            self.note_write(caller, key)

    def incr(self, caller, key):
        if not isinstance(self.both(caller, self.random.choice(["incr", "decr"]), key, 3), str):
            self.note_write(caller, key)

    def touch(self, caller, key):
        redis, name = self.stock._cache.get_client(), self.name(key)
        if redis.ttl(name) > 5 * 365 * 86_400:
            redis.persist(name)  # Pannier takes so long a timeout for none.
        self.both(caller, "touch", key, timeout := self.timeout())
        if timeout in EXPIRED:
            self.note_gone(caller, key)

    def delete(self, caller, key):
        self.both(caller, *self.random.choice([("delete", key), ("delete_many", [key])]))
        self.note_delete(caller, key)

    def clear(self, caller, _):
        self.both(caller, "clear")
        for key in self.keys:
            self.note_gone(caller, key)

    def copy(self, caller, key):
        """Another caller may change the key during the load. A writer's transaction then ends."""
        value, cached = self.value(), self.stock.get(key, ABSENT)
        since = caller.began_at or next(self.clock)
        caller.missed_at.pop(self.name(key), None)

        def load():
            other = self.random.choice([each for each in self.callers if each is not caller])
            if (chance := self.random.random()) < 0.2:
                self.delete(other, key)
            elif chance < 0.4:
                self.set(other, key, 600)
            return value

        if key != FRAGMENT:
            got = caller.run(caller.cache.get_or_set, key, load)
        elif (got := self.ours(caller, "get", key, ABSENT)) == ABSENT:
            self.ours(caller, "set", key, got := load())
        assert got == (value if cached == ABSENT else cached)
        if cached != ABSENT:
            return
        is_committed = True
        if is_held := caller.has_written:
            self.compare_all()
            is_committed = self.end_transaction(caller)
        if is_committed and self.changed_at[self.name(key)] < since:
            if is_held and self.as_newcomer(caller.cache.get, key, ABSENT) == ABSENT:
                self.protections["as if evicted"] += 1
            else:
                self.stock.set(key, value)
        else:
            self.protections["copy" if is_committed else "rollback"] += 1
            self.changed_at[self.name(key)] = next(self.clock)

    def go_on(self, caller, _):
        """Ends a request, or takes the next step of a transaction."""
        if caller.began_at is None and self.random.random() < 0.3:
            caller.run(caller.cache.close)
            caller.missed_at, caller.added = {}, set()
        elif caller.began_at is None:
            caller.run(caller.block.enter_context, transaction.atomic())
            caller.sql("SELECT n FROM rows")
            caller.began_at = next(self.clock)
        elif not caller.has_written and self.random.random() < 0.8:
            caller.sql("INSERT INTO rows VALUES (1)")
            caller.has_written = True
        else:
            self.end_transaction(caller)

    def end_transaction(self, caller):
        """Returns whether it was committed."""
        is_committed = self.random.random() < 0.7
        caller.run(transaction.set_rollback, not is_committed)
        caller.run(caller.block.close)
        for key in caller.repeats.values() if caller.has_written and is_committed else ():
            self.protections["repeat"] += self.stock.delete(key)
            self.note_gone(caller, key)
        caller.began_at, caller.has_written, caller.repeats = None, False, {}
        return is_committed

    def compare_all(self):
        for caller in self.callers[:2]:
            ours = self.as_newcomer(caller.cache.get_many, self.keys)
            assert ours == self.stock.get_many(self.keys)

    def as_newcomer(self, function, *args):
        with ThreadPoolExecutor(1) as newcomer:
            return newcomer.submit(function, *args).result()

    def ours(self, caller, method, *args):
        self.is_async = self.random.random() < 0.25
        return caller.run(outcome, caller.cache, method, self.is_async, *args)

    def both(self, caller, method, *args):
        ours = self.ours(caller, method, *args)
        assert ours == outcome(self.stock, method, self.is_async, *args), (method, args)
        return ours

    def value(self):
        number = next(self.clock) * 1000
        return self.random.choice([number, number, number + 0.5, 10**30 + number, [number, None]])

    def timeout(self):
        return self.random.choice(LASTING * 3 + EXPIRED)

    def was_deleted_since_miss(self, caller, key):
        name = self.name(key)
        return caller.missed_at.pop(name, float("inf")) < self.deleted_at[name]

    def note_read(self, caller, key, is_hit):
        caller.missed_at.pop(self.name(key), None)
        if not is_hit:
            caller.missed_at[self.name(key)] = next(self.clock)

    def note_set(self, caller, key, timeout):
        if timeout in EXPIRED:
            self.note_delete(caller, key)
        elif self.was_deleted_since_miss(caller, key):
            self.protections["set"] += self.stock.delete(key)
            self.changed_at[self.name(key)] = next(self.clock)
        else:
            self.note_write(caller, key)

    def note_write(self, caller, key):
        caller.missed_at.pop(name := self.name(key), None)
        caller.repeats.pop(name, None)
        self.changed_at[name] = next(self.clock)

    def note_delete(self, caller, key):
        self.note_gone(caller, key)
        if (name := self.name(key)) in caller.added:
            caller.added.remove(name)
        elif caller.began_at:
            caller.repeats[name] = key

    def note_gone(self, caller, key):
        caller.missed_at.pop(name := self.name(key), None)
        self.deleted_at[name] = self.changed_at[name] = next(self.clock)


def play(seed, fleet, redis_server):
    settings = {"KEY_PREFIX": "shop", "KEY_FUNCTION": KEY_FUNCTIONS[seed % len(KEY_FUNCTIONS)]}
    stock = RedisCache(f"{redis_server.url}/2", settings)
    options = {"OPTIONS": {"timeout": 30, "wait_for_fleet": True}}
    pods = [PannierCache(each.address, settings | options) for each in fleet]
    stock.clear()
    pods[0].clear()
    history = History(seed, stock, [Caller(pod) for pod in (*pods, pods[0])])
    with ExitStack() as stack:
        for caller in history.callers:
            stack.callback(caller.close)
        for step in range(STEPS):
            try:
                history.step()
                if step % 10 == 9:
                    history.compare_all()
            except AssertionError as error:
                error.add_note(f"seed {seed}, step {step}")
                raise
    return history.protections


def test_every_difference_from_redis_cache_is_a_documented_one(fleet, redis_server, monkeypatch):
    set_up_django()
    monkeypatch.setattr(tolerant, "FLEET_WAIT_SECONDS", 30)
    protections = sum((play(seed, fleet, redis_server) for seed in range(SEEDS)), Counter())
    # A copy may always be missing, as if Redis had evicted it, but that must be rare.
    assert protections.pop("as if evicted", 0) <= 1
    assert protections.keys() == {"set", "add", "repeat", "copy", "rollback"}
