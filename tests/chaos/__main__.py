"""The long run: `python -m tests.chaos`. It exits with 1 if any promise was broken."""

import argparse
import random
import sys
from collections import Counter
from time import monotonic

import uvloop

from tests.chaos.faults import BEHIND_A_PORT
from tests.chaos.port_trial import PortTrial
from tests.chaos.trial import Trial
from tests.support.topologies import KINDS

SHOWN_VIOLATIONS = 5
WAYS_IN = {"grpc": (Trial, KINDS), "port": (PortTrial, BEHIND_A_PORT)}


async def run(arguments):
    print(f"seed {arguments.seed}", flush=True)
    codes = [await run_one(way_in, arguments) for way_in in arguments.ways_in]
    return max(codes)


async def run_one(way_in, arguments):
    rig, supported = WAYS_IN[way_in]
    if not (kinds := [kind for kind in arguments.topologies if kind in supported]):
        print(f"{way_in}: not run, since it supports only {' and '.join(supported)}")
        return 0
    counts, faults, violations, began = Counter(), Counter(), [], monotonic()
    share = 1 / len(kinds)
    for kind in kinds:
        async with rig.running(kind, arguments.seed) as trial:
            if rig is Trial:
                for then_reads in (False, True):
                    await trial.restart_under_a_client(then_reads=then_reads)
            for fault in trial.redis_faults():
                await trial.play_round(fault)
                operations, inflicted = trial.history.operations, trial.faults.total()
                name = fault.__name__ if fault else "pods only"
                print(
                    f"{monotonic() - began:4.0f} s  {way_in}, {kind}, {name}: "
                    f"{operations:,} operations, {inflicted} faults, "
                    f"{len(trial.violations)} violations",
                    flush=True,
                )
                if trial.violations or (
                    operations >= arguments.operations * share
                    and inflicted >= arguments.faults * share
                ):
                    break
            await trial.finish()
        counts, faults = counts + trial.history.counts, faults + trial.faults
        violations += trial.violations

    print(*violations[:SHOWN_VIOLATIONS], sep="\n")
    for name, count in [*sorted(counts.items()), *sorted(faults.items())]:
        print(f"{count:>12,}  {name.replace('_', ' ')}")
    print(
        f"{way_in}: {counts['keys read'] + counts['changes']:,} operations "
        f"(keys read, and changes), {faults.total()} faults, "
        f"{len(violations)} violations, {monotonic() - began:.0f} s"
    )
    return 1 if violations else 0


parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
parser.add_argument("--operations", type=int, default=1_000_000, help="at least, for each way in")
parser.add_argument("--faults", type=int, default=200, help="at least, for each way in")
parser.add_argument("--topologies", nargs="+", choices=KINDS, default=list(KINDS))
parser.add_argument("--ways-in", nargs="+", choices=WAYS_IN, default=list(WAYS_IN))
sys.exit(uvloop.run(run(parser.parse_args())))
