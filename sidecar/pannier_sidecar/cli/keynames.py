"""Turns the name that an application uses for a key into the names that the sidecar may have."""

import argparse
import re

from pannier_sidecar.cli.arguments import text

# The adapters keep any key of up to this many characters as it is, and may shorten a longer one.
LONGEST_WHOLE_KEY = 250


def add_adapter_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a key as an adapter's application names it")
    options = group.add_mutually_exclusive_group()
    options.add_argument(
        "--django",
        dest="key_prefixes",
        action="store_const",
        const=[":1:"],
        help="in Django's cache, with no KEY_PREFIX and VERSION 1",
    )
    for flag, metavar, spell, what in (
        ("--django-prefix", "PREFIX:VERSION", _django, "in Django's cache, with these settings"),
        ("--keyv", "NAMESPACE", _keyv, "in this namespace of Keyv's"),
        ("--spring", "CACHE", lambda name: [f"{text(name)}::"], "in this cache of Spring's"),
    ):
        options.add_argument(flag, dest="key_prefixes", type=spell, metavar=metavar, help=what)


def spellings(args: argparse.Namespace, key: str) -> list[str]:
    """The key with each prefix that its adapter may give it, whole and shortened."""
    names = [prefix + key for prefix in args.key_prefixes or [""]]
    if not (long := [name for name in names if len(name) > LONGEST_WHOLE_KEY]):
        return names
    from pannier.keys import shorten
    from pannier.v1 import cache_pb2
    from pannier_sidecar.cli.connection import connect

    with connect(args) as sidecar:
        most = sidecar.Describe(cache_pb2.DescribeRequest(), timeout=args.timeout).max_key_bytes
    return [name for name in names if len(name.encode()) <= most] + [*map(shorten, long)]


def _keyv(namespace: str) -> list[str]:
    """Keyv 5 puts one colon after its namespace, and Keyv 6 two."""
    return [f"{text(namespace)}:", f"{namespace}::"]


def _django(argument: str) -> list[str]:
    if not re.fullmatch(r".*:-?[0-9]+", text(argument), re.DOTALL):
        raise argparse.ArgumentTypeError("must be PREFIX:VERSION, such as shop:1")
    return [f"{argument}:"]
