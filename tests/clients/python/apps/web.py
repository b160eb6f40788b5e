"""A WSGI application that uses its clients at import, before its server forks the workers."""

import asyncio
import os
import sys
from contextlib import suppress

import pannier

things = pannier.Client(timeout=30, near_cache_bytes=0).namespace("things")
awaited = pannier.AsyncClient(timeout=30, near_cache_bytes=0).namespace("things")
loop = asyncio.new_event_loop()
things.get_or_load(f"at import in {os.getpid()}", str.encode)
loop.run_until_complete(awaited.get("at import"))
if late_socket := os.environ.get("LATE_SOCKET"):
    with suppress(pannier.Unreachable):
        pannier.Client(f"unix://{late_socket}", connect_wait=0).namespace("things").invalidate("a")
threads_at_import = len(sys._current_frames())


def application(environ, start_response):
    _, kind, key = environ["PATH_INFO"].split("/")
    if kind == "threads":
        values = {b"%d" % threads_at_import}
    elif kind == "async":
        values = {asyncio.run(awaited.get(key))}
    else:
        values = {things.get_or_load(key, str.encode) for _ in range(5)}
    start_response("200 OK", [("Worker", str(os.getpid()))])
    return sorted(values)
