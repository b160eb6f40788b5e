"""A URL or DSN is read as its writer meant it, or refused."""

import random
from urllib.parse import quote, unquote, urlsplit

import pytest
from pydantic import ValidationError

from pannier_sidecar.config.postgres_settings import parse_dsn
from pannier_sidecar.config.redis_settings import RedisSettings


def redis_url(url, **more):
    return RedisSettings(url=url, **more).url.get_secret_value()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://a:1#hunter2", "%23"),
        ("redis://a:12#hunter2@b", "%23"),
        ("redis://a:12?hunter2@b", "query"),
        ("redis://a:12/hunter2@b", "%2F"),
        ("redis://:x/hunter2@b", "%2F"),
        ("redis://:x@hunter2@b", "%40"),
        ("redis://:[hunter2@b", "%5B"),
        ("redis://:hunter2%ff@b", "%25"),
        ("redis://:hun\tter2@b", "invisible"),
        ("redis://hunter2@b", "no password"),
        ("redis://a?db=2", "query"),
        ("redis://a:", "port"),
        ("redis://a,b", "host"),
        ("redis://a/one", "number"),
        ("redis://a/-1", "number"),
        ("redis://a/1/2", "number"),
        ("redis://a/\N{ARABIC-INDIC DIGIT ONE}", "number"),
        ("unix://run/redis.sock", "absolute path"),
        ("unix://", "absolute path"),
        ("a:6379", "redis://"),
    ],
)
def test_a_doubtful_redis_url_is_refused(url, cause):
    with pytest.raises(ValidationError, match=cause) as refused:
        redis_url(url)
    assert "ter2" not in str(refused.value)


def test_plain_redis_urls_pass():
    for url in "redis://a", "rediss://u:p%40@[::1]:1/2", "redis://a_b/", "unix://:p@/a.sock":
        assert redis_url(url + "\n") == url
    assert redis_url("redis://u@a", password="p")
    with pytest.raises(ValidationError, match="only the database 0"):
        redis_url("redis://a/1", cluster=True)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("u:12#hunter2@a/db", "%23"),
        ("u:12/hunter2@a/db", "%2F"),
        ("u:x@hunter2@a/db", "%40"),
        ("u:12?hunter2=x@a/db", "option number 1"),
        ("a:hunter2/db", "port"),
        ("a/db?password=x&hunter2=y", "option number 2"),
        ("a/db?password=hunter2+x", "%2B"),
        ("a/db?connect_timeout=3s", "connect_timeout must be a whole number"),
        ("a/db?password=hunter2&channel_binding=require", "channel_binding cannot be obeyed"),
        ("a/db?gssencmode=require", "gssencmode cannot be obeyed"),
        ("a/db?require_auth=scram-sha-256", "require_auth cannot be obeyed"),
        ("a/db?requiressl=1", "requiressl cannot be obeyed"),
        ("a/db?sslcrldir=/crl", "sslcrldir cannot be obeyed"),
        ("a/db?sslrootcert=system&sslmode=require", "needs sslmode=verify-full"),
        ("a/db?ssl_mode=require", "ssl_mode is not supported"),
        ("a/db?sslmode=", "no value"),
        ("a/db?sslmode=true", "one of"),
        ("a/db?sslmode=require&sslmode=disable", "twice"),
        ("a/db?port=6432", "before the ?"),
        ("a/db?dbname=other", "twice"),
        ("a/db/schema", "/ after"),
    ],
)
def test_a_doubtful_dsn_is_refused(rest, cause):
    with pytest.raises(ValueError, match=cause) as refused:
        parse_dsn(f"postgresql://{rest}")
    assert "hunter2" not in str(refused.value)


def test_the_servers_settings_are_taken_out_of_a_dsn():
    options = quote(r"-c search_path=a,\ b --work-mem=1MB endpoint=e")
    dsn = parse_dsn(f"postgres://u@a:1,b/db?app.tenant=7&sslmode=require&options={options}")
    assert dsn.settings == {"app.tenant": "7", "search_path": "a, b", "work_mem": "1MB"}
    assert dsn.url.endswith("?application_name=pannier&sslmode=require&options=endpoint%3De")


@pytest.mark.parametrize(
    ("scheme", "read"), [("redis", redis_url), ("postgresql", lambda dsn: parse_dsn(dsn).url)]
)
def test_any_password_is_read_whole_or_refused(scheme, read):
    chance = random.Random(1)
    for _ in range(2000):
        password = "".join(chance.choices("1a:/?#@[]&=+ ,", k=chance.randint(1, 5)))
        escaped = read(f"{scheme}://u:{quote(password, safe='')}@host/0")
        assert unquote(urlsplit(escaped).password) == password
        try:
            parts = urlsplit(read(f"{scheme}://u:{password}@host/0"))
        except ValueError:
            continue
        assert (parts.password, parts.hostname) == (password, "host")
