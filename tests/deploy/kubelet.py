"""Runs a rendered pod's containers as processes, with their own arguments, variables and files."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from tests.deploy.tools import containers_of
from tests.support.waiting import eventually, free_port

POD_IP = "127.0.0.1"
FIXED_PORTS = ("7420", "7421", "8080", "6379")


class LocalPod:
    """Only what a pod has to itself is replaced: mount paths, ports and the names in `hosts`."""

    def __init__(self, world, manifests, pod, *, secrets=None, hosts=None):
        self._world, self._secrets = world, secrets or {}
        # A socket's path must be short.
        self._folder = Path(world.enter_context(tempfile.TemporaryDirectory()))
        self._local = {port: str(free_port()) for port in FIXED_PORTS} | (hosts or {})
        self._volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"] or ()}
        for name, volume in self._volumes.items():
            (self._folder / name).mkdir()
            for item in volume.get("secret", {}).get("items", ()):
                secret = self._secrets[volume["secret"]["secretName"]]
                (self._folder / name / item["path"]).write_text(secret[item["key"]])
        for container in containers_of(pod).values():
            for mount in container["volumeMounts"] or ():
                self._local[mount["mountPath"]] = str(self._folder / mount["name"])
        self.containers = json.loads(self.localize(json.dumps(containers_of(pod))))
        self.update_config_maps(manifests)
        for name, volume in self._volumes.items():
            for item in volume.get("downwardAPI", {}).get("items", ()):
                path = re.fullmatch(
                    r"metadata\.annotations\['(.+)'\]", item["fieldRef"]["fieldPath"]
                )
                text = pod["metadata"]["annotations"][path[1]]
                (self._folder / name / item["path"]).write_text(self.localize(text))
        self._grace = pod["spec"].get("terminationGracePeriodSeconds", 30)

    def localize(self, text):
        names = "|".join(map(re.escape, sorted(self._local, key=len, reverse=True)))
        return re.sub(rf"(?<![\w/])(?:{names})\b|(?<=//)(?:{names})\b", self._replace, text)

    def update_config_maps(self, manifests):
        """As the kubelet does it: a new folder, then one link is swapped."""
        maps = {m["metadata"]["name"]: m["data"] for m in manifests if m["kind"] == "ConfigMap"}
        for name, volume in self._volumes.items():
            folder = self._folder / name
            version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
            for file, text in maps.get(volume.get("configMap", {}).get("name"), {}).items():
                (version / file).write_text(self.localize(text))
                if not (folder / file).is_symlink():
                    (folder / file).symlink_to(f"..data/{file}")
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").replace(folder / "..data")

    def environment(self, name):
        container, variables = self.containers[name], {}
        for source in container.get("envFrom", ()):
            variables |= self._secrets[source["secretRef"]["name"]]
        for each in container["env"]:
            value = self._value(each)
            if "value" in each:
                value = re.sub(
                    r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), value
                )
            variables[each["name"]] = value
        programs = f"{Path(sys.executable).parent}:{os.defpath}"
        return variables | {"PATH": programs, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}

    def launch(self, name):
        container = self.containers[name]
        command = container.get("command", ["pannier"]) + container.get("args", [])
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=self.environment(name), stdout=log, stderr=log)
        self._world.callback(process.wait)
        self._world.callback(process.kill)
        return process

    async def start(self, name, probe="startupProbe"):
        process = self.launch(name)

        async def has_started():
            assert process.poll() is None, self.logs(name)
            return await self.passes(name, probe)

        await eventually(has_started, within=60)
        return process

    async def finish(self, name):
        """Runs a container to its end, and returns its exit code."""
        process = self.launch(name)
        await eventually(lambda: process.poll() is not None, within=60)
        return process.returncode

    async def stop(self, process):
        """Sends SIGTERM, and returns the exit code, which must come within the grace period."""
        process.terminate()
        await eventually(lambda: process.poll() is not None, within=self._grace)
        return process.returncode

    async def passes(self, name, probe):
        container = self.containers[name]
        if "exec" in container[probe]:
            return await self._executes(name, container[probe])
        action = container[probe].get("httpGet") or container[probe]["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        url = f"http://{POD_IP}:{ports.get(action['port'], action['port'])}{action.get('path', '')}"
        try:
            async with aiohttp.request("GET", url) as response:
                return response.ok or "path" not in action
        except aiohttp.ClientConnectionError:
            await asyncio.sleep(0.05)
            return False

    def logs(self, name):
        return (self._folder / f"{name}.log").read_text()

    async def _executes(self, name, probe):
        process = await asyncio.create_subprocess_exec(
            *probe["exec"]["command"], env=self.environment(name), stderr=subprocess.DEVNULL
        )
        try:
            if await asyncio.wait_for(process.wait(), probe["timeoutSeconds"]) == 0:
                return True
        except TimeoutError:
            process.kill()
            await process.wait()
        await asyncio.sleep(0.2)
        return False

    def _replace(self, match):
        return self._local[match[0]]

    def _value(self, variable):
        match variable:
            case {"value": value}:
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return POD_IP
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secrets[name][key]
        raise AssertionError(f"unknown source: {variable}")
