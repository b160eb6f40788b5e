"""Finds where each of Redis's messages ends, without keeping any.

hiredis parses messages, but tells no offsets and holds all of a value. A proxy must pass bytes on
unchanged, and a value may be larger than its memory.
"""

from typing import Final

INCOMPLETE: Final = -1
_MAX_DIGITS: Final = 18
# Redis refuses a request of more arguments as soon as it has read their count.
_MAX_ARGUMENTS: Final = (1 << 31) - 1

ARRAY: Final = ord("*")
STRING: Final = ord("$")
PUSH: Final = ord(">")
ERROR: Final = ord("-")
_SET: Final = ord("~")
_MAP: Final = ord("%")
_ATTRIBUTES: Final = ord("|")
_LONG_ERROR: Final = ord("!")
_VERBATIM: Final = ord("=")
_RETURN: Final = ord("\r")
_NEWLINE: Final = ord("\n")
_ZERO: Final = ord("0")


class UnusualRequest(Exception):
    """A request is not in the protocol's usual form, so only Redis can say what it means."""


class Framer:
    """Follows one direction of one connection."""

    def __init__(self, *, of_requests: bool = False) -> None:
        self.resume_at = 0
        """After INCOMPLETE: where the bytes begin that must be given again, with more of them."""
        self._of_requests = of_requests
        self._elements = 0
        """How many the message still needs."""
        self._skipped = 0
        """How many bytes the current string still needs."""
        self._is_in_text = False
        """The current element ends with its line, however long that is."""

    @property
    def is_between_messages(self) -> bool:
        return not (self._elements or self._skipped or self._is_in_text)

    @property
    def awaited_bytes(self) -> int:
        """How much of the current string has yet to come."""
        return self._skipped

    def end_of(self, data: bytes, at: int) -> int:
        """Reads on from `at`. Returns where the message ends, or INCOMPLETE."""
        size = len(data)
        while True:
            if self._skipped:
                if at + self._skipped > size:
                    self._skipped -= size - at
                    self.resume_at = size
                    return INCOMPLETE
                at, self._skipped = at + self._skipped, 0
            elif self._is_in_text:
                if not (at := data.find(b"\n", at) + 1):
                    self.resume_at = size
                    return INCOMPLETE
                self._is_in_text = False
            elif (line_end := self._read_line(data, at)) == INCOMPLETE:
                self.resume_at = at
                return INCOMPLETE
            else:
                at = line_end
            if self.is_between_messages:
                return at

    def _read_line(self, data: bytes, start: int) -> int:
        """Counts the element that begins here. Returns where its string or its text begins."""
        if start >= len(data):
            return INCOMPLETE
        kind, at, number = data[start], start + 1, 0
        if self._of_requests and kind != (STRING if self._elements else ARRAY):
            raise UnusualRequest
        while at < len(data) and at - start <= _MAX_DIGITS and 0 <= data[at] - _ZERO <= 9:
            number, at = 10 * number + data[at] - _ZERO, at + 1
        if at + 1 >= len(data):
            return INCOMPLETE
        has_number = data[at] == _RETURN and data[at + 1] == _NEWLINE and at > start + 1
        if self._of_requests and not (
            has_number and (kind == STRING or 0 < number <= _MAX_ARGUMENTS)
        ):
            raise UnusualRequest
        self._elements = max(self._elements - 1, 0)
        if not has_number:
            self._is_in_text = True
            return at
        if kind in (STRING, _VERBATIM, _LONG_ERROR):
            self._skipped = number + 2
        elif kind in (ARRAY, PUSH, _SET):
            self._elements += number
        elif kind == _MAP:
            self._elements += 2 * number
        elif kind == _ATTRIBUTES:
            # The element that they describe follows them.
            self._elements += 2 * number + 1
        return at + 2
