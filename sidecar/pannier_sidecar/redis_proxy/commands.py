"""What each command means to a cache. One that is not listed may have written any key."""

from enum import Enum, auto
from typing import Final


class Kind(Enum):
    GET = auto()
    MGET = auto()
    HARMLESS = auto()
    """It changes no key, and nothing about its connection."""
    WRITE = auto()
    """It changes no keys but those that it names."""
    UNKNOWN = auto()
    """It may change any key, as a script may, and Redis's tracking tells which."""
    UNANNOUNCED = auto()
    """It may change every key, and tracking says nothing."""
    STATE = auto()
    """It may change its connection's state."""
    SUBSCRIPTION = auto()
    """It has a reply for each channel."""
    OPAQUE = auto()
    """From it on, replies cannot be matched with commands."""


class Meaning:
    def __init__(self, kind: Kind, keys: slice = slice(0)) -> None:
        self.kind = kind
        self.keys = keys
        """The arguments that may be keys."""


_FIRST: Final = slice(1, 2)
_ALL: Final = slice(1, None)
_NAMES: Final = {
    Meaning(Kind.GET, _FIRST): b"GET",
    Meaning(Kind.MGET, _ALL): b"MGET",
    Meaning(Kind.HARMLESS): b"""
        ACL BITCOUNT BITFIELD_RO BITPOS COMMAND CONFIG DBSIZE DUMP ECHO EVALSHA_RO EVAL_RO EXISTS
        EXPIRETIME FCALL_RO GEODIST GEOHASH GEOPOS GEOSEARCH GETBIT GETRANGE HEXISTS HGET HGETALL
        HKEYS HLEN HMGET HRANDFIELD HSCAN HSTRLEN HVALS INFO KEYS LCS LINDEX LLEN LPOS LRANGE MEMORY
        OBJECT PEXPIRETIME PING PTTL PUBLISH PUBSUB QUIT RANDOMKEY ROLE SCAN SCARD SCRIPT SDIFF
        SINTER SINTERCARD SISMEMBER SLOWLOG SMEMBERS SMISMEMBER SORT_RO SPUBLISH SRANDMEMBER SSCAN
        STRLEN SUBSTR SUNION TIME TOUCH TTL TYPE WAIT WAITAOF XINFO XLEN XPENDING XRANGE XREAD
        XREVRANGE ZCARD ZCOUNT ZDIFF ZINTER ZINTERCARD ZLEXCOUNT ZMSCORE ZRANDMEMBER ZRANGE
        ZRANGEBYLEX ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK ZSCAN
        ZSCORE ZUNION""",
    Meaning(Kind.WRITE, _FIRST): b"""
        APPEND BITFIELD DECR DECRBY EXPIRE EXPIREAT GEOADD GEOSEARCHSTORE GETDEL GETEX GETSET HDEL
        HINCRBY HINCRBYFLOAT HMSET HSET HSETNX INCR INCRBY INCRBYFLOAT LINSERT LPOP LPUSH LPUSHX
        LREM LSET LTRIM MOVE PERSIST PEXPIRE PEXPIREAT PFADD PFMERGE PSETEX RESTORE RPOP RPUSH
        RPUSHX SADD SDIFFSTORE SET SETBIT SETEX SETNX SETRANGE SINTERSTORE SPOP SREM SUNIONSTORE
        XACK XADD XAUTOCLAIM XCLAIM XDEL XTRIM ZADD ZDIFFSTORE ZINCRBY ZINTERSTORE ZPOPMAX ZPOPMIN
        ZRANGESTORE ZREM ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE ZUNIONSTORE""",
    Meaning(Kind.WRITE, slice(1, 3)): b"""
        BLMOVE BRPOPLPUSH COPY LMOVE RENAME RENAMENX RPOPLPUSH SMOVE""",
    Meaning(Kind.WRITE, slice(1, -1)): b"BLPOP BRPOP BZPOPMAX BZPOPMIN",
    Meaning(Kind.WRITE, slice(1, None, 2)): b"MSET MSETNX",
    Meaning(Kind.WRITE, _ALL): b"DEL PFCOUNT UNLINK",
    Meaning(Kind.UNANNOUNCED): b"DEBUG SWAPDB",
    Meaning(Kind.STATE): b"AUTH CLIENT DISCARD EXEC HELLO MULTI RESET SELECT UNWATCH WATCH",
    Meaning(Kind.SUBSCRIPTION): b"""
        PSUBSCRIBE PUNSUBSCRIBE SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE UNSUBSCRIBE""",
    Meaning(Kind.OPAQUE): b"MONITOR PSYNC REPLCONF SYNC",
}
MEANINGS: Final = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}
_UNKNOWN: Final = Meaning(Kind.UNKNOWN)
_OPAQUE: Final = Meaning(Kind.OPAQUE)
_MAY_BLOCK: Final = frozenset(
    b"""BLMOVE BLMPOP BLPOP BRPOP BRPOPLPUSH BZMPOP BZPOPMAX BZPOPMIN""".split()
)
_READS_STREAMS: Final = (b"XREAD", b"XREADGROUP")


class Command:
    """One command, from when it is parsed until its last reply."""

    def __init__(
        self, arguments: list[bytes], data: bytes = b"", start: int = 0, end: int = 0
    ) -> None:
        """Its own bytes are `data[start:end]`, which a hit never needs."""
        self._data, self._start, self._end = data, start, end
        self.arguments = arguments
        self.name = name = arguments[0]
        if (meaning := MEANINGS.get(name)) is None:
            self.name = name.upper()
            # Redis may read a name only up to a zero byte.
            meaning = _OPAQUE if b"\0" in name else MEANINGS.get(self.name, _UNKNOWN)
        self.kind = kind = meaning.kind
        # Latin-1 gives any bytes a text of their own.
        self.keys: list[str]
        if meaning.keys is _FIRST and len(arguments) > 1:
            self.keys = [arguments[1].decode("latin-1")]
        else:
            self.keys = [key.decode("latin-1") for key in arguments[meaning.keys]]
        self.is_read = (kind is Kind.GET and len(arguments) == 2) or (
            kind is Kind.MGET and len(arguments) > 1
        )
        """It is a GET or an MGET that Redis would not refuse for its form."""
        self.replies = 1
        """How many are still to come."""
        self.has_waited = False
        """It has waited for its keys to be filled, which it does once."""
        self.misses: list[str] | None = None
        """The keys that were filled for it."""
        is_client = kind is Kind.STATE and self.name == b"CLIENT"
        if is_client and (self.subcommand == b"REPLY" or b"\0" in self.subcommand):
            self.kind = Kind.OPAQUE

    def take_bytes(self) -> bytes:
        data, self._data = self._data, b""
        return data[self._start : self._end]

    @property
    def subcommand(self) -> bytes:
        return self.arguments[1].upper() if len(self.arguments) > 1 else b""

    @property
    def may_block(self) -> bool:
        if self.name in _READS_STREAMS:
            return any(argument.upper() == b"BLOCK" for argument in self.arguments)
        return self.name in _MAY_BLOCK
