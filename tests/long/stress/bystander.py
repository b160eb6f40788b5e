import multiprocessing
import time

import grpc

from tests.stress.calls import ASIDE, request
from tests.transport.raw_client import RawClient


def stand_by(address, pipe):
    """A well-behaved caller, in a process of its own. Sends back its longest wait."""
    slowest, hit = 0, request("Get", namespace=ASIDE, key="bystander")
    with RawClient(address) as client:
        pipe.send("ready")
        while not pipe.poll(0.01):
            began = time.monotonic()
            assert client.call(**hit).code == grpc.StatusCode.OK
            slowest = max(slowest, time.monotonic() - began)
    pipe.send(slowest)


def start_bystander(world, pod):
    """Returns the function that stops it, which raises if one of its calls failed."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=stand_by, args=(pod.address, theirs)
    )
    process.start()
    world.callback(process.kill)
    theirs.close()
    ours.recv()

    def stop():
        ours.send("stop")
        return ours.recv()

    return stop
