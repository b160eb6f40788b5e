"""`pannier prewarm`: loads keys ahead of their traffic."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import grpc

from pannier.v1.cache_pb2 import PrewarmRequest, PrewarmResponse
from pannier.v1.cache_pb2_grpc import CacheServiceStub
from pannier_sidecar.cli.stubs import connect, status_name
from pannier_sidecar.terminal import STANDARD_INPUT, CommandError, Exit, printable


def run_prewarm(args: argparse.Namespace) -> int:
    keys: list[str] = args.keys
    if args.file is not None:
        keys += _read_keys(args.file, args.percent_encoded)
    elif not keys:
        if sys.stdin.isatty():
            raise CommandError("name some keys or a --file, or pipe keys to standard input")
        keys = _read_keys(STANDARD_INPUT, args.percent_encoded)
    keys = list(dict.fromkeys(keys))
    with connect(args) as channel, PrewarmProgress(len(keys)) as progress:
        for batch in _batches(keys):
            _send(CacheServiceStub(channel), args, batch, progress)
    totals = progress.totals
    print(json.dumps(asdict(totals) | {"failures": progress.failures}) if args.json else totals)
    return Exit.FAILED if totals.failed else Exit.OK


def _read_keys(path: str, percent_encoded: bool) -> list[str]:
    """Reads every key first, so that a bad line stops the command before anything is sent."""
    name = "standard input" if path == STANDARD_INPUT else path
    try:
        content = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(path).read_bytes()
    except OSError as error:
        raise CommandError(f"{name}: {error.strerror}") from None
    keys = []
    # As bytes, because text would also be split at characters that a key may hold.
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if key := line.decode("utf-8-sig").strip():
                keys.append(unquote(key, errors="strict") if percent_encoded else key)
        except UnicodeDecodeError:
            raise CommandError(f"{name}, line {number}: is not UTF-8 text") from None
    return keys


# Sends any number of keys through Prewarm, and shows how far it has got.


# Within a sidecar's default limits. One with lower limits refuses, and then gets halves.
_KEYS_PER_CALL = 10_000
_BYTES_PER_CALL = 3 * 1024 * 1024
_FIELD_OVERHEAD_BYTES = 5
_PAST_A_LIMIT = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")

_FAILURES_SHOWN = 20
_KEY_CHARACTERS_SHOWN = 80
_BAR_WIDTH = 20
_ERASE_LINE = "\r\x1b[K"
_SECONDS_BETWEEN_BARS = 0.1
_SECONDS_BETWEEN_LINES = 2


@dataclass
class Totals:
    total: int
    loaded: int = 0
    not_found: int = 0
    failed: int = 0

    def __str__(self) -> str:
        return (
            f"{self.loaded:,} loaded, {self.not_found:,} not found, {self.failed:,} failed, "
            f"of {self.total:,}"
        )


class PrewarmProgress:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, total: int) -> None:
        self.totals = Totals(total)
        self.failures: dict[str, str] = {}
        self._is_terminal = sys.stderr.isatty()
        self._shown_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if len(self.failures) > _FAILURES_SHOWN:
            self._write_line(f"{len(self.failures) - _FAILURES_SHOWN:,} more; --json lists all")
        totals = self.totals
        if error_type is not None and totals.loaded + totals.not_found + totals.failed:
            self._write_line(f"stopped after {totals}")
        elif self._is_terminal:
            sys.stderr.write(_ERASE_LINE)
            sys.stderr.flush()

    def advance(self, previous: PrewarmResponse, reply: PrewarmResponse) -> None:
        self.totals.loaded += reply.loaded - previous.loaded
        self.totals.not_found += reply.not_found - previous.not_found
        self.totals.failed += reply.failed - previous.failed
        for key, failure in reply.failures.items():
            self._note_failure(key, f"{status_name(failure.code)}: {failure.message}")
        self._show()

    def refuse(self, key: str, error: grpc.RpcError) -> None:
        self.totals.failed += 1
        self._note_failure(key, f"{error.code().name}: {error.details()}")

    def _note_failure(self, key: str, cause: str) -> None:
        self.failures[key] = cause
        if len(self.failures) <= _FAILURES_SHOWN:
            self._write_line(f"{key[:_KEY_CHARACTERS_SHOWN]}: {cause}")

    def _show(self) -> None:
        now = time.monotonic()
        pause = _SECONDS_BETWEEN_BARS if self._is_terminal else _SECONDS_BETWEEN_LINES
        if now < self._shown_at + pause:
            return
        self._shown_at = now
        totals = self.totals
        share = (totals.loaded + totals.not_found + totals.failed) / max(totals.total, 1)
        if self._is_terminal:
            bar = "#" * round(share * _BAR_WIDTH)
            sys.stderr.write(f"{_ERASE_LINE}[{bar:{_BAR_WIDTH}}] {share:.0%} of {totals.total:,}")
            sys.stderr.flush()
        else:
            self._write_line(f"{share:.0%}: {totals}")

    def _write_line(self, line: str) -> None:
        print(f"{_ERASE_LINE if self._is_terminal else ''}{printable(line)}", file=sys.stderr)


def _send(
    sidecar: CacheServiceStub, args: argparse.Namespace, keys: list[str], progress: PrewarmProgress
) -> None:
    request = PrewarmRequest(namespace=args.namespace, keys=keys, fleet=args.fleet)
    previous = nothing_yet = PrewarmResponse()
    try:
        for reply in sidecar.Prewarm(request, timeout=args.timeout):
            progress.advance(previous, reply)
            previous = reply
    except grpc.RpcError as error:
        if error.code().name not in _PAST_A_LIMIT or previous is not nothing_yet or not keys:
            raise
        if len(keys) == 1:
            progress.refuse(keys[0], error)
        else:
            _send(sidecar, args, keys[: len(keys) // 2], progress)
            _send(sidecar, args, keys[len(keys) // 2 :], progress)


def _batches(keys: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for index, key in enumerate(keys):
        key_bytes = len(key.encode()) + _FIELD_OVERHEAD_BYTES
        if index - start == _KEYS_PER_CALL or (size and size + key_bytes > _BYTES_PER_CALL):
            yield keys[start:index]
            start, size = index, 0
        size += key_bytes
    if keys:
        yield keys[start:]
