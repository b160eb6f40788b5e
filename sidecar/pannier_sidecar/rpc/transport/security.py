"""The token and the certificates that guard TCP addresses, for both transports."""

import hmac
import ssl
from pathlib import Path

import grpc
import structlog

from pannier_sidecar.config.credentials import ApiTlsSettings
from pannier_sidecar.config.load import stamp_of

from .wire import StatusError

log = structlog.get_logger()


def check_token(authorization: bytes, token: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given, token):
        details = "the token is wrong" if given else "this sidecar needs a token"
        raise StatusError(grpc.StatusCode.UNAUTHENTICATED, details)


class Certificates:
    """Reads its files again at the first handshake after they change, as a renewal needs."""

    def __init__(self, settings: ApiTlsSettings) -> None:
        self._settings = settings
        self._files = [settings.cert_file, settings.key_file, settings.client_ca_file]
        self._stamps = self._stamp()
        self._context = settings.context()

    def for_asyncio(self) -> ssl.SSLContext:
        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            self._renew()
            connection.context = self._context

        # OpenSSL calls it in every handshake, also one that names no server.
        self._context.sni_callback = choose
        return self._context

    def for_grpcio(self) -> grpc.ServerCredentials:
        def configuration() -> grpc.ServerCertificateConfiguration:
            cert, key, client_ca = map(_read, self._files)
            return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca or None)

        return grpc.dynamic_ssl_server_credentials(
            configuration(),
            lambda: configuration() if self._renew() else None,  # type: ignore[arg-type,return-value]
            require_client_authentication=self._settings.client_ca_file is not None,
        )

    def _renew(self) -> bool:
        before, self._stamps = self._stamps, self._stamp()
        if self._stamps == before:
            return False
        try:
            self._context = self._settings.context()
        except OSError as error:
            log.error("refused the new `tls` files; the old ones stay", reason=error.strerror)
            return False
        log.info("read the new `tls` files")
        return True

    def _stamp(self) -> list[object]:
        return [stamp_of(file) for file in self._files if file]


def _read(file: Path | None) -> bytes:
    return file.read_bytes() if file else b""
