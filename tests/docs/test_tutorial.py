"""Pastes the tutorial into one shell, and then asks the Service that it ends with.

Only the ports are replaced, by free ones. The first block, which installs Pannier, is left to
tests/packaging.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import yaml

from tests.deploy.kubelet import LocalPod
from tests.deploy.tools import Manifests, containers_of, tool
from tests.docs.pages import ROOT, TUTORIAL, all_blocks
from tests.support.waiting import eventually, free_port

API_PORT, OPS_PORT = "7420", "7421"
PORT = re.compile(r"\b(?:6390|74[23][01]|800[12])\b")
END_OF_BLOCK = "-- end of block --"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# Each stands for a pod's own address. As in a cluster, 127.0.0.1 is not among them.
POD_ADDRESSES = "127.0.0.2", "127.0.0.3"
# With these, the deploy script reaches no registry or cluster, and prints what it would install.
STAND_INS = """
docker() { :; }
kubectl() { :; }
helm() { shift; "$HELM" template "$@" --kube-version 1.36.0; }
"""


def steps():
    """Each block of commands, with the output that the page shows after it, if any."""
    blocks = all_blocks(TUTORIAL)[1:]
    for (language, text), after in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        assert language in ("sh", "text")
        if language == "sh":
            yield text, after[1] if after[0] == "text" else None


def paste(folder):
    commands, outputs = zip(*steps(), strict=True)
    script = "".join(f"{block}echo {END_OF_BLOCK}\n" for block in commands)
    ports = {port: str(free_port()) for port in {API_PORT, OPS_PORT, *PORT.findall(script)}}
    environment = os.environ | {
        "PATH": f"{PATH}:{Path(tool('helm')).parent}",
        "PANNIER_ADDRESS": f"127.0.0.1:{ports[API_PORT]}",
        "PANNIER__LISTEN": f"127.0.0.1:{ports[API_PORT]}",
        "PANNIER__OPS_LISTEN": f"127.0.0.1:{ports[OPS_PORT]}",
        "no_proxy": "127.0.0.1",
    }
    # The text goes to standard input, as a paste does, so a command that reads there would eat it.
    shell = subprocess.Popen(
        ["bash", "-e"],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        # The output ends only when every server that the page started has gone.
        stdout, _ = shell.communicate(PORT.sub(lambda found: ports[found[0]], script), timeout=80)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = stdout.split(END_OF_BLOCK)
    for block, expected, actual in zip(commands, outputs, printed, strict=False):
        assert expected is None or actual.split() == expected.split(), block
    assert (shell.returncode, len(printed)) == (0, len(commands) + 1), printed[-1]


def installed_manifests(folder):
    rendered = subprocess.check_output(
        ["bash", "-c", f"{STAND_INS}. ./deploy.sh registry.example"],
        cwd=folder,
        env=os.environ | {"HELM": tool("helm")},
    )
    return Manifests(filter(None, yaml.safe_load_all(rendered)))


def build_image(folder, image):
    """Copies what the Dockerfile does into `image`, and returns the command that runs there."""
    recipe = dict(line.split(" ", 1) for line in (folder / "Dockerfile").read_text().splitlines())
    image.mkdir()
    for name in recipe["COPY"].split()[:-1]:
        shutil.copy(folder / name, image)
    return ["sh", "-c", f"cd {image} && exec {shlex.join(json.loads(recipe['ENTRYPOINT']))}"]


async def test_the_tutorial_works_as_one_paste_and_its_service_answers(world, redis, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (folder := tmp_path / "shop").mkdir()
    paste(folder)

    manifests = installed_manifests(folder)
    url = urlsplit(re.search(r"http://\S+", (folder / "deploy.sh").read_text())[0])
    service, template = manifests.one("Service", url.hostname)["spec"], manifests.pod("shop")
    assert service["selector"].items() <= template["metadata"]["labels"].items()
    shop = containers_of(template)["shop"]
    assert shop["image"] == "registry.example/shop:1.0"
    [target] = [each["targetPort"] for each in service["ports"] if each["port"] == url.port]
    target = str(
        {each["name"]: each["containerPort"] for each in shop["ports"]}.get(target, target)
    )
    shop["command"] = build_image(folder, tmp_path / "image")

    logs = ""
    for address in POD_ADDRESSES:
        hosts = {"shop-redis:6379": redis.address, "0.0.0.0": address, target: str(free_port())}
        pod = LocalPod(world, manifests, template, hosts=hosts)
        await pod.start("pannier")
        pod.launch("shop")
        assert await ask(f"http://{address}:{hosts[target]}{url.path}") == "65\n"
        logs += pod.logs("shop")
    assert logs.count("querying the database") == 1


async def ask(url):
    async def answer():
        with suppress(aiohttp.ClientConnectorError):
            async with aiohttp.request("GET", url) as reply:
                return await reply.text()

    return await eventually(answer, within=30)
