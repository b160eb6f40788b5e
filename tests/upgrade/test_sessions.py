"""What Django stored through the client and sidecar of 0.2.0 opens in this version."""

import asyncio
import subprocess
import sys

from benchmarks.support.versions import WORKING_TREE
from tests.support.sidecar import NAMESPACE

SITE = f"""
import sys
import django
from django.conf import settings

options = {{"namespace": "{NAMESPACE}"}}
backend = {{"BACKEND": "pannier.django.PannierCache", "LOCATION": sys.argv[1], "OPTIONS": options}}
settings.configure(SECRET_KEY="test", CACHES={{"default": backend}})
django.setup()
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache

LONG_KEY = "k" * 300
"""
WRITE = """
session = SessionStore()
session["user"] = "ada"
session.save()
cache.add(LONG_KEY, 56, None)
cache.incr(LONG_KEY)
print(session.session_key, end="")
"""
READ = """
print(SessionStore(sys.argv[2])["user"], cache.incr(LONG_KEY), end="")
"""


async def run(version, code, *arguments):
    command = [sys.executable, "-P", "-c", SITE + code, *arguments]
    return await asyncio.to_thread(
        subprocess.check_output, command, env=version.environment(), text=True
    )


async def test_a_session_and_a_counter_outlast_the_upgrade(world, redis, last_release):
    old = await world.sidecar_process(redis, launch={"env": last_release.environment()})
    session_key = await run(last_release, WRITE, old.address)
    await old.terminate()
    new = await world.sidecar(redis)
    await new.invalidate(all=True, copies_only=True)
    assert await run(WORKING_TREE, READ, new.address, session_key) == "ada 58"
