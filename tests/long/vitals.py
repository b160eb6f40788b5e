"""What a sidecar process holds: memory, descriptors, tasks and unfinished work."""

import os
import re
import signal
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import eventually

MIB = 2**20
LONGEST_STALL_MS = 20
PROBED = {"command": ("-m", "tests.long.probe")}
UNFINISHED = (
    "cache_flights",
    "cache_leases_lent",
    "cache_waiting_calls",
    "cache_waiting_bytes",
    "cache_origin_in_flight",
    "cache_origin_queued",
    "cache_pending_invalidations",
)


def memory(pod, field="VmRSS"):
    """In MiB. `VmHWM` is the peak. A process that is ending has none."""
    status = Path(f"/proc/{pod.process.pid}/status").read_text()
    found = re.search(rf"{field}:\s+(\d+)", status)
    return int(found[1]) / 1024 if found else 0


def cpu_seconds(pod):
    fields = Path(f"/proc/{pod.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def descriptors(pod):
    return len(os.listdir(f"/proc/{pod.process.pid}/fd"))


async def unfinished(pod):
    counts = Counter()
    for line in (await pod.ops("/metrics"))[1].splitlines():
        if (name := re.match(r"\w*", line)[0]) in UNFINISHED:
            counts[name] += float(line.rpartition(" ")[2])
    return dict(+counts)


@dataclass
class Census:
    descriptors: int
    tasks: Counter
    objects: Counter


async def take_census(pod):
    report = await ask_probe(pod, signal.SIGUSR1, "census")
    return Census(descriptors(pod), Counter(report["tasks"]), Counter(report["objects"]))


@asynccontextmanager
async def stalling_no_hit(pod):
    """Asserts that no turn of the sidecar's loop is long. Yields figures, filled in at the end."""
    figures = Counter()
    await ask_probe(pod, signal.SIGUSR2, "stopwatch")
    yield figures
    report = await ask_probe(pod, signal.SIGUSR2, "stopwatch")
    figures["longest_turn_ms"] = longest = round(report["longest_turn"] * 1000, 1)
    assert longest <= LONGEST_STALL_MS, f"a turn of the loop took {longest} ms"


async def ask_probe(pod, signal_number, event):
    """The sidecar must have been launched as PROBED."""

    def reports():
        return [line for line in pod.logs() if line["event"] == event]

    before = len(reports())
    pod.process.send_signal(signal_number)
    (report,) = await eventually(lambda: reports()[before:])
    return report
