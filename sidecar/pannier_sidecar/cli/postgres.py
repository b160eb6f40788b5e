"""`pannier postgres setup`: prints the SQL that lets namespaces follow their tables."""

import argparse
import os
from pathlib import Path

from pannier_sidecar.cli.arguments import Commands
from pannier_sidecar.cli.errors import CommandError, Exit


def register(commands: Commands) -> None:
    parser = commands.add_parser("postgres", help="let namespaces follow Postgres tables")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    setup = actions.add_parser(
        "setup",
        help="print the SQL for the triggers and the outbox",
        description="Prints the SQL for each namespace's `outbox`. It connects to nothing.",
    )
    setup.add_argument("-c", "--config", type=Path, metavar="FILE", help="the settings, in YAML")
    setup.add_argument(
        "-n", "--namespace", action="append", metavar="NAME", help="only this one; may be repeated"
    )
    setup.add_argument(
        "--grant", metavar="ROLE", help="the sidecars' role, if another one runs the SQL"
    )
    setup.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pannier_sidecar.config.load import SettingsError, load_settings
    from pannier_sidecar.workers.outbox_schema import setup_sql

    try:
        settings = load_settings(args.config, os.environ)
    except SettingsError as error:
        problems = "".join(f"\n  {line}" for line in str(error).splitlines())
        raise CommandError(f"the settings are wrong:{problems}") from None
    outboxes = {name: its.outbox for name, its in settings.namespaces.items() if its.outbox}
    if not outboxes:
        raise CommandError("no namespace has an `outbox`: name the settings' file with --config")
    for name in args.namespace or ():
        if name not in outboxes:
            raise CommandError(f"no namespace {name!r} has an `outbox`; only {', '.join(outboxes)}")
    print(setup_sql([outboxes[name] for name in args.namespace or outboxes], args.grant), end="")
    return Exit.OK
