"""The commands that run a sidecar from its settings, and prepare its database."""

import argparse
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pannier_sidecar.cli.arguments import read_settings
from pannier_sidecar.terminal import CommandError, Exit

# structlog imports these wherever installed, for features that we do not use.
_UNWANTED_EXTRAS = ("rich", "greenlet")


def run_serve(args: argparse.Namespace) -> int:
    if not args.check:
        _prepare_process()

    from pannier_sidecar.config.load import SettingsSource

    source = SettingsSource(args.config, os.environ)
    settings = read_settings(source.load)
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
    """Sets the process's limits, signals and environment, before the libraries are imported."""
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
    """Hides packages from the imports in the block.

    Python takes None in `sys.modules` for a package that is not installed.
    """
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


# `pannier postgres setup`: prints the SQL that lets namespaces follow their tables.


def run_postgres(args: argparse.Namespace) -> int:
    from pannier_sidecar.config.load import load_settings
    from pannier_sidecar.workers.outbox_schema import setup_sql

    settings = read_settings(lambda: load_settings(args.config, os.environ))
    outboxes = {name: its.outbox for name, its in settings.namespaces.items() if its.outbox}
    if not outboxes:
        raise CommandError("no namespace has an `outbox`: name the settings' file with --config")
    for name in args.namespace or ():
        if name not in outboxes:
            raise CommandError(f"no namespace {name!r} has an `outbox`; only {', '.join(outboxes)}")
    print(setup_sql([outboxes[name] for name in args.namespace or outboxes], args.grant), end="")
    return Exit.OK
