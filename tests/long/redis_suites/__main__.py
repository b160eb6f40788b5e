"""Each part runs on a new Redis, and then on another behind a sidecar that caches every key.

The suites also dial fixed ports, and tell Redis to replicate from them. So `make redis-suites` runs
this in a network namespace of its own, where they can reach nothing else.
"""

import argparse
import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from tests.support.resp import start_proxy
from tests.support.world import World

DIFFERENCES = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())["difference"]
PART_SECONDS = 900
PASSED = "passed"
# A heartbeat would now and then fall into a test that watches every command.
RARE_HEARTBEATS = {"max_invalidation_delay": 4 * PART_SECONDS}


class RedisUnit:
    """One file of Redis's own suite. The suite itself leaves out what needs a server of its own."""

    database = 9
    # It fails on any external server, and leaves a setting that fails the tests after it.
    _NEEDS_PID = "SRANDMEMBER with a dict containing long chain"
    _OUTCOME = re.compile(
        r"^\[ok\]: (?P<passed>.*) \(\d+ ms\)$|^\[err\]: (?P<failed>.*?)(?: in tests/\S+\.tcl)?$"
        r"|^\[(?P<stopped>TIMEOUT|exception)\]",
        re.MULTILINE,
    )

    def __init__(self, source, name):
        self.source, self.name = source, name

    @classmethod
    def all_in(cls, source):
        for program in "redis-cli", "redis-benchmark":
            (source / "src" / program).symlink_to(shutil.which(program))
        names = subprocess.check_output(["./runtest", "--list-tests"], cwd=source, text=True)
        return [cls(source, name) for name in names.split()]

    def command(self, port, log):
        options = f"--host 127.0.0.1 --port {port} --single {self.name} --durable --timeout 120"
        return ["./runtest", *options.split(), "--no-latency", "--skiptest", self._NEEDS_PID]

    def outcomes(self, log):
        outcomes, seen = {}, Counter()
        for match in self._OUTCOME.finditer(log.read_text(errors="replace")):
            seen[test := match[match.lastgroup]] += 1
            outcomes[test if seen[test] == 1 else f"{test} #{seen[test]}"] = match.lastgroup
        return outcomes


class RedisPy:
    """The files of redis-py's suite that use one plain server, in one protocol."""

    database = 0
    _SUBJECTS = """cache command_parser commands connection_pool cwe_404 encoding function hash lock
        monitor multiprocessing pipeline pubsub scripting"""
    _MARKERS = "not (onlycluster or redismod or replica or ssl or cp_integration)"
    _ENDINGS = {"failure": "failed", "error": "failed", "skipped": "skipped"}  # noqa: RUF012

    def __init__(self, source, protocol):
        self.source, self.name, self._protocol = source, f"redis-py/resp{protocol}", protocol

    @classmethod
    def all_in(cls, source):
        return [cls(source, protocol) for protocol in (2, 3)]

    def command(self, port, log):
        url = f"redis://127.0.0.1:{port}/{self.database}"
        files = [
            path.relative_to(self.source)
            for subject in self._SUBJECTS.split()
            for path in sorted(self.source.glob(f"tests/**/test_{subject}.py"))
            if path.parent.name in ("tests", "test_asyncio")
        ]
        options = f"--redis-url={url} --redis-mod-url={url} --protocol={self._protocol} --tb=short"
        log.with_suffix(".xml").unlink(missing_ok=True)
        report = f"--junit-xml={log.with_suffix('.xml')}"
        return [
            sys.executable,
            "-m",
            "pytest",
            *options.split(),
            report,
            "-m",
            self._MARKERS,
            *files,
        ]

    def outcomes(self, log):
        outcomes = {}
        for case in ElementTree.parse(log.with_suffix(".xml")).iter("testcase"):
            endings = [self._ENDINGS[child.tag] for child in case if child.tag in self._ENDINGS]
            outcomes[f"{case.get('classname')}.{case.get('name')}"] = min(endings, default=PASSED)
        return outcomes


