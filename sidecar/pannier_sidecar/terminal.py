"""How a command speaks and ends. Users' text is shown without letting it steer their terminal."""

import enum
import sys
from collections.abc import Sequence

STANDARD_INPUT = "-"
_UNITS = (("h", 3600), ("m", 60), ("s", 1), ("ms", 1e-3), ("us", 1e-6))


def printable(text: str, *, keep: str = "") -> str:
    """Writes control characters, other than those to `keep`, as escapes."""
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def say(message: str) -> None:
    """Tells the person something, apart from the command's output."""
    print(printable(message, keep="\n"), file=sys.stderr)


def table(rows: Sequence[Sequence[str]], *, left: int = 1) -> list[str]:
    """Lines in which the first `left` columns are aligned left, and the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def show_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, size = next((each for each in _UNITS if abs(seconds) >= each[1]), _UNITS[-1])
    return (
        f"{seconds / size:.3g}{unit}"
        if abs(seconds / size) < 100
        else f"{seconds / size:.0f}{unit}"
    )


class Exit(enum.IntEnum):
    OK = 0
    NOT_FOUND = 1
    BAD_INPUT = 2
    """As argparse has it."""
    UNKNOWN = 3
    """Nothing failed, but there is no answer or confirmation yet."""
    FAILED = 4


class CommandError(Exception):
    """Ends the command with a message and no traceback."""

    def __init__(self, message: str, exit_code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code
