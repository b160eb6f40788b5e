"""Runs `pannier` with a wrong wall clock and, if asked, with one safeguard taken out.

SIGUSR2 steps the clock from ahead to behind, or back.
"""

import inspect
import os
import signal
import sys
import textwrap
import time
from types import SimpleNamespace


def skew_wall_clock(seconds):
    from grpc.aio import _utils

    # gRPC hands its deadlines to C code, whose clock stays true.
    _utils.time = SimpleNamespace(time=time.time)
    true_ns = time.time_ns

    def step(*_):
        nonlocal seconds
        seconds = -seconds

    time.time_ns = lambda: true_ns() + int(seconds * 1e9)
    time.time = lambda: time.time_ns() / 1e9
    signal.signal(signal.SIGUSR2, step)


def without_lease_check():
    """Redis takes a fill from anybody."""
    from hashlib import sha1

    from pannier_sidecar.fleet.l2 import END_LEASE

    check = "if holder ~= load_id or now >= expires_at + 0 then"
    assert check in END_LEASE.source
    forgery = (
        "if action == 'fill' then\n"
        "epoch = string.match(redis.call('XREVRANGE', 'pannier:{pannier}:log', '+', '-',"
        " 'COUNT', 1)[1][2][2], '%x+')\n"
        "granted_at = digits(now)\n"
        f"else{check}"
    )
    END_LEASE.source = END_LEASE.source.replace(check, forgery)
    END_LEASE.sha = sha1(END_LEASE.source.encode()).hexdigest()


def without_flight_revocation():
    """A load under way stays the key's flight through an invalidation."""
    from pannier_sidecar.cache.read import Reader

    assert Reader.revoke
    Reader.revoke = lambda *_: None


def without_trust_check():
    """One heartbeat is believed for ever."""
    from pannier_sidecar.cache.validity import Trust

    until = Trust.until
    Trust.until = property(
        until.__get__, lambda trust, time: until.__set__(trust, time + 1e6 if time > 0 else time)
    )


def without_mark_check():
    """An atomic operation takes a value for alive whatever has become of its tags."""
    from pannier_sidecar.cache.validity import Marks

    assert Marks.alive_from
    Marks.alive_from = lambda *_, **__: 0


def without_epoch_in_a_lease():
    """A slow load's value joins the epoch in which the load ends."""
    from pannier_sidecar.fleet.l2 import RedisL2

    rewrite(RedisL2.fill, "lease.epoch", "self._follower.epoch")
    rewrite(RedisL2._decode, "its_epoch == followed", "True")


def without_reading_own_entries():
    """The follower leaves this sidecar's entries to its writer, which may have given up on them."""
    from pannier_sidecar.fleet.log.follower import Follower

    is_own = """self._member.encode() in entry.data and b'"confirm":' not in entry.data"""
    rewrite(Follower._apply_one, "entry.nonce in self.recent.unread", is_own)


def without_ordering_a_batch():
    """A batch's token is that of the script that was sent last, whichever ran last."""
    from pannier_sidecar.fleet.log.writer import Writer

    rewrite(Writer._write, "sorted(appended, key=_position_of)", "appended")


def without_provisional_values():
    """A value that was loaded while Redis was away lasts like any other."""
    from pannier_sidecar.cache.flight import judge

    rewrite(judge, "entry.recheck_at = NEVER", "pass")


def without_own_writes_on_the_port():
    """A write through the port leaves its copies to Redis's report."""
    from pannier_sidecar.redis_proxy.copies import Copies

    assert Copies.note_returned
    Copies.note_returned = lambda *_: None


def without_trust_check_on_the_port():
    """One PING on the tracking connection is believed until that closes."""
    from pannier_sidecar.redis_proxy.tracker import Tracker

    rewrite(Tracker._beat, "sent_at + self._delay\n", "sent_at + 1e6\n")


def without_expiry_on_the_port():
    """A copy lasts until Redis reports that its key has expired."""
    from pannier_sidecar.redis_proxy import copies

    until = copies._until
    copies._until = lambda sent_at, _: until(sent_at, -1)


def rewrite(function, old, new):
    """Replaces a piece of the function's source, for all of its callers."""
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{function.__qualname__} no longer has {old!r}"
    exec(source.replace(old, new), function.__globals__, scope)
    function.__code__ = scope[function.__name__].__code__


SAFEGUARDS = {
    "epoch in a lease": without_epoch_in_a_lease,
    "reading own entries": without_reading_own_entries,
    "ordering a batch": without_ordering_a_batch,
    "provisional values": without_provisional_values,
    "mark check": without_mark_check,
    "lease check": without_lease_check,
    "flight revocation": without_flight_revocation,
    "trust check": without_trust_check,
    "port's own writes": without_own_writes_on_the_port,
    "port's trust check": without_trust_check_on_the_port,
    "port's expiry": without_expiry_on_the_port,
}

if __name__ == "__main__":
    skew_wall_clock(float(os.environ["CHAOS_SKEW"]))
    if safeguard := os.environ["CHAOS_WITHOUT"]:
        SAFEGUARDS[safeguard]()
    from pannier_sidecar.cli.main import main

    assert main.__code__.co_filename.startswith(os.environ["CHAOS_TREE"]), "the wrong version"
    sys.exit(main())
