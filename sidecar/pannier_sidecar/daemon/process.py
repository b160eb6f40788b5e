"""The daemon as a process: its signals, its settings file and its last words."""

import asyncio
import gc
import signal

import structlog
import uvloop

from pannier_sidecar.config.load import SettingsError, SettingsSource
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.daemon.lifecycle import Daemon
from pannier_sidecar.ops.logs import configure_logging

log = structlog.get_logger()

# The default of 700 is less than one batch of misses makes, so the collector would walk them all.
YOUNG_OBJECTS = 10_000


def serve(settings: Settings, source: SettingsSource) -> bool:
    """Runs until SIGTERM or SIGINT, and returns False after a crash. Raises if it cannot start."""
    configure_logging(settings.log_level)
    return uvloop.run(_serve(settings, source))


async def _serve(settings: Settings, source: SettingsSource) -> bool:
    loop, daemon, hung_up = asyncio.get_running_loop(), Daemon(settings), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, daemon.stop)
    loop.add_signal_handler(signal.SIGHUP, hung_up.set)
    daemon.until_stopping.spawn(_watch(source, hung_up), _reload(daemon, source, hung_up))
    # What exists now lives for good, so no collection needs to look at it again.
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        await daemon.run()
    except Exception:
        if not daemon.addresses.done():
            raise
        log.exception("stopped, because a part of the sidecar failed")
        return False
    log.info("stopped")
    return True


async def _watch(source: SettingsSource, is_due: asyncio.Event) -> None:
    while True:
        await source.wait_for_change()
        is_due.set()


def _read(source: SettingsSource) -> Settings:
    """No file, however odd, may stop a sidecar that is serving."""
    try:
        return source.load()
    except SettingsError:
        raise
    except Exception as error:
        log.exception("reading the settings failed")
        raise SettingsError(f"the file cannot be read: {type(error).__name__}") from None


async def _reload(daemon: Daemon, source: SettingsSource, is_due: asyncio.Event) -> None:
    while await is_due.wait():
        is_due.clear()
        try:
            await daemon.reload(_read(source))
        except SettingsError as error:
            daemon.reloads.refused += 1
            daemon.reloads.is_refused = True
            problems = str(error).splitlines()
            log.error("refused the new settings; the old ones stay", problems=problems)
