"""`pannier doctor`: checks the settings, the origins and Redis, and names each cure."""

import argparse
import json
import os
from collections import Counter
from pathlib import Path

from pannier_sidecar.cli.arguments import Commands, text
from pannier_sidecar.cli.errors import CommandError, Exit
from pannier_sidecar.cli.terminal import printable


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the settings, the origins and Redis",
        description="Reads the settings as `pannier serve` does, and tries what they name. "
        "It needs no running sidecar, asks each origin for one key, and writes nothing.",
    )
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", help="the settings, in YAML")
    parser.add_argument(
        "--key",
        action="append",
        type=_key,
        default=[],
        metavar="NAMESPACE=KEY",
        help="a real key to ask that origin for, in place of a made-up one; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import asyncio

    from pannier_sidecar.config.load import SettingsError, load_settings
    from pannier_sidecar.ops.logs import configure_logging
    from pannier_sidecar.tools.doctor import examine
    from pannier_sidecar.tools.doctor_redis import Finding

    try:
        settings = load_settings(args.config, os.environ)
    except SettingsError as error:
        cure = "correct it; until then nothing else can be checked"
        found = {"settings": [Finding("error", line, cure) for line in str(error).splitlines()]}
    else:
        for name, _ in args.key:
            if name not in settings.namespaces or settings.namespaces[name].origin is None:
                raise CommandError(f"--key: there is no namespace {name!r} with an origin")
        configure_logging("error")
        found = asyncio.run(examine(settings, dict(args.key)))

    findings = [{"subject": path, **each._asdict()} for path in found for each in found[path]]
    levels = Counter(finding["level"] for finding in findings)
    if args.json:
        print(json.dumps({"findings": findings}))
    else:
        for finding in findings:
            print(printable(f"{finding['level']:9}{finding['subject']}: {finding['message']}"))
            if finding["cure"]:
                print(printable(f"{'':9}cure: {finding['cure']}"))
        print(f"errors: {levels['error']}, warnings: {levels['warning']}")
    return Exit.FAILED if levels["error"] else Exit.OK


def _key(argument: str) -> tuple[str, str]:
    namespace, _, key = text(argument).partition("=")
    if not key:
        raise argparse.ArgumentTypeError("must be NAMESPACE=KEY")
    return namespace, key
