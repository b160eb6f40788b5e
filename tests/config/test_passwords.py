import pytest
from pydantic import ValidationError

from pannier_sidecar.config.origin_settings import PostgresOriginSettings
from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.config.redis_settings import RedisSettings, SentinelSettings

DSN = "postgresql://app@localhost/shop"


@pytest.mark.parametrize(
    ("group", "others"),
    [
        (RedisSettings, {"url": "redis://localhost"}),
        (SentinelSettings, {"service": "main"}),
        (OutboxSettings, {"dsn": DSN, "tables": {"links": "id"}}),
        (PostgresOriginSettings, {"type": "postgres", "dsn": DSN, "query": "SELECT $1"}),
    ],
)
def test_a_password_is_given_in_only_one_way(group, others):
    assert group(**others, password="secret").has_password
    assert group(**others, password_file="/run/password").has_password
    with pytest.raises(ValidationError, match="either `password` or `password_file`"):
        group(**others, password="secret", password_file="/run/password")
