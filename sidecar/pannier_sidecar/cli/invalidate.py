"""`pannier invalidate`: removes keys, tags or a namespace from every sidecar."""

import argparse
import json
import re

from pannier_sidecar.cli.arguments import Commands, add_call_options, text
from pannier_sidecar.cli.errors import CommandError, Exit
from pannier_sidecar.cli.keynames import add_adapter_options, spellings
from pannier_sidecar.cli.terminal import printable

_MEMBER_LISTS = {
    "confirmed": "confirmed by",
    "trust_expired": "trust ran out on",
    "unconfirmed_regions": "not yet confirmed in",
}


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "invalidate",
        help="remove keys, tags or a whole namespace",
        description="Removes keys, tags or a whole namespace from every tier of every sidecar.",
    )
    parser.add_argument("keys", nargs="*", type=text, metavar="KEY")
    add_call_options(parser, timeout=60)
    add_adapter_options(parser)
    parser.add_argument(
        "--tag", action="append", type=text, default=[], help="every record with it; repeatable"
    )
    parser.add_argument("--all", action="store_true", help="every key of the namespace")
    parser.add_argument(
        "--wait-for-fleet",
        action="store_true",
        help="return only when no sidecar can still serve the old values",
    )
    parser.add_argument(
        "--min-version",
        action="append",
        type=_min_version,
        default=[],
        metavar="KEY=VERSION",
        help="invalidate the key, and cache no version of it below this one; repeatable",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pannier.v1 import cache_pb2
    from pannier_sidecar.cli.connection import connect

    min_versions = {name: least for key, least in args.min_version for name in spellings(args, key)}
    named = [name for key in args.keys for name in spellings(args, key)]
    keys = list(dict.fromkeys([*named, *min_versions]))
    if args.key_prefixes and (args.tag or args.all):
        raise CommandError("an adapter's option names keys, and would not narrow --tag or --all")
    if not (keys or args.tag or args.all):
        raise CommandError("name a key, a --tag or --all")
    request = cache_pb2.InvalidateRequest(
        namespace=args.namespace,
        keys=keys,
        tags=args.tag,
        all=args.all,
        wait_for_fleet=args.wait_for_fleet,
        min_versions=min_versions,
    )
    with connect(args) as sidecar:
        reply = sidecar.Invalidate(request, timeout=args.timeout)
    members = {field: list(getattr(reply, field)) for field in _MEMBER_LISTS}
    if args.json:
        print(json.dumps({"consistency_token": reply.consistency_token, **members}))
    else:
        token = reply.consistency_token
        print(printable(f"invalidated; token: {token}" if token else "invalidated"))
        for field, names in members.items():
            if names:
                print(printable(f"{_MEMBER_LISTS[field]}: {', '.join(names)}"))
    return Exit.UNKNOWN if reply.unconfirmed_regions else Exit.OK


def _min_version(argument: str) -> tuple[str, int]:
    match = re.fullmatch("(.+)=([0-9]{1,20})", text(argument), re.DOTALL)
    if not match or int(match[2]) >= 2**64:
        raise argparse.ArgumentTypeError("must be KEY=VERSION, with a whole number below 2**64")
    return match[1], int(match[2])
