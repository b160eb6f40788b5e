"""How to reach Postgres, and which of its tables a namespace follows.

A DSN that asyncpg would read otherwise than libpq does is refused.
"""

import re
import ssl
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from pydantic import AfterValidator, Discriminator, Field, SecretStr, Tag, model_validator

from pannier_sidecar.config.credentials import PasswordSettings
from pannier_sidecar.config.fields import PositiveDuration, Section, check_url_text
from pannier_sidecar.config.templates import has_stray_braces, placeholders

_FORM = "must be postgresql://[user[:password]@]host[:port]/database, or host=... dbname=..."
_ESCAPES = (
    "in a user or password, write @ as %40, / as %2F, ? as %3F and [ as %5B; "
    "`password` and `password_file` need no escapes"
)
_HOST = re.compile(r"(\[[^\]]+\]|[^:\[\]]+)(:(?P<port>[0-9]{1,5}))?")
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_CONNECTION_OPTIONS = (
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
    *("target_session_attrs", "krbsrvname", "gsslib", "application_name"),
)
# Whole numbers, which the sidecar itself obeys. Zero is the system's default.
_NUMBERS = (
    *("connect_timeout", "tcp_user_timeout"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
)
# Ignoring these changes neither what is read nor how safely.
_HARMLESS = (
    *("client_encoding", "sslcompression", "gssdelegation", "load_balance_hosts"),
    *("max_protocol_version", "sslkeylogfile"),
)
# asyncpg cannot obey these, so each may have only the values that ask for nothing.
_UNENFORCED: dict[str, tuple[str, ...]] = {
    "channel_binding": ("prefer", "disable"),
    "gssencmode": ("prefer", "disable"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    "requiressl": ("0",),
    "replication": ("0", "false", "off", "no"),
    "min_protocol_version": ("3.0",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "hostaddr"), ()),
    **dict.fromkeys(("scram_client_key", "scram_server_key", "oauth_issuer", "oauth_scope"), ()),
    **dict.fromkeys(("oauth_client_id", "oauth_client_secret"), ()),
}
_KNOWN = (
    *(*_CONNECTION_OPTIONS, *_NUMBERS, *_HARMLESS, *_UNENFORCED),
    *("options", "fallback_application_name"),
)
# One pair of libpq's other form, such as host=db or password='a b'.
_PAIR = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'\\])*)'|((?:\\.|[^\s'\\])+))(?:\s+|$)")
# The server's settings that may stand as options of their own. A dot marks an application's.
_SETTING = re.compile(r"search_path|role|timezone|(statement|lock)_timeout|\w+\.\w+", re.IGNORECASE)
# One word of `options`, in which a backslash escapes a space.
_WORD = re.compile(r"(?:(-c\s*|--)([\w.-]+)=)?((?:\\.|\S)+)")


@dataclass(frozen=True)
class ParsedDsn:
    url: str = field(repr=False)
    """The DSN without the server's settings."""
    database: str
    settings: dict[str, str]
    """The server's settings. A pooler would refuse or drop them if they were sent on connecting."""
    numbers: dict[str, int]
    """The timeouts and keepalives, by libpq's names."""


def parse_dsn(dsn: str) -> ParsedDsn:
    """Reads a DSN. Raises ValueError, which quotes nothing that could be a part of the password."""
    if not dsn.startswith(("postgres://", "postgresql://")):
        dsn = _as_url(dsn)
    check_url_text(dsn)
    try:
        parts = urlsplit(dsn)
    except ValueError:
        raise ValueError(f"{_FORM}; {_ESCAPES}") from None
    _check_address(parts)
    given, settings, numbers = _read_options(parts), {}, {"keepalives": 1}
    options = {"application_name": given.get("fallback_application_name", "pannier")}
    for name, value in given.items():
        if name in _CONNECTION_OPTIONS:
            options[name] = value
        elif name in _NUMBERS:
            numbers[name] = max(int(value), 0)
        elif name not in _KNOWN:
            settings[name.lower()] = value
        elif name == "options":
            for flag, setting, word in _WORD.findall(value):
                if flag:
                    settings[setting.lower().replace("-", "_")] = re.sub(r"\\(.)", r"\1", word)
                else:
                    # Some hosted services choose the server by such a word.
                    options[name] = f"{options.get(name, '')} {word}".lstrip()
    if options.get("sslrootcert") == "system":
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise ValueError("its option sslrootcert=system needs sslmode=verify-full")
        paths = ssl.get_default_verify_paths()
        options["sslrootcert"] = paths.cafile or paths.openssl_cafile
    named = unquote(parts.path[1:]) or options.get("dbname") or options.get("database")
    # As in libpq, the database is by default named as the user is.
    database = named or unquote(parts.username or "") or options.get("user", "")
    return ParsedDsn(f"{dsn.partition('?')[0]}?{urlencode(options)}", database, settings, numbers)


def _as_url(pairs: str) -> str:
    if not pairs or _PAIR.sub("", pairs):
        raise ValueError(_FORM)
    options = [
        (name, re.sub(r"\\(.)", r"\1", quoted or plain))
        for name, quoted, plain in _PAIR.findall(pairs)
    ]
    return f"postgresql://?{urlencode(options, quote_via=quote)}"


def _check_value(name: str, value: str) -> None:
    if name in _NUMBERS and not re.fullmatch(r"-?[0-9]{1,9}", value):
        raise ValueError(f"its option {name} must be a whole number")
    if name in _UNENFORCED and value not in _UNENFORCED[name]:
        allowed = "".join(f" or write {name}={each}" for each in _UNENFORCED[name][:1])
        raise ValueError(
            f"its option {name} cannot be obeyed, and is not safe to ignore: remove it{allowed}. "
            "To be sure of the server, use sslmode=verify-full with sslrootcert"
        )


def _check_address(parts: SplitResult) -> None:
    if parts.netloc.count("@") > 1 or "@" in parts.path:
        raise ValueError(f"has an @ that does not end the login; {_ESCAPES}")
    hosts = parts.netloc.rpartition("@")[2]
    for host in hosts.split(",") if hosts else ():
        found = _HOST.fullmatch(host)
        if not found or not 0 < int(found["port"] or 1) < 65536:
            raise ValueError(f"has a wrong host or port; {_ESCAPES}")
    if "/" in parts.path[1:]:
        raise ValueError("has a / after the database's name")


def _read_options(parts: SplitResult) -> dict[str, str]:
    login, _, hosts = parts.netloc.rpartition("@")
    user, _, password = login.partition(":")
    database = parts.path[1:]
    in_address = {"user": user, "password": password, "host": hosts, "port": hosts}
    in_address |= {"dbname": database, "database": database}
    # After an unescaped ? or & in a password, the rest of it looks like an option.
    may_hold_password = "@" in parts.query or "password=" in parts.query
    options: dict[str, str] = {}
    for number, pair in enumerate(parts.query.split("&") if parts.query else (), 1):
        name, value = next(iter(parse_qsl(pair, keep_blank_values=True)), ("", ""))
        if name not in _KNOWN and not _SETTING.fullmatch(name):
            is_quotable = name.isidentifier() and not may_hold_password
            raise ValueError(
                f"its option {name if is_quotable else f'number {number}'} is not supported: remove"
                " it, or if it is a setting of the server, write options=-c%20name%3Dvalue"
            )
        shown = name if name in _KNOWN else f"number {number}"
        if not value:
            raise ValueError(f"its option {shown} has no value")
        if name in options or in_address.get(name):
            raise ValueError(f"its option {shown} is given twice, or belongs before the ?")
        if "+" in pair and name not in ("options", "application_name"):
            raise ValueError(f"its option {shown} has a +: write %2B for it, or %20 for a space")
        _check_value(name, value)
        options[name] = value
    if options.get("sslmode", "prefer") not in _SSL_MODES:
        raise ValueError(f"its option sslmode must be one of {', '.join(_SSL_MODES)}")
    return options


def _check_dsn(dsn: SecretStr) -> SecretStr:
    text = dsn.get_secret_value().strip()
    parse_dsn(text)
    if find_spec("asyncpg") is None:
        raise ValueError("needs asyncpg, which is in the `postgres` extra: see docs/installing.md")
    return SecretStr(text)


def _check_table(table: str) -> str:
    if not re.fullmatch(r"[^.\x00-\x1f]+(\.[^.\x00-\x1f]+)?", table):
        raise ValueError("must be a table's name, or schema.table")
    return table


def _check_key(key: str) -> str:
    template = key if "{" in key else f"{{{key}}}"
    if not placeholders(template) or has_stray_braces(template) or not template.isprintable():
        raise ValueError("must be a column's name, or columns in braces, such as {tenant}/{sku}")
    return template


def _check_template(template: str) -> str:
    if not template or has_stray_braces(template) or not template.isprintable():
        raise ValueError("must be some text, with braces only around a column's name")
    return template


Dsn = Annotated[SecretStr, AfterValidator(_check_dsn)]
Template = Annotated[str, AfterValidator(_check_template)]


class PostgresLogin(NamedTuple):
    """A database, and how to log in to it."""

    dsn: SecretStr
    password: SecretStr | None = None
    password_file: Path | None = None


class TableSettings(Section):
    keys: list[Template] = Field(default_factory=list)
    """The keys that a changed row invalidates, such as `category/{id}`. Columns go in braces."""
    tags: list[Template] = Field(default_factory=list)
    """The tags that a changed row invalidates, such as `category:{id}`, or a fixed `menu`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.keys or self.tags):
            raise ValueError("needs `keys`, `tags` or both")
        return self


Table = Annotated[
    Annotated[str, AfterValidator(_check_key), Tag("[text]")]
    | Annotated[TableSettings, Tag("[group]")],
    Discriminator(lambda value: "[text]" if isinstance(value, str | int) else "[group]"),
]


class OutboxSettings(PasswordSettings):
    tables: dict[Annotated[str, AfterValidator(_check_table)], Table] = Field(min_length=1)
    """For each table, its `keys` and `tags`, or just the column that holds a row's key."""
    dsn: Dsn | None = None
    """The primary that holds the tables. By default, the Postgres origin's."""
    password: SecretStr | None = None
    """A password, in place of the one in `outbox.dsn`."""
    password_file: Path | None = None
    """A file that holds the password for `outbox.dsn`. It is read for each new connection."""
    notify: bool = True
    """Whether the trigger sends NOTIFY. Without it, changes wait for the next poll."""
    trust_keys: bool = False
    """Vouches that `origin.query` spells keys as `tables` does, where its plan cannot show that."""
    poll_interval: PositiveDuration = 0.5
    """How often the outbox is read unprompted. A dead drainer is replaced after four of these."""
    timeout: PositiveDuration = 5
    """How long Postgres may take over one statement."""
    retention: PositiveDuration = 600
    """How long changes are kept for a fleet that is away. Later, its namespace is invalidated."""

    @property
    def postgres_login(self) -> PostgresLogin | None:
        return PostgresLogin(self.dsn, self.password, self.password_file) if self.dsn else None

    @model_validator(mode="after")
    def _check_password(self) -> Self:
        if self.has_password and not self.dsn:
            raise ValueError("a password needs `dsn`; without one, the origin's login is used")
        return self
