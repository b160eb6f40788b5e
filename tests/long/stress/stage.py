"""What a stress case runs on: an origin, Redis, and sidecar processes with default settings."""

import inspect

from pannier_sidecar.config.redis_settings import RedisSettings
from tests.long.origins import misbehave, serve_origin
from tests.long.stress.bystander import start_bystander
from tests.long.vitals import PROBED, memory
from tests.stress.calls import ASIDE, WRITTEN
from tests.support.sidecar import NAMESPACE

CASES = {}


def case(run):
    """A case takes a started `pod`, or the `stage` to start its own on, or both."""
    CASES[run.__name__] = run
    return run


class Stage:
    def __init__(self, world, profile):
        self.world, self.profile = world, profile
        self.pods = []

    async def run(self, case):
        self.origin = await serve_origin(self.world, misbehave)
        self.redis = await self.world.redis()
        wanted = inspect.signature(case).parameters
        arguments = {"stage": self} if "stage" in wanted else {}
        if "pod" in wanted:
            arguments["pod"] = await self.start()
        return await case(**arguments)

    async def start(self, redis=None, namespaces=None, **l1):
        """`redis` is its settings. A bystander reads from the first sidecar that is started."""
        settings = self.profile.settings
        timeout = RedisSettings.model_fields["timeout"].default
        pod = await self.world.sidecar_process(
            {"timeout": timeout} | (redis or {"url": self.redis.url}),
            launch=PROBED,
            **settings | {"l1": settings["l1"] | l1},
            namespaces={
                NAMESPACE: {"origin": self.origin},
                ASIDE: {},
                WRITTEN: {"origin": self.origin | {"writable": True}},
                **(namespaces or {}),
            },
        )
        self.pods.append(pod)
        if len(self.pods) == 1:
            await pod.call("Set", namespace=ASIDE, key="bystander", record={"value": b"v"})
            self.stop_bystander = start_bystander(self.world, pod)
            self.first_mib = memory(pod)
        return pod

    @property
    def running(self):
        return [pod for pod in self.pods if pod.process.poll() is None]
