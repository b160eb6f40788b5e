"""How soon an invalidation reaches a fleet, what one Redis carries, and how fast it is swept."""

import argparse

from benchmarks.support.stage import run_parts

from . import capacity, delay, sweep

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--sidecars", type=int, default=8, choices=range(2, 33), metavar="2..32")
    parser.add_argument("--samples", type=int, default=1200, help="of each delay")
    parser.add_argument("--window", type=float, default=3, help="seconds of each load on Redis")
    parser.add_argument("--keys", type=int, default=1_000_000, help="for the sweep")
    run_parts(
        parser, {"delay": delay.measure, "capacity": capacity.measure, "sweep": sweep.measure}
    )
