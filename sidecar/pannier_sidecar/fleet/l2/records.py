"""One namespace's records in Redis: their names, their fields and their bytes.

A checksum over the record and the name that it was stored under turns damaged or misplaced bytes
into a miss. So does a format that this version does not know.
"""

from pannier_sidecar.cache.model import Record
from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.fleet.codec import Codec
from pannier_sidecar.fleet.redis.keys import Keys

# Format, state, version, load ID, position, load seconds, number of tags.
CODEC = Codec(1, "<BBQQQfH", is_checksum_first=True)
# A record that must be revalidated and took no time to load is an original.
NOT_FOUND, FOUND, MUST_REVALIDATE = 0, 1, 2


class Layout:
    """What one set of a namespace's settings means in Redis."""

    def __init__(self, namespace: str, settings: NamespaceSettings, keys: Keys) -> None:
        self.prefix = keys.values(namespace)
        self.schema = schema_of(settings)
        self.fields = f"1m{self.schema}", f"1v{self.schema}"
        self.has_originals = settings.origin is None
        self.lease_ms = int(settings.lease_ttl * 1000) + 1
        self.version_ms = int(settings.min_version_ttl * 1000)
        self.hold_off_ms = int(settings.hold_off * 1000)

    def checksum_prefix(self, epoch: str) -> str:
        """With the key after it, this is the name that a record's checksum covers."""
        return f"{epoch} {len(self.schema)} {self.schema} {self.prefix}"

    def encode(
        self, epoch: str, key: str, record: Record, load_id: int, position: int, seconds: float
    ) -> bytes:
        state = MUST_REVALIDATE if record.must_revalidate else FOUND
        state = NOT_FOUND if record.value is None else state
        fields = state, record.version, load_id, position, record.load_seconds(seconds)
        name = (self.checksum_prefix(epoch) + key).encode()
        return CODEC.encode(fields, record.tags, record.value or b"", name)
