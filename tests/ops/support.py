import asyncio
import subprocess

import yaml

from pannier.v1 import admin_pb2
from pannier.v1.admin_pb2_grpc import AdminServiceStub
from pannier_sidecar.config.settings import Settings
from tests.support.sidecar import NAMESPACE, TIMEOUT, settings_of
from tests.support.waiting import eventually


async def reload(sidecar, *arguments, **more):
    """Gives an embedded sidecar new settings, written as for `world.sidecar`."""
    settings = settings_of(*arguments, **addresses_of(sidecar) | more)
    await sidecar.daemon.reload(Settings.model_validate(settings))


def addresses_of(sidecar):
    return {"listen": [sidecar.address], "ops_listen": sidecar.ops_address}


def yaml_of(*arguments, **more):
    return yaml.safe_dump(settings_of(*arguments, **more))


async def logged(process, start):
    """Waits for the first line whose event starts so."""

    def lines():
        return [line for line in process.logs() if line["event"].startswith(start)]

    return (await eventually(lines))[0]


async def admin(sidecar, method, **fields):
    request = getattr(admin_pb2, f"{method}Request")(**fields)
    return await getattr(AdminServiceStub(sidecar.channel), method)(request, timeout=TIMEOUT)


async def inspect(sidecar, key):
    return await admin(sidecar, "Inspect", namespace=NAMESPACE, key=key)


async def held_get(sidecar, origin, key):
    """Starts a Get whose load the origin holds. Returns the call and the gate."""
    gate = origin.hold(key)
    call = asyncio.ensure_future(sidecar.get(key))
    await gate.reached.wait()
    return call, gate


def self_signed(folder, name):
    """A certificate for 127.0.0.1 that is its own CA, and its key."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem", folder / f"{name}.key"
