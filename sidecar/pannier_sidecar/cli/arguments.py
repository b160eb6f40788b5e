"""Every command's arguments. Parsing them imports none of the commands' libraries."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pannier_sidecar.terminal import CommandError

if TYPE_CHECKING:
    from pannier_sidecar.config.settings import Settings

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

DEFAULT_ADDRESS = "127.0.0.1:7420"
_FILES = {
    "ca": "use TLS, trusting this CA",
    "cert": "use TLS, with this client certificate",
    "key": "the client certificate's key",
    "token": "holds the sidecar's token, in place of $PANNIER_TOKEN",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pannier", description="A caching sidecar.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    _add_serve(commands)
    _add_key_commands(commands)
    _add_monitoring(commands)
    _add_maintenance(commands)
    _add_trials(commands)
    return parser


def _add_serve(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the sidecar",
        description="Runs the sidecar until SIGTERM. PANNIER__* variables override the file, "
        "which is reloaded when it changes and on SIGHUP.",
    )
    _add_config_option(parser)
    parser.add_argument(
        "--check", action="store_true", help="print the settings, secrets hidden, and exit"
    )


def _add_key_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "get",
        help="read a key",
        description="Prints a key's value: as text on a terminal, and as exact bytes in a pipe.",
    )
    parser.add_argument("key", type=text)
    _add_call_options(parser, timeout=60)
    parser.add_argument(
        "--token", type=text, default="", help="read nothing older than this invalidation"
    )
    parser.add_argument("--no-admit", action="store_true", help="leave no trace in L1")
    parser.add_argument(
        "--when-loading",
        choices=("wait", "stale", "return"),
        help="what to do if someone else is loading the key; default: as the namespace says",
    )

    parser = commands.add_parser(
        "invalidate",
        help="remove keys, tags or a whole namespace",
        description="Removes keys, tags or a whole namespace from every tier of every sidecar.",
    )
    parser.add_argument("keys", nargs="*", type=text, metavar="KEY")
    _add_call_options(parser, timeout=60)
    _add_adapter_options(parser)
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

    parser = commands.add_parser(
        "prewarm",
        help="load keys ahead of their traffic",
        description="Loads the keys given as arguments, in a file, or else on standard input.",
    )
    parser.add_argument("keys", nargs="*", type=text, metavar="KEY")
    _add_call_options(parser, timeout=None)
    parser.add_argument("-f", "--file", help="UTF-8 text, one key a line; - for standard input")
    parser.add_argument(
        "--percent-encoded",
        action="store_true",
        help="decode each line, for keys with line breaks or outer spaces",
    )
    parser.add_argument("--fleet", action="store_true", help="warm every sidecar's L1")

    parser = commands.add_parser(
        "inspect",
        help="show where a key is cached, or why it is not",
        description="Shows what L1 and Redis hold for a key. It loads and changes nothing.",
    )
    parser.add_argument("key", type=text)
    _add_call_options(parser, timeout=60)
    _add_adapter_options(parser)

    parser = commands.add_parser(
        "keys",
        help="list the keys that L1 holds, by prefix or tag",
        description="Lists the keys in one sidecar's L1, in no order. It changes nothing.",
    )
    parser.add_argument("--prefix", type=text, default="", help="only keys that start so")
    parser.add_argument("--tag", type=text, help="only keys that have this tag")
    parser.add_argument(
        "-l", "--long", action="store_true", help="also show each key's memory, TTL and tags"
    )
    _add_call_options(parser, timeout=None)


def _add_monitoring(commands: Commands) -> None:
    parser = commands.add_parser(
        "top",
        help="watch rates, tier shares, latency, hot keys and what misses",
        description="Shows one sidecar's traffic in each interval, until Ctrl-C.",
    )
    parser.add_argument("-n", "--namespace", type=text, help="default: all")
    _add_connection_options(parser, timeout=10)
    parser.add_argument(
        "--interval", type=duration, default=1, metavar="DURATION", help="default: 1s"
    )
    parser.add_argument(
        "--count",
        type=int,
        metavar="N",
        help="stop after N intervals; default: never on a terminal, and 1 in a pipe",
    )
    parser.add_argument(
        "--keys", type=int, default=5, metavar="N", help="hot keys per namespace; default: 5"
    )
    parser.add_argument(
        "--prefixes",
        type=int,
        default=5,
        metavar="N",
        help="key prefixes per namespace, by misses and by memory; default: 5",
    )

    parser = commands.add_parser(
        "fleet",
        help="list the fleet's members and their lag",
        description="Sends an empty entry through the invalidation log, and times each member.",
    )
    _add_connection_options(parser, timeout=60)


def _add_maintenance(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the settings, the origins and Redis",
        description="Reads the settings as `pannier serve` does, and tries what they name. "
        "It needs no running sidecar, asks each origin for one key, and writes nothing.",
    )
    _add_config_option(parser)
    parser.add_argument(
        "--key",
        action="append",
        type=_key,
        default=[],
        metavar="NAMESPACE=KEY",
        help="a real key to ask that origin for, in place of a made-up one; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")

    parser = commands.add_parser("postgres", help="let namespaces follow Postgres tables")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    setup = actions.add_parser(
        "setup",
        help="print the SQL for the triggers and the outbox",
        description="Prints the SQL for each namespace's `outbox`. It connects to nothing.",
    )
    _add_config_option(setup)
    setup.add_argument(
        "-n", "--namespace", action="append", metavar="NAME", help="only this one; may be repeated"
    )
    setup.add_argument(
        "--grant", metavar="ROLE", help="the sidecars' role, if another one runs the SQL"
    )

    parser = commands.add_parser(
        "dead-letters",
        help="show, retry or discard the writes that an origin kept refusing",
        description="Reaches a write-behind queue with the settings of `pannier serve`.",
    )
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        _add_config_option(action)
        action.add_argument(
            "-n", "--namespace", type=text, help="default: the only one with write-behind"
        )
        return action

    listing = add("list", "print each one's time, key and reason, oldest first")
    listing.add_argument("--json", action="store_true", help="print one JSON object a line")
    showing = add("show", "print one's record as JSON, with the value in base64")
    showing.add_argument("key", type=text, metavar="KEY")
    for name, summary in ("retry", "queue them again"), ("discard", "delete them for good"):
        ending = add(name, summary)
        ending.add_argument("keys", nargs="*", type=text, metavar="KEY")
        ending.add_argument("--all", action="store_true", help="every dead letter")


def _add_trials(commands: Commands) -> None:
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

    parser = commands.add_parser(
        "demo",
        help="watch a sidecar work, with nothing to set up",
        description="Starts a sidecar and a slow origin on free ports, and measures some reads. "
        "Where redis-server is installed, it starts that and two sidecars.",
    )
    parser.add_argument("--no-redis", action="store_true", help="run a single sidecar regardless")


def _add_call_options(parser: argparse.ArgumentParser, *, timeout: float | None) -> None:
    parser.add_argument(
        "-n", "--namespace", type=text, default="default", help="default: %(default)s"
    )
    _add_connection_options(parser, timeout=timeout)


def _add_connection_options(parser: argparse.ArgumentParser, *, timeout: float | None) -> None:
    parser.add_argument(
        "--address",
        type=_address,
        default=os.environ.get("PANNIER_ADDRESS") or DEFAULT_ADDRESS,
        help=f"host:port or unix:///path; default: $PANNIER_ADDRESS, or {DEFAULT_ADDRESS}",
    )
    parser.add_argument(
        "--timeout",
        type=duration,
        default=timeout,
        metavar="DURATION",
        help=f"for each call; default: {f'{timeout:g}s' if timeout else 'none'}",
    )
    parser.add_argument("--json", action="store_true", help="print each result as a JSON object")
    guarded = parser.add_argument_group("for a sidecar with `tls` or `token`")
    guarded.add_argument("--tls", action="store_true", help="use TLS, trusting the usual CAs")
    for name, purpose in _FILES.items():
        variable = f"PANNIER_{name.upper()}_FILE"
        guarded.add_argument(
            f"--{name}-file",
            type=Path,
            default=os.environ.get(variable) or None,
            metavar="FILE",
            help=f"{purpose}; default: ${variable}",
        )


def _add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", help="the settings, in YAML")


def _add_adapter_options(parser: argparse.ArgumentParser) -> None:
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


def read_settings(load: Callable[[], "Settings"]) -> "Settings":
    """Loads the settings, or ends the command with a line for each problem."""
    from pannier_sidecar.config.load import SettingsError

    try:
        return load()
    except SettingsError as error:
        problems = "".join(f"\n  {line}" for line in str(error).splitlines())
        raise CommandError(f"the settings are wrong:{problems}") from None


def text(argument: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("must be UTF-8 text") from None
    return argument


def _address(argument: str) -> str:
    from pannier_sidecar.config.fields import check_address

    try:
        return check_address(text(argument))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{argument!r} {error}") from None


def duration(argument: str) -> float:
    from pannier_sidecar.config.fields import parse_duration

    try:
        return parse_duration(argument)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _min_version(argument: str) -> tuple[str, int]:
    match = re.fullmatch("(.+)=([0-9]{1,20})", text(argument), re.DOTALL)
    if not match or int(match[2]) >= 2**64:
        raise argparse.ArgumentTypeError("must be KEY=VERSION, with a whole number below 2**64")
    return match[1], int(match[2])


def _keyv(namespace: str) -> list[str]:
    """Returns the namespace's prefixes.

    Keyv 5 puts one colon after its namespace, and Keyv 6 two.
    """
    return [f"{text(namespace)}:", f"{namespace}::"]


def _django(argument: str) -> list[str]:
    if not re.fullmatch(r".*:-?[0-9]+", text(argument), re.DOTALL):
        raise argparse.ArgumentTypeError("must be PREFIX:VERSION, such as shop:1")
    return [f"{argument}:"]


def _key(argument: str) -> tuple[str, str]:
    namespace, _, key = text(argument).partition("=")
    if not key:
        raise argparse.ArgumentTypeError("must be NAMESPACE=KEY")
    return namespace, key
