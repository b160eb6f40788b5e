"""The arguments of `pannier doctor`, `simulate` and `demo`. Their work is in `tools`."""

import argparse
from pathlib import Path

from pannier_sidecar.cli.arguments import Commands, add_config_option, text


def register_doctor(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the settings, the origins and Redis",
        description="Reads the settings as `pannier serve` does, and tries what they name. "
        "It needs no running sidecar, asks each origin for one key, and writes nothing.",
    )
    add_config_option(parser)
    parser.add_argument(
        "--key",
        action="append",
        type=_key,
        default=[],
        metavar="NAMESPACE=KEY",
        help="a real key to ask that origin for, in place of a made-up one; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run_doctor)


def run_doctor(args: argparse.Namespace) -> int:
    from pannier_sidecar.tools import doctor

    return doctor.run(args)


def register_simulate(commands: Commands) -> None:
    parser = commands.add_parser(
        "simulate",
        help="size L1 from a trace of reads",
        description="Prints L1's hit ratio against its size, beside LRU and the optimum, with the "
        "origin load and mean latency that follow. L1 starts empty, and nothing expires.",
    )
    parser.add_argument(
        "trace", metavar="TRACE", help="UTF-8 text, one key a line; may be .gz; - for stdin"
    )
    parser.add_argument("--sizes", metavar="SIZE,...", help="values of l1.max_bytes, as 64MiB,1GiB")
    parser.add_argument("--entries", metavar="N,...", help="numbers of entries, as 1000,5000")
    for option, metavar, default, meaning in (
        ("--value-size", "SIZE", "1KiB", "of a mean value"),
        ("--rate", "N", "1000", "reads a second"),
        ("--l1-latency", "DURATION", "100us", "of a hit"),
        ("--l2-latency", "DURATION", "500us", "that asking Redis adds to a miss"),
        ("--origin-latency", "DURATION", "20ms", "that a load adds"),
        ("--l2-hit-ratio", "RATIO", "0", "the share of L1's misses that Redis answers, 0 to 1"),
    ):
        parser.add_argument(
            option, metavar=metavar, default=default, help=f"{meaning}; default: {default}"
        )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curve: .png, .svg")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run_simulate)


def run_simulate(args: argparse.Namespace) -> int:
    from pannier_sidecar.tools import simulate

    return simulate.run(args)


def register_demo(commands: Commands) -> None:
    parser = commands.add_parser(
        "demo",
        help="watch a sidecar work, with nothing to set up",
        description="Starts a sidecar and a slow origin on free ports, and measures some reads. "
        "Where redis-server is installed, it starts that and two sidecars.",
    )
    parser.add_argument("--no-redis", action="store_true", help="run a single sidecar regardless")
    parser.set_defaults(run=run_demo)


def run_demo(args: argparse.Namespace) -> int:
    from pannier_sidecar.tools import demo

    return demo.run(args)


def _key(argument: str) -> tuple[str, str]:
    namespace, _, key = text(argument).partition("=")
    if not key:
        raise argparse.ArgumentTypeError("must be NAMESPACE=KEY")
    return namespace, key
