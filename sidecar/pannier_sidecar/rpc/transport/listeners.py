"""Where a server listens and who may call it, by the same rules for both transports."""

import errno
import hmac
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from pannier_sidecar.cache.model import Code
from pannier_sidecar.config.credentials import ApiTlsSettings
from pannier_sidecar.config.load import stamp_of
from pannier_sidecar.rpc.transport.wire import StatusError

# Every worker of an application may connect at once. The kernel lowers this to its own maximum.
BACKLOG = 4096
# Connecting needs write permission, and the application may run as any user.
SOCKET_MODE = 0o666

_UNIX = "unix:"
_NO_SUCH_INTERFACE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
log = structlog.get_logger()


@dataclass(frozen=True)
class BoundAddress:
    address: str  # with its real port
    sockets: list[socket.socket]  # a name such as localhost can stand for several
    path: Path | None = None

    def close(self) -> None:
        for sock in self.sockets:
            sock.close()
        if self.path:
            self.path.unlink(missing_ok=True)


def listen(addresses: Sequence[str]) -> list[BoundAddress]:
    """Listens on all of the addresses or on none."""
    listeners = []
    with ExitStack() as undo:
        for address in addresses:
            try:
                listener = (_listen_unix if address.startswith(_UNIX) else _listen_tcp)(address)
            except OSError as error:
                reason = f"cannot listen on {address}: {error.strerror or error}"
                raise (OSError(error.errno, reason) if error.errno else OSError(reason)) from None
            undo.callback(listener.close)
            listeners.append(listener)
        undo.pop_all()
    return listeners


def _listen_tcp(address: str) -> BoundAddress:
    host, _, port_text = address.rpartition(":")
    if not (host and port_text.isdecimal() and int(port_text) <= 0xFFFF):
        raise OSError("an address is host:port or unix:///path")
    port = int(port_text)
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    sockets = []
    with ExitStack() as undo:
        for family, ip in dict.fromkeys((entry[0], entry[4][0]) for entry in found):
            try:
                sock = socket.create_server((ip, port), family=family, backlog=BACKLOG)
            except OSError as error:
                if error.errno in _NO_SUCH_INTERFACE:  # localhost names ::1 even without IPv6
                    continue
                raise OSError(error.errno, os.strerror(error.errno or 0)) from None
            sockets.append(undo.enter_context(sock))
            port = sock.getsockname()[1]
        undo.pop_all()
    if not sockets:
        raise OSError(errno.EADDRNOTAVAIL, "this machine has no such address")
    return BoundAddress(f"{host}:{port}", sockets)


def _listen_unix(address: str) -> BoundAddress:
    path = Path(address.removeprefix(_UNIX).removeprefix("//"))
    _remove_leftover(path)
    with ExitStack() as undo:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX))
        sock.bind(str(path))
        path.chmod(SOCKET_MODE)
        sock.listen(BACKLOG)
        undo.pop_all()
    return BoundAddress(address, [sock], path)


def _remove_leftover(path: Path) -> None:
    """Removes the socket file of a process that died, and nothing else."""
    if not path.exists():
        return
    if not path.is_socket():
        raise OSError(errno.EEXIST, "a file that is not a socket is in the way")
    with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):
        probe.setblocking(False)  # a live server's full backlog would block
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise OSError(errno.EADDRINUSE, "another process is listening there")


def check_token(authorization: bytes, token: bytes) -> None:
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given, token):
        details = "the token is wrong" if given else "this sidecar needs a token"
        raise StatusError(Code.UNAUTHENTICATED, details)


class Certificates:
    """Reads its files again at the first handshake after they change, as a renewal needs."""

    def __init__(self, settings: ApiTlsSettings) -> None:
        self._settings = settings
        self.files = [settings.cert_file, settings.key_file, settings.client_ca_file]
        self._stamps = self._stamp()
        self._context = settings.context()

    def for_asyncio(self) -> ssl.SSLContext:
        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            self.renew()
            connection.context = self._context

        # OpenSSL calls it in every handshake, also one that names no server.
        self._context.sni_callback = choose
        return self._context

    def renew(self) -> bool:
        """Reads the files again if they have changed. Returns whether it has taken new ones."""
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
        return [stamp_of(file) for file in self.files if file]
