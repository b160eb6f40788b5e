"""The keys of a namespace's latest misses, loads and Sets, which `pannier top` groups by prefix.

Noting one is a single append. All the work is left to whoever asks.
"""

from collections import deque
from typing import Final

# Enough to tell a share to within a few points.
MAX_KEYS: Final = 500
WINDOW_SECONDS: Final = 60


class Trail:
    def __init__(self) -> None:
        self._notes: deque[tuple[str, float]] = deque(maxlen=MAX_KEYS)

    def note(self, key: str, now: float) -> None:
        self._notes.append((key, now))

    def latest(self, now: float) -> tuple[list[str], float]:
        """The keys of the last minute, newest first, and the seconds that they stand for."""
        notes = self._notes
        keys = [key for key, at in notes if at > now - WINDOW_SECONDS]
        keys.reverse()
        seconds: float = now - notes[0][1] if notes else 0.0
        # A lone miss of a moment ago is no high rate.
        least = 0.001 if len(keys) == MAX_KEYS else 1.0
        return keys, min(max(seconds, least), float(WINDOW_SECONDS))
