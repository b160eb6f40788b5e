"""Uses a client under gevent or eventlet, which patch before or after the client's first call."""

import os
import socket
import sys
from contextlib import suppress

library, order, late_socket = sys.argv[1:]


def patch():
    if library == "gevent":
        import gevent.monkey

        gevent.monkey.patch_all()
        return gevent.spawn, gevent.Greenlet.get
    import eventlet

    eventlet.monkey_patch()
    return eventlet.spawn, eventlet.greenthread.GreenThread.wait


def connect():
    import pannier

    things = pannier.Client(timeout=10, load_timeout=10).namespace("things")
    things.invalidate(all=True)
    things.get("a")
    return pannier, things, pannier.Client(f"unix://{late_socket}", connect_wait=0)


if order == "before":
    spawn, join = patch()
pannier, things, client_of_nothing = connect()
if order == "after":
    spawn, join = patch()
away, loads = client_of_nothing.namespace("things"), []
time = sys.modules["time"]


def load_in_a_crowd(namespace, key, seconds):
    def load(key):
        loads.append(key)
        time.sleep(seconds)
        return b"loaded"

    callers = [spawn(namespace.get_or_load, key, load) for _ in range(10)]
    assert [join(caller) for caller in callers] == [b"loaded"] * 10
    assert loads.count(key) == 1


# The waiters must let the loader run, and its renewals too, since it outlasts its lease.
load_in_a_crowd(things, "slow", 0.8)
load_in_a_crowd(away, "alone", 0.05)
things.set("large", large := os.urandom(1 << 20))
assert things.get("large") == large


def read_own_key(key):
    for _ in range(30):
        assert things.read(key, no_admit=True).value == key.encode()


# Green threads live on in a forked child, in the middle of their calls.
if library == "gevent":
    things.get_or_load_many(list("01234"), lambda keys: {key: key.encode() for key in keys})
    readers = [spawn(read_own_key, key) for key in "01234"]
    time.sleep(0.001)
    child = os.fork()
    for reader in readers:
        join(reader)
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

# A listener that accepts nobody is as silent as a frozen sidecar. The probe is a green thread.
with socket.create_server(("127.0.0.1", 0)) as silent:
    frozen = pannier.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
    with suppress(pannier.Unreachable):
        while True:
            with suppress(pannier.DeadlineExceeded):
                frozen.namespace("things").get("a")
    frozen.close()

with suppress(pannier.Unreachable):
    away.invalidate("large")
os.symlink(os.environ["PANNIER_ADDRESS"].removeprefix("unix://"), late_socket)
while things.get("large"):
    time.sleep(0.01)
