"""Runs each stress case against a sidecar process of its own, while a bystander reads from it."""

import argparse
import asyncio
import sys
import tempfile
import time
import traceback
from pathlib import Path

import uvloop

from tests.long.stress.cases import CASES
from tests.long.stress.stage import Stage
from tests.long.vitals import memory, unfinished
from tests.stress.profiles import L1_BY_PROFILE, render_profile
from tests.support.world import World
from tests.transport.interop import allow_many_sockets

KILL_AT_MIB = 1500
CASE_SECONDS = 120
SLOWEST_HIT = 2


async def cap_memory(stage):
    while all(memory(pod) < KILL_AT_MIB for pod in stage.running):
        await asyncio.sleep(0.02)
    raise MemoryError(f"a sidecar passed {KILL_AT_MIB} MiB")


async def run_case(stage, case):
    """Prints the case's figures, and returns what is wrong."""
    began = time.monotonic()
    async with asyncio.timeout(CASE_SECONDS), asyncio.TaskGroup() as group:
        cap = group.create_task(cap_memory(stage))
        endings = await stage.run(case)
        seconds, pod = time.monotonic() - began, stage.pods[0]
        while await unfinished(pod):
            await asyncio.sleep(0.1)
        cap.cancel()
    peak, slowest = max(memory(each, "VmHWM") for each in stage.running), stage.stop_bystander()
    allowed = stage.profile.allowed_mib(await pod.metric("cache_l1_memory_bytes"))
    print(
        f"{case.__name__:36}{seconds:5.1f} s",
        f" RSS {stage.first_mib:.0f} > {peak:.0f} > {memory(pod):.0f} MiB",
        f"of {allowed:.0f}  slowest hit {slowest * 1000:.0f} ms  {dict(endings)}",
        flush=True,
    )
    lines = [line for each in stage.pods for line in each.logs()]
    checks = {
        f"it peaked above {allowed:.0f} MiB": peak > allowed,
        f"a hit took over {SLOWEST_HIT} s": slowest > SLOWEST_HIT,
        "it logged an error": any(line["level"] == "error" for line in lines),
    }
    return [problem for problem, is_so in checks.items() if is_so]


def describe(error):
    return "".join(traceback.format_exception(error, limit=-1, chain=False)[1:]).strip()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--profile", choices=L1_BY_PROFILE, default="default", help="the chart's")
    args = parser.parse_args()
    names, profile = args.cases or CASES, render_profile(args.profile)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    allow_many_sockets()
    has_failed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            async with World(Path(folder)) as world:
                try:
                    problems = await run_case(Stage(world, profile), CASES[name])
                except* Exception as group:
                    problems = [describe(error) for error in group.exceptions]
        for problem in problems:
            has_failed = True
            print(f"FAILED: {name}: {problem}", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
