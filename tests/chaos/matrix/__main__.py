"""The whole matrix: `python -m tests.chaos.matrix`. It exits with 1 if any promise was broken."""

import argparse
import sys
from collections import defaultdict
from contextlib import nullcontext
from time import monotonic

import uvloop

from benchmarks.support.versions import WORKING_TREE, from_history
from tests.chaos.matrix.rounds import FAULTS, SITES, Round

FAULT_NAMES = {fault.__name__: None for faults in FAULTS.values() for fault in faults}


async def run(arguments, version):
    rounds = cells = violations = 0
    began = monotonic()
    for site in arguments.sites:
        for fault in FAULTS[site]:
            if fault.__name__ not in arguments.faults:
                continue
            played = await Round.play(site, fault, only=arguments.cells, version=version)
            print(
                f"{monotonic() - began:4.0f} s  {site}, {fault.__name__}: "
                f"{len(played.cells)} cells, {len(played.violations)} violations"
            )
            show(played.violations, in_full=arguments.verbose)
            sys.stdout.flush()
            rounds, cells = rounds + 1, cells + len(played.cells)
            violations += len(played.violations)
    print(
        f"{cells:,} cells in {rounds} rounds, {violations:,} violations, "
        f"{monotonic() - began:.0f} s"
    )
    return 1 if violations or not cells else 0


def show(violations, *, in_full):
    """One line for each promise and activity, with the first cell that broke it."""
    groups = defaultdict(dict)
    for violation in violations:
        place = violation.key.rpartition("}")[2]
        groups[violation.promise, place.partition("/")[0]].setdefault(place, violation)
    for (promise, _), by_place in sorted(groups.items()):
        first, *others = sorted(by_place)
        print(f"        {promise} in {first}" + (f" and {len(others)} more" if others else ""))
        if in_full or not first:
            print(by_place[first].description, *others, sep="\n")


parser = argparse.ArgumentParser(prog="python -m tests.chaos.matrix", description=__doc__)
parser.add_argument("--sites", nargs="+", choices=SITES, default=SITES)
parser.add_argument(
    "--faults",
    nargs="+",
    choices=FAULT_NAMES,
    default=FAULT_NAMES,
    metavar="NAME",
    help="of %(choices)s",
)
parser.add_argument("--cells", default="", help="a regular expression, such as ^load/tag/")
parser.add_argument("--commit", help="run the sidecar of this commit, and not the working tree's")
parser.add_argument("--verbose", action="store_true", help="say how each promise was broken")
arguments = parser.parse_args()
with from_history(arguments.commit) if arguments.commit else nullcontext(WORKING_TREE) as version:
    sys.exit(uvloop.run(run(arguments, version)))
