import asyncio
import inspect
import time
from contextlib import contextmanager

from examples.shortener.local_postgres import free_port, reservations

__all__ = ["eventually", "free_port", "growth_by_turn", "outlast", "releasing_ports"]


async def eventually(check, within=20):
    """Polls until `check`, plain or async, returns something true, and returns that."""
    deadline = asyncio.get_running_loop().time() + within
    while True:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert asyncio.get_running_loop().time() < deadline, f"never true: {check}"
        await asyncio.sleep(0.005)


async def outlast(seconds):
    """Waits until a TTL or a bound of `seconds`, which has begun by now, is surely over.

    A plain sleep is not enough. uvloop's timers can fire a millisecond early, and Redis keeps a key
    through the whole of its last millisecond.
    """
    over_at = time.monotonic() + seconds + 0.002
    while (left := over_at - time.monotonic()) > 0:
        await asyncio.sleep(max(left, 0.001))


@contextmanager
def releasing_ports():
    """Gives back the ports that `free_port` reserves meanwhile, or a long run would use them up."""
    earlier = len(reservations)
    try:
        yield
    finally:
        while len(reservations) > earlier:
            reservations.pop().close()


@contextmanager
def growth_by_turn(read):
    """Yields a list of how much `read()` has grown in each turn of the loop."""
    loop, growths = asyncio.get_running_loop(), []

    def look(last):
        nonlocal looking
        growths.append((count := read()) - last)
        looking = loop.call_soon(look, count)

    looking = loop.call_soon(look, read())
    try:
        yield growths
    finally:
        looking.cancel()
