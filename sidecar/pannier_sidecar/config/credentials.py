"""Certificates and passwords: their settings, and what the daemon reads from their files.

gRPC and asyncpg take the files and make their own contexts, which are as lenient as these.
"""

import ssl
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import FilePath, SecretStr, StringConstraints, model_validator

from pannier_sidecar.config.fields import Section


# How the sidecar, as a client, checks a server and names itself.
class OriginTlsSettings(Section):
    _is_checked_at_start: ClassVar[bool] = True

    ca_file: FilePath | None = None
    """A private CA's certificate, trusted in place of the usual ones."""
    cert_file: FilePath | None = None
    """A client certificate."""
    key_file: FilePath | None = None
    """The client certificate's key."""

    def read_files(self) -> tuple[bytes | None, ...]:
        """Reads the CA's certificate, the key and the client's certificate."""
        files = self.ca_file, self.key_file, self.cert_file
        return tuple(path.read_bytes() if path else None for path in files)

    def context(self) -> ssl.SSLContext:
        """Verifies the server's chain and name, against `ca_file` or else the system's CAs."""
        context = ssl.create_default_context(cafile=self.ca_file)
        # From Python 3.13 the default also demands every extension that RFC 5280 asks of a CA.
        # Plain `openssl req -x509` leaves out keyUsage, and curl, libpq and gRPC take such a CA.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.cert_file:
            _load_identity(context, self.cert_file, self.key_file)
        return context

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self._is_checked_at_start:
            if (self.cert_file is None) != (self.key_file is None):
                raise ValueError("set both `cert_file` and `key_file`, or neither")
            _check_loading(self.context)
        return self


class RedisTlsSettings(OriginTlsSettings):
    # Its files are loaded on connecting, and its `cert_file` may hold the key as well.
    _is_checked_at_start: ClassVar[bool] = False

    ca_file: FilePath | None = None
    """A private CA's certificate, which is then trusted in place of the system's CAs."""
    server_name: Annotated[str, StringConstraints(pattern=r"^[\w:][\w.:-]*$")] | None = None
    """The name that every server's certificate must hold. By default, its own or the URL's host."""


class ApiTlsSettings(Section):
    cert_file: FilePath
    """The sidecar's certificate, followed by any intermediate ones."""
    key_file: FilePath
    """The certificate's key."""
    client_ca_file: FilePath | None = None
    """With it, every client must show a certificate that this CA signed."""

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2"])
        _load_identity(context, self.cert_file, self.key_file)
        if self.client_ca_file:
            context.load_verify_locations(self.client_ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        _check_loading(self.context)
        return self


def _load_identity(context: ssl.SSLContext, cert_file: Path, key_file: Path | None) -> None:
    # With no password given, OpenSSL would ask for one on the terminal.
    context.load_cert_chain(cert_file, key_file, password="")


def _check_loading(load: Callable[[], ssl.SSLContext]) -> None:
    try:
        load()
    except OSError as error:
        raise ValueError(
            f"needs readable PEM files, and a matching key with no password: {error.strerror}"
        ) from None


# Passwords that are kept in files, so that they can change under a running sidecar.


class UnreadablePassword(Exception):
    """Its message names the file, and holds nothing of what is in it."""


class PasswordSettings(Section):
    # Each group declares the pair itself, with its own words and place on the settings page.
    if TYPE_CHECKING:
        password: SecretStr | None
        password_file: Path | None

    @property
    def has_password(self) -> bool:
        return bool(self.password or self.password_file)

    @model_validator(mode="after")
    def _check_one_password(self) -> Self:
        if self.password is not None and self.password_file is not None:
            raise ValueError("set either `password` or `password_file`, not both")
        return self


def read_password(password: SecretStr | None, file: Path | None) -> str | None:
    """Returns the password, less what editors put around a line. Call it for each connection."""
    if file is None:
        return None if password is None else password.get_secret_value()
    try:
        text = file.read_bytes().removeprefix(BOM_UTF8).rstrip(b"\r\n").decode()
    except OSError as error:
        raise UnreadablePassword(f"password_file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UnreadablePassword(f"password_file {file} is not UTF-8 text") from None
    if not text:
        raise UnreadablePassword(f"password_file {file} is empty")
    return text
