"""Runs atheris on each parser that we wrote. It needs `pip install atheris`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pannier", "pannier_sidecar"]):
    from tests.stress.parsers import PARSERS


def fuzz(name, seconds, corpus):
    """Ends the process, as libFuzzer does."""
    check, seeds = PARSERS[name]
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1000"]
    atheris.Setup([sys.argv[0], *limits, f"-artifact_prefix={corpus}/", str(corpus)], check)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=f"of {', '.join(PARSERS)}")
    parser.add_argument("--seconds", type=int, default=15, help="for each")
    parser.add_argument("--corpus", type=Path, help="fuzz one parser, and keep its inputs here")
    args = parser.parse_args()
    if unknown := set(args.parsers) - set(PARSERS):
        parser.error(f"no such parser: {', '.join(unknown)}")
    if args.corpus:
        fuzz(args.parsers[0], args.seconds, args.corpus)
    has_failed = False
    for name in args.parsers or PARSERS:
        with tempfile.TemporaryDirectory() as corpus:
            options = name, f"--seconds={args.seconds}", f"--corpus={corpus}"
            command = [sys.executable, "-m", "tests.long.fuzz", *options]
            run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = run.stdout.decode(errors="replace").splitlines()
        has_failed |= run.returncode != 0
        print(
            f"{name}:",
            "\n".join(["FAILED", *lines[-25:]]) if run.returncode else lines[-1],
            flush=True,
        )
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
