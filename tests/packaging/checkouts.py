"""Makes clean checkouts, and runs the manual's lines as a shell would."""

import asyncio
import os
import subprocess
import sys

from scripts.build_dist import copy_checkout
from tests.deploy.tools import ROOT
from tests.support.java import QUICK_START


def commit(checkout):
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    unsigned = "-c", "commit.gpgsign=false"
    for command in ("init --quiet", "add --all", "commit --quiet --no-verify --message=All"):
        subprocess.run(["git", *author, *unsigned, *command.split()], cwd=checkout, check=True)


def clean_checkout(folder):
    """It has this checkout's uncommitted changes, committed."""
    copy_checkout(folder)
    commit(folder)
    return folder


def bash(script, cwd, **variables):
    """Nothing leads back to this checkout's code, or to the make that runs the tests."""
    inherited = {"PYTHONPATH", "MAKEFLAGS", "ARGS", "GO_MODULE", "BASE_IMAGE"}
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    environment["PATH"] += f":{ROOT / 'build/tools/bin'}"
    environment["MAVEN_OPTS"] = " ".join([*QUICK_START, environment.get("MAVEN_OPTS", "")])
    environment |= {"PYTHON": sys.executable, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    environment |= {name: str(value) for name, value in variables.items()}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def succeed(script, cwd, **variables):
    result = bash(script, cwd, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


async def shell(script, cwd, **variables):
    return await asyncio.to_thread(succeed, script, cwd, **variables)