async def run(part, log, *, through_proxy):
    """Returns each test's outcome, and how many reads L1 answered with no read in Redis."""
    with tempfile.TemporaryDirectory() as scratch:
        async with World(Path(scratch)) as world:
            redis = await world.redis("enable-debug-command yes", "enable-protected-configs yes")
            if not through_proxy:
                return await run_on(redis.port, part, log), 0
            # L1 answers only the database of its URL.
            upstream = {"url": f"{redis.url}/{part.database}"}
            sidecar = await start_proxy(world, upstream, process=True, more=RARE_HEARTBEATS)
            outcomes = await run_on(sidecar.proxy_port, part, log)
            shutil.copy(sidecar.log_file, log.with_suffix(".sidecar.log"))
            reads, misses = [
                await sidecar.metric(f"cache_proxy_{n}_total") for n in ("read", "miss")
            ]
            return outcomes, round(reads - misses)


async def run_on(port, part, log):
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *part.command(port, log),
            cwd=part.source,
            env=os.environ | {"TERM": "dumb"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        await asyncio.wait_for(process.wait(), PART_SECONDS)
    finally:
        # Redis's suite starts writers, which a test that fails leaves running.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return part.outcomes(log)


def is_listed(part, test):
    return any(
        part.name.startswith(difference["part"]) and test in difference["tests"]
        for difference in DIFFERENCES
    )


async def compare(part, logs):
    """Prints the part's counts and differences, and returns the counts."""
    name = part.name.replace("/", "-")
    control, _ = await run(part, logs / f"{name}-redis.log", through_proxy=False)
    if not control:
        return Counter()
    proxied, hits = await run(part, logs / f"{name}-proxy.log", through_proxy=True)
    counts, lines = Counter({"L1 hits": hits}), []
    for test in control | proxied:
        before, after = control.get(test, "not run"), proxied.get(test, "not run")
        if before == after:
            counts[f"{after} on both"] += 1
        else:
            kind = "listed" if is_listed(part, test) else "unexpected"
            counts[kind] += 1
            lines.append(f"  {kind}: {test}: {before} on Redis, {after} through the proxy")
    print(f"{part.name:32} {describe(counts)}", *lines, sep="\n", flush=True)
    return counts


def describe(counts):
    return ", ".join(f"{count} {what}" for what, count in counts.items())


def unpack(archive, folder):
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    return source


async def run_suite(suite, archive, options):
    """Returns what is wrong."""
    total = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        (path,) = (options.folder / "sources").glob(archive)
        parts = suite.all_in(unpack(path, Path(scratch)))
        parts = [part for part in parts if part.name.startswith(tuple(options.only))]
        for part in parts:
            total.update(await compare(part, options.folder))
    if not parts:
        return None
    print(f"{path.name}: {describe(total)}", flush=True)
    checks = {
        "has differences that are not listed": total["unexpected"],
        # A suite that is broken fails alike on both.
        "mostly fails": total["passed on both"] <= total["failed on both"],
        "stopped early on Redis": total["stopped on both"],
        "had no read answered from L1": options.only == [""] and not total["L1 hits"],
    }
    return [f"{path.name} {problem}." for problem, is_found in checks.items() if is_found]


async def main():
    parser = argparse.ArgumentParser(prog="make redis-suites")
    parser.add_argument("folder", type=lambda name: Path(name).resolve(), help="holds sources/")
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the parts' names")
    options = parser.parse_args()
    results = [
        await run_suite(RedisUnit, "redis_*.orig.tar.gz", options),
        await run_suite(RedisPy, "redis-*.tar.gz", options),
    ]
    if results == [None, None]:
        parser.error("--only names no part: try unit/type/string or redis-py")
    if problems := [problem for result in results for problem in result or ()]:
        sys.exit("\n".join([*problems, f"The logs are in {options.folder}."]))


asyncio.run(main())
