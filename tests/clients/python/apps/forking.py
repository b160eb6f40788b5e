"""Forks in C, with no Python hook, while threads hold all that a client has."""

import asyncio
import ctypes
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

import pannier

fork = ctypes.PyDLL(None).fork if sys.argv[1] == "c" else os.fork
client = pannier.Client(timeout=30)
things = client.namespace("things")
awaited = pannier.AsyncClient(timeout=30, near_cache_bytes=0).namespace("things")
late_socket = sys.argv[2]
away = pannier.Client(f"unix://{late_socket}", connect_wait=0, load_timeout=5).namespace("things")
loop = asyncio.new_event_loop()
held, release = threading.Semaphore(0), threading.Event()


def hold(_=None):
    held.release()
    release.wait()
    return b"parent"


def hold_the_near_cache():
    with client._link.near._lock:
        hold()


def in_child(work):
    if pid := fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def churn():
    key = f"of {os.getpid()}"
    for n in range(30):
        things.set(key, value := b"%d" % n)
        assert things.get(key) == things.get(key) == asyncio.run(awaited.get(key)) == value
    assert away.get_or_load("a", lambda key: b"child") == b"child"


def on_the_parents_loop():
    assert loop.run_until_complete(awaited.get("a")) == b"1"


def after_closing_every_descriptor():
    os.closerange(3, 256)
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(30)]
    churn()
    assert all(os.read(file, 1) == b"" for file in files)


def with_a_kept_invalidation():
    os.symlink(os.environ["PANNIER_ADDRESS"].removeprefix("unix://"), late_socket)
    assert away.get("a") is None


things.set("a", b"1")
assert things.get("a") == loop.run_until_complete(awaited.get("a")) == b"1"
for target, *args in [(away.get_or_load, "a", hold), (hold_the_near_cache,)]:
    threading.Thread(target=target, args=args, daemon=True).start()
    held.acquire()
time.sleep(0.05)  # The threads go on into their waits.
works = [churn, churn, on_the_parents_loop, after_closing_every_descriptor]
assert [os.waitpid(pid, 0)[1] for pid in [in_child(work) for work in works]] == [0] * 4
release.set()
assert things.read("a", no_admit=True).value == loop.run_until_complete(awaited.get("a")) == b"1"
with suppress(pannier.Unreachable):
    away.invalidate("a")
assert os.waitpid(in_child(with_a_kept_invalidation), 0)[1] == 0
