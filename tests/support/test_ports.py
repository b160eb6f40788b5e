import errno
import socket

import pytest

from tests.support.waiting import free_port, releasing_ports, reservations

# An unreserved port is picked about once in 7,000 tries, so these give some 30 collisions.
PORTS, PICKS = 200, 1000


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_no_other_listener_is_given_a_reserved_port(host):
    reserved = {free_port() for _ in range(PORTS)}
    assert len(reserved) == PORTS
    for _ in range(PICKS):
        with socket.create_server((host, 0)) as listener:
            assert listener.getsockname()[1] not in reserved


async def test_a_port_stays_reserved_and_refuses_while_its_server_is_down(redis):
    for _ in range(2):
        redis.kill()
        assert is_taken(redis.port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", redis.port))
        await redis.start()


async def test_a_stopped_sidecar_and_origin_keep_their_ports(world, origin):
    sidecar = await world.sidecar()
    await sidecar.stop()
    await origin.close()
    for address in (sidecar.address, sidecar.ops_address, origin.url):
        assert is_taken(int(address.rpartition(":")[2]))


def test_only_the_ports_of_a_block_are_given_back():
    free_port()
    with releasing_ports():
        free_port()
        earlier, later = reservations[-2:]
    assert earlier.fileno() != -1
    assert later.fileno() == -1


def is_taken(port):
    """Asks at another address than the server's, where its closed connections do not linger."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.2", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
