import asyncio
import os
import re
import subprocess

import pytest

from scripts.generate_go_stubs import generate
from tests.support.go import ROOT, go

PACKAGE = ROOT / "client" / "go"
TOKEN = "a-token-that-is-long-enough"


async def test_the_packages_own_tests_pass(world, tmp_path):
    cert, key = str(tmp_path / "cert"), str(tmp_path / "key")
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", cert], check=True)
    sidecar = await world.sidecar(
        listen=[f"unix://{tmp_path}/s", "127.0.0.1:0"],
        tls={"cert_file": cert, "key_file": key},
        token=TOKEN,
        namespaces={
            # No lease runs out, so one that is not given back fails its test.
            "things": {"lease_ttl": 600, "lease_takeover": 600},
            "refreshed": {"stale_while_revalidate": 600},
            "flooded": {},
            "counted": {},
        },
    )
    listening, _ = sidecar.daemon.addresses.result()
    environment = os.environ | {
        "PANNIER_ADDRESS": listening[0],
        "GUARDED_ADDRESS": listening[1],
        "GUARDED_CERTIFICATE": cert,
        "GUARDED_TOKEN": TOKEN,
    }
    command = "test", "-count=1", "-timeout=60s", "-vet=off"
    await asyncio.to_thread(go, *command, cwd=PACKAGE, env=environment)
    near, l1 = [
        await sidecar.metric(f"cache_{tier}_hit_total", namespace="counted")
        for tier in ("near", "l1")
    ]
    assert near > l1 and near + l1 == 100


def test_no_call_that_took_delete_for_an_invalidation_compiles(tmp_path):
    """In 0.2.0 it was kept until it got through, and the atomic delete is not."""
    calls = [
        'n.Delete(ctx, "a")',
        "n.Delete(ctx, keys[0])",
        'n.Delete(ctx, "a", "b")',
        "n.Delete(ctx, keys...)",
        "n.Delete(ctx)",
        'go n.Delete(ctx, "a")',
        'defer n.Delete(ctx, "a")',
        '_ = n.Delete(ctx, "a")',
        "var _ func(context.Context, ...string) error = n.Delete",
    ]
    head = [
        'package old; import ("context"; "pannier")',
        "func _(ctx context.Context, n *pannier.Namespace[string], keys []string) {",
        'n.Delete(ctx, pannier.Deletion{Key: "a"})',
    ]
    (source := tmp_path / "old.go").write_text("\n".join([*head, *calls, "}"]))
    with pytest.raises(AssertionError) as failure:
        go("build", "-gcflags=-e", source, cwd=PACKAGE)
    refused = {int(line) for line in re.findall(r"old\.go:(\d+):", str(failure.value))}
    assert refused == set(range(len(head) + 1, len(head) + len(calls) + 1))


def test_the_committed_stubs_match_the_protos(tmp_path):
    generate(tmp_path)
    fresh, committed = (
        {path.name: path.read_text() for path in (folder / "v1").iterdir()}
        for folder in (tmp_path, PACKAGE)
    )
    assert committed == fresh, "run scripts/generate_go_stubs.py"
