"""The `pannier` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from pannier_sidecar.cli import (
    dead_letters,
    key_commands,
    monitoring,
    serve,
    tool_commands,
    warming,
)
from pannier_sidecar.terminal import CommandError, say

# Each imports its libraries only when it runs, so that no command pays for another's.
COMMANDS = (
    serve.register_serve,
    key_commands.register_get,
    key_commands.register_invalidate,
    warming.register_prewarm,
    key_commands.register_inspect,
    key_commands.register_keys,
    monitoring.register_top,
    monitoring.register_fleet,
    tool_commands.register_doctor,
    serve.register_postgres,
    dead_letters.register_dead_letters,
    tool_commands.register_simulate,
    tool_commands.register_demo,
)
# Shells report death by a signal as this plus its number.
_SIGNALLED = 128


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pannier", description="A caching sidecar.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for register in COMMANDS:
        register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print(f"pannier {version('pannier')}")
        return 0
    if "run" not in args:
        parser.error("name a command; --help lists them")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code: int = args.run(args)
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
