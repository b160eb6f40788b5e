"""The names of a fleet's Redis keys and channels.

A prefix holds neither "@" nor "{", and a namespace no ":", so no two names can collide. With the
prefix P, they are:

    P:@NAMESPACE:KEY      hash: the key's values, one for each schema, and its leases (value.lua)
    P:{P}:log             stream: the invalidations. An entry in an unknown format empties L1.
    P:{P}:marks           sorted set: the epoch, and each tag's and namespace's last invalidation
    P:{P}:members         sorted set: the sidecars
    P:{P}:roster          sorted set: the sidecars that ran lately, by when
    P:{P}:roll            hash: the sidecars that a roll call waits for
    P:{P}:facts           hash: the longest life of the members' entries, the Cluster primaries
                          in use, and the last failover
    P:{P}:past            hash: earlier epochs, so that their consistency tokens stay cheap
    P:{P}:writes          the Sets that are on their way to an origin
    P:{P}:role:*          elections; `relay:*` is that of a namespace's `channel`
    P:{P}:place:*         with `relayed:*`, places in other regions' logs
    P:{P}:rate:*          rate limits
    P:{P}:hot:*           with `round:*`, the hot keys that a new sidecar copies
    P:{P}:queue:*         the write-behind queues
    P:{NUMBER}:watermark  hash, in a Cluster: up to which log entry a shard has run every delete,
                          and on which server process it was last replayed
    P:{P}:inbox:MEMBER    channel: ends of loads, and confirmations of purges
"""


class Keys:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.log = self.control("log")
        self.members = self.control("members")
        self.roster = self.control("roster")
        self.marks = self.control("marks")
        self.log_keys = (self.log, self.marks, self.members)
        self.all_values = f"{prefix}:@"
        """What comes before each namespace."""

    def values(self, namespace: str) -> str:
        """What comes before each of a namespace's keys."""
        return f"{self.all_values}{namespace}:"

    def control(self, name: str) -> str:
        """The fleet's own keys share one Cluster slot, so that a script can use several."""
        return f"{self._prefix}:{{{self._prefix}}}:{name}"

    def inbox(self, member: str) -> str:
        return self.control(f"inbox:{member}")

    def watermark(self, hash_tag: int) -> str:
        return f"{self._prefix}:{{{hash_tag}}}:watermark"
