"""The fleet's benchmarks call sidecars through the client's insides, which may change."""

import subprocess
import sys

from benchmarks.support.versions import ROOT


def test_an_invalidation_is_timed_beside_a_publish():
    options = ["--only", "delay", "--sidecars", "2", "--samples", "5"]
    command = [sys.executable, "-m", "benchmarks.fleet", *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=100)
    assert "Invalidate" in output and "PUBLISH" in output
