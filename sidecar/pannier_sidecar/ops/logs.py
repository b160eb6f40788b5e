"""JSON logs on standard error, which cannot flood and never hold a value or a secret.

Our own lines have fixed texts. What others write may quote anything: an exception's message, a
library's arguments. So of those only the types, the places in the code and the fixed words appear.
"""

import logging
import re
import sys
import threading
import time
import traceback
from collections import Counter
from typing import Any

import structlog
from structlog.typing import EventDict, WrappedLogger

from pannier_sidecar.cache.model import CacheError

log = structlog.get_logger()

# Each kind of line may appear this often in one window. The rest are counted.
LINES_PER_WINDOW = 10
WINDOW = 10.0
MAX_FRAMES = 30
MAX_CAUSES = 5
# A library's message up to where it may begin to quote something.
_FIXED_WORDS = re.compile(r"[\w ,.%-]{0,200}")


class FloodGate:
    def __init__(self) -> None:
        self._window_ends_at = 0.0
        self._seen: Counter[tuple[object, object]] = Counter()
        self._dropped: Counter[tuple[object, object]] = Counter()

    def __call__(self, logger: WrappedLogger, level: str, line: EventDict) -> EventDict:
        if (now := time.monotonic()) >= self._window_ends_at:
            self._window_ends_at = now + WINDOW
            self._seen.clear()
        kind = line.get("source") or line["event"], line.get("namespace")
        self._seen[kind] += 1
        if self._seen[kind] > LINES_PER_WINDOW:
            self._dropped[kind] += 1
            raise structlog.DropEvent
        if dropped := self._dropped.pop(kind, 0):
            line["similar_lines_dropped"] = dropped
        return line


class LibraryHandler(logging.Handler):
    """Takes the standard library's logging, which asyncio and grpc use."""

    def emit(self, record: logging.LogRecord) -> None:
        words = _FIXED_WORDS.match(record.msg if isinstance(record.msg, str) else "")
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write(
            (words and words[0].strip()) or "a library complained",
            logger=record.name,
            source=f"{record.filename}:{record.lineno}",
            exc_info=record.exc_info and record.exc_info[1],
        )


def configure_logging(level: str) -> None:
    structlog.configure(
        processors=[
            FloodGate(),
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            _describe_exception,
            # The default would write the `repr` of an object that JSON cannot hold.
            structlog.processors.JSONRenderer(default=lambda value: type(value).__name__),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    set_log_level(level)
    # Below warnings, libraries log the requests themselves.
    logging.basicConfig(level=logging.WARNING, handlers=[LibraryHandler()], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    sys.unraisablehook = lambda details: _log_uncaught(details.exc_value)
    threading.excepthook = lambda details: _log_uncaught(details.exc_value)


def set_log_level(level: str) -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))


def _log_uncaught(error: BaseException | None) -> None:
    log.error("an exception was not caught", exc_info=error)


def _describe_exception(logger: WrappedLogger, level: str, line: EventDict) -> EventDict:
    error = line.pop("exc_info", None)
    error = sys.exception() if error is True else error
    chain: list[dict[str, Any]] = []
    while isinstance(error, BaseException) and len(chain) < MAX_CAUSES:
        frames = [*traceback.walk_tb(error.__traceback__)][-MAX_FRAMES:]
        places = [f"{f.f_code.co_filename}:{number} in {f.f_code.co_name}" for f, number in frames]
        chain.append({"type": type(error).__name__, "frames": places})
        if isinstance(error, CacheError):
            chain[-1]["message"] = error.message
        elif isinstance(error, ImportError):
            chain[-1]["module"] = error.name
        elif isinstance(error, OSError):
            chain[-1]["errno"] = error.errno
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if chain:
        line["exception"] = chain
    return line
