"""Until when what this sidecar has heard of the fleet's invalidations is known to be enough."""

from pannier_sidecar.cache.model import NEVER, Entry


class Trust:
    __slots__ = (
        "delay",
        "oldest_mark",
        "position",
        "read_at",
        "regained_at",
        "remembers_from",
        "until",
    )

    def __init__(self, delay: float) -> None:
        self.delay = delay
        self.position = 0
        """The newest log position that is known to exist."""
        self.read_at = 0
        """Redis's clock at the last read of values. Positions follow that clock."""
        self.remembers_from = 0
        """This sidecar knows nothing of the keys that were invalidated up to this position."""
        self.oldest_mark = float("inf")
        """Redis still has the tag marks from this position on, since some entry may need them."""
        self.until = NEVER
        """Before this time, every invalidation older than `delay` has been applied."""
        self.regained_at = NEVER
        """When Redis could last be asked again, after a time in which it could not."""

    @property
    def as_of(self) -> int:
        """The present moment, as clients pass it back. To them, 0 means that there is none."""
        return max(self.position, 1)

    @property
    def missed_at(self) -> int:
        """A miss's moment, which is after every delete before the read, heard of or not."""
        return max(self.as_of, self.read_at)

    def confirmed_until(self, entry: Entry) -> float:
        # An invalidation that a load missed is younger than the load.
        return max(self.until, entry.loaded_at + self.delay)
