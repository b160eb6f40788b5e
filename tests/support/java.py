"""Starts the programs among the Java client's tests."""

import subprocess
from pathlib import Path

BUILD = Path(__file__).parents[2] / "scripts/build_java_client.sh"
# These programs run for seconds, so the optimizing compiler would only take a core from them.
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


def class_path(boot=None):
    """With a version of Spring Boot, the libraries are those that its BOM chooses."""
    return subprocess.check_output([BUILD, *([boot] if boot else [])], text=True).strip()


def java_command(main_class, boot=None):
    return ["java", *QUICK_START, "-cp", class_path(boot), main_class]
