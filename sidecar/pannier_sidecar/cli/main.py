"""The `pannier` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from pannier_sidecar.cli.arguments import build_parser
from pannier_sidecar.terminal import CommandError, say

# Shells report death by a signal as this plus its number.
_SIGNALLED = 128


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.version:
        from pannier_sidecar.build import describe_build

        print(f"pannier {describe_build()}")
        return 0
    if args.command is None:
        parser.error("name a command; --help lists them")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code = run(args)
        sys.stdout.flush()
    except CommandError as error:
        say(f"pannier: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    return exit_code


def run(args: argparse.Namespace) -> int:
    """Imports the command and runs it, so that no command pays for another's libraries."""
    match args.command:
        case "serve" | "postgres":
            from pannier_sidecar.cli.serve import run_postgres, run_serve

            return run_serve(args) if args.command == "serve" else run_postgres(args)
        case "dead-letters":
            from pannier_sidecar.cli.dead_letters import run_dead_letters

            return run_dead_letters(args)
        case "doctor":
            from pannier_sidecar.tools import doctor

            return doctor.run(args)
        case "simulate":
            from pannier_sidecar.tools import simulate

            return simulate.run(args)
        case "demo":
            from pannier_sidecar.tools import demo

            return demo.run(args)
    from pannier_sidecar.cli import key_commands, monitoring, warming

    calls_to_a_sidecar = {
        "get": key_commands.run_get,
        "invalidate": key_commands.run_invalidate,
        "inspect": key_commands.run_inspect,
        "keys": key_commands.run_keys,
        "prewarm": warming.run_prewarm,
        "top": monitoring.run_top,
        "fleet": monitoring.run_fleet,
    }
    return calls_to_a_sidecar[args.command](args)
