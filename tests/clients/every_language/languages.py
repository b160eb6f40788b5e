"""For each language, a function that builds its driver and returns the command that starts it."""

import subprocess
import sys
from pathlib import Path

from tests.support import go as go_tools
from tests.support.java import java_command


def python():
    return [sys.executable, Path(__file__).with_name("python_driver.py")]


def node():
    root = Path(__file__).parents[3]
    subprocess.run([root / "scripts/build_node_client.sh"], check=True)
    return ["node", root / "client/node/test/conformance-driver.js"]


def java():
    return java_command("io.pannier.conformance.Driver")


def go():
    return [go_tools.build("client/go/internal/driver")]


LANGUAGES = [
    python,
    node,
    java,
    go,
]
