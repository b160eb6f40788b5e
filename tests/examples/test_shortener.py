import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil

from tests.support.postgres import binary
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


async def redirect_of(link):
    async with aiohttp.request("GET", link, allow_redirects=False) as reply:
        return reply.headers.get("Location", reply.status)


async def both_lead_to(pods, code, target):
    async def is_so():
        return [await redirect_of(f"{pod}/{code}") for pod in pods] == [target] * 2

    await eventually(is_so)


async def test_an_update_typed_in_psql_changes_the_redirect():
    command = [sys.executable, "-m", "examples.shortener"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as example:
        try:
            *pods, dsn = (example.stdout.readline().split()[-1] for _ in range(3))
            children = psutil.Process(example.pid).children()

            def psql(sql):
                subprocess.run([binary("psql"), "-X", dsn, "-c", sql], check=True)

            await both_lead_to(pods, "docs", "https://example.com/docs")
            async with aiohttp.request("POST", pods[0], data="https://example.com/long\n") as reply:
                code = re.fullmatch(f"{pods[0]}/(.+)\n", await reply.text())[1]
            async with aiohttp.request("POST", pods[0], data="javascript:alert(1)") as reply:
                assert reply.status == 400
            await both_lead_to(pods, code, "https://example.com/long")
            for target in ("https://example.com/new", "https://example.com/newer"):
                psql(f"UPDATE links SET url = '{target}' WHERE code = 'docs'")
                await both_lead_to(pods, "docs", target)
            psql(f"DELETE FROM links WHERE code = '{code}'")
            await both_lead_to(pods, code, 404)
        finally:
            example.terminate()
    assert example.returncode == 0
    assert [child.is_running() for child in children] == [False] * 6
