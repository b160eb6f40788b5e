"""`pannier`, with a census on SIGUSR1 and a stopwatch on SIGUSR2. It can be made to leak."""

import asyncio
import gc
import json
import os
import signal
import sys
import time
from collections import Counter

from pannier_sidecar.cli.main import main

leaked = []


def count_everything(*_):
    if os.environ.get("PLANT_LEAKS"):
        leaked.append(os.urandom(2**21))
        leaked.append(asyncio.ensure_future(asyncio.Event().wait()))
        leaked.append(os.open(os.devnull, os.O_RDONLY))
    gc.collect()
    # A compiled coroutine has no name, but a class of its own.
    coroutines = [task.get_coro() for task in asyncio.all_tasks()]
    tasks = Counter(getattr(it, "__qualname__", type(it).__name__) for it in coroutines)
    objects = Counter(type(thing).__name__ for thing in gc.get_objects())
    report("census", tasks=tasks, objects=objects)


class Stopwatch:
    """Times the loop's turns by CPU time, to which a busy machine adds nothing."""

    timer, longest = None, 0

    def toggle(self, *_):
        asyncio.get_running_loop().call_soon_threadsafe(self._toggle)

    def _toggle(self):
        report("stopwatch", longest_turn=self.longest)
        if self.timer is None:
            self._tick(time.thread_time())
        else:
            self.timer.cancel()
            self.timer, self.longest = None, 0

    def _tick(self, last):
        now = time.thread_time()
        self.longest = max(self.longest, now - last)
        self.timer = asyncio.get_running_loop().call_later(0.001, self._tick, now)


def report(event, **fields):
    line = json.dumps({"event": event, "level": "info", **fields})
    os.write(sys.stderr.fileno(), line.encode() + b"\n")


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, count_everything)
    signal.signal(signal.SIGUSR2, Stopwatch().toggle)
    sys.exit(main())
