"""A command's connection to a sidecar."""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from pannier_sidecar.config.fields import UNIX_SCHEME, is_local
from pannier_sidecar.terminal import CommandError, Exit

CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1))
_CALLERS_FAULT = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNAUTHENTICATED,
)
_NOBODY_THERE = re.compile("refused|no such file|unreachable|no route|timeout|timed out", re.I)


@contextmanager
def connect(args: argparse.Namespace) -> Iterator[grpc.Channel]:
    """Opens a channel to the sidecar. A call that fails inside the block ends the command."""
    address, credentials = args.address, _credentials(args)
    if credentials is None:
        channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
    else:
        channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
    with channel:
        token = _token(args.token_file)
        if token and credentials is None and not is_local(address):
            raise CommandError("the token would cross the network in clear; add --tls or --ca-file")
        try:
            yield grpc.intercept_channel(channel, _Bearer(token)) if token else channel
        except grpc.RpcError as error:
            raise explain(error, address) from None


def explain(error: grpc.RpcError, address: str) -> CommandError:
    status, details = error.code(), error.details() or ""
    if details.startswith(("failed to connect", "errors resolving")):
        message = f"no sidecar answers at {address}; start `pannier serve`, or set --address"
        if details.startswith("failed") and not _NOBODY_THERE.search(details):
            message = (
                f"cannot talk to {address}; if that sidecar has `tls`, check --ca-file, "
                f"--cert-file and --key-file: {details.rpartition('last error: ')[2]}"
            )
        return CommandError(message, Exit.FAILED)
    if status is grpc.StatusCode.UNAUTHENTICATED:
        details += "; set $PANNIER_TOKEN or --token-file"
    exit_code = Exit.BAD_INPUT if status in _CALLERS_FAULT else Exit.FAILED
    return CommandError(f"{status.name}: {details}", exit_code)


def status_name(code: int) -> str:
    return next((status.name for status in grpc.StatusCode if status.value[0] == code), "UNKNOWN")


def _credentials(args: argparse.Namespace) -> grpc.ChannelCredentials | None:
    files = args.ca_file, args.key_file, args.cert_file
    if args.address.startswith(UNIX_SCHEME) or not (args.tls or any(files)):
        return None
    if (args.cert_file is None) != (args.key_file is None):
        raise CommandError("give both --cert-file and --key-file, or neither")
    return grpc.ssl_channel_credentials(*(file and _read(file) for file in files))


def _token(file: Path | None) -> str:
    text = _read(file).decode("utf-8-sig", "replace") if file else os.getenv("PANNIER_TOKEN", "")
    if not re.fullmatch("[!-~]*", token := text.strip()):
        raise CommandError("the token must be printable ASCII with no space")
    return token


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise CommandError(f"{file}: {error.strerror}") from None


class _Bearer(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    """gRPC's own call credentials need TLS, which a token on loopback does not."""

    def __init__(self, token: str) -> None:
        self._metadata = (("authorization", f"Bearer {token}"),)

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return continuation(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_unary_unary  # type: ignore[assignment]


def facts_of(message: Message) -> dict[str, Any]:
    """Returns a reply as plain data.

    Protobuf's own JSON would quote large numbers and leave unset ones out.
    """
    facts: dict[str, Any] = {}
    field: Any
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = [facts_of(item) if field.message_type else item for item in value]
        elif field.has_presence and not message.HasField(field.name):
            value = None
        elif field.message_type:
            value = facts_of(value)
        elif field.enum_type:
            prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
            value = field.enum_type.values_by_number[value].name.removeprefix(prefix).lower()
        facts[field.name] = value
    return facts
