"""`pannier serve`: runs the sidecar."""

import argparse
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pannier_sidecar.cli.arguments import Commands
from pannier_sidecar.cli.errors import CommandError, Exit

# structlog, redis-py and grpcio import these wherever installed, for features that we do not use.
_UNWANTED_EXTRAS = ("rich", "opentelemetry", "grpc_tools")


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the sidecar",
        description="Runs the sidecar until SIGTERM. PANNIER__* variables override the file, "
        "which is reloaded when it changes and on SIGHUP.",
    )
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", help="the settings, in YAML")
    parser.add_argument(
        "--check", action="store_true", help="print the settings, secrets hidden, and exit"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if not args.check:
        _prepare_process()

    from pannier_sidecar.config.load import SettingsError, SettingsSource

    source = SettingsSource(args.config, os.environ)
    try:
        settings = source.load()
    except SettingsError as error:
        problems = "".join(f"\n  {line}" for line in str(error).splitlines())
        raise CommandError(f"the settings are wrong:{problems}") from None
    if args.check:
        print(settings.model_dump_json(indent=2))
        return Exit.OK

    with _hiding(*_UNWANTED_EXTRAS):
        from pannier_sidecar.daemon import serve

    try:
        return Exit.OK if serve(settings, source) else Exit.FAILED
    except OSError as error:
        raise CommandError(f"cannot serve: {error}", Exit.FAILED) from None


def _prepare_process() -> None:
    """What must be settled before the libraries are imported."""
    # Each connection takes a file, and the usual soft limit is 1,024. macOS refuses "unlimited".
    with suppress(ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Until the daemon handles it, a reload's signal would end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # gRPC's C core writes plain text to standard error, among the JSON lines.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


@contextmanager
def _hiding(*packages: str) -> Iterator[None]:
    """Python takes None in `sys.modules` for a package that is not installed."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
