"""Arguments that several commands take."""

import argparse
import os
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


def add_call_options(parser: argparse.ArgumentParser, *, timeout: float | None) -> None:
    parser.add_argument(
        "-n", "--namespace", type=text, default="default", help="default: %(default)s"
    )
    add_connection_options(parser, timeout=timeout)


def add_connection_options(parser: argparse.ArgumentParser, *, timeout: float | None) -> None:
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


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", help="the settings, in YAML")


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
