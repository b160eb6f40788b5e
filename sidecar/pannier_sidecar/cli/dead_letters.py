"""`pannier dead-letters`: shows, retries and discards the writes that an origin kept refusing."""

import argparse
import asyncio
import base64
import json
import os
from datetime import UTC, datetime

import structlog

from pannier_sidecar.cache.model import CacheError
from pannier_sidecar.cli.arguments import read_settings
from pannier_sidecar.config.load import load_settings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.write_queue.queue import WriteQueue
from pannier_sidecar.fleet.write_queue.server import QueueServer, server_settings
from pannier_sidecar.terminal import CommandError, Exit, printable, say

_NO_LETTER = "no dead letter for {!r}; a newer Set may have replaced it"


def run_dead_letters(args: argparse.Namespace) -> int:
    settings = read_settings(lambda: load_settings(args.config, os.environ))
    # What the queue would log comes back as an error too.
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    return asyncio.run(_act(args, settings))


async def _act(args: argparse.Namespace, settings: Settings) -> Exit:
    namespace = _choose_namespace(args.namespace, settings)
    server = QueueServer(*server_settings(namespace, settings))
    queue = WriteQueue(namespace, settings, server)
    act = {"list": _list, "show": _show}.get(args.action, _retry_or_discard)
    try:
        return await act(args, queue)
    except CacheError as error:
        raise CommandError(error.message, Exit.FAILED) from None
    finally:
        await server.close()


def _choose_namespace(name: str | None, settings: Settings) -> str:
    names = [name for name, its in settings.namespaces.items() if its.write_mode == "behind"]
    if not names:
        raise CommandError("no namespace has `write_mode: behind`: give the sidecar's --config")
    if name is None and len(names) == 1:
        return names[0]
    if name not in names:
        raise CommandError(f"--namespace must be one with write-behind: {', '.join(names)}")
    return name


async def _list(args: argparse.Namespace, queue: WriteQueue) -> Exit:
    letters = await queue.dead_letters()
    for letter in letters:
        at = datetime.fromtimestamp(letter.refused_at, UTC).isoformat(timespec="seconds")
        row = {"refused_at": at, "key": letter.key, "reason": letter.reason}
        print(json.dumps(row) if args.json else "\t".join(map(printable, row.values())))
    if not letters:
        say("no dead letters")
    return Exit.OK


async def _show(args: argparse.Namespace, queue: WriteQueue) -> Exit:
    if (record := await queue.dead_record(args.key)) is None:
        raise CommandError(_NO_LETTER.format(args.key), Exit.NOT_FOUND)
    value = base64.b64encode(record.value or b"").decode()
    fields = {"key": args.key, "value_base64": value, "version": record.version}
    print(json.dumps({**fields, "tags": record.tags}))
    return Exit.OK


async def _retry_or_discard(args: argparse.Namespace, queue: WriteQueue) -> Exit:
    if bool(args.keys) == args.all:
        raise CommandError("name either keys or --all")
    keys = dict.fromkeys(args.keys or (letter.key for letter in await queue.dead_letters()))
    is_retry, count = args.action == "retry", 0
    for key in keys:
        if await (queue.retry(key) if is_retry else queue.discard(key)):
            count += 1
        else:
            say(_NO_LETTER.format(key))
    print(f"{'queued again' if is_retry else 'discarded'}: {count}")
    return Exit.OK if args.all or count == len(keys) else Exit.NOT_FOUND
