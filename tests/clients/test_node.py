"""The Node package. tests/clients/every_language has what all clients share."""

import asyncio
import os
import signal
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.cli.shell import call
from tests.clients.every_language.application import has_waiter
from tests.topologies.test_access import make_certificate

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "client" / "node"
TESTS = PACKAGE / "test"
PRELUDE = """
import assert from "node:assert/strict";
import { once } from "node:events";
import * as pannier from "pannier-client";
const connect = (options) =>
  new pannier.Client(undefined, options).namespace("things", pannier.codecs.text);
const pause = async () => {
  console.log("paused");
  await once(process.stdin, "data");
};
"""
KEYV = """
import { createCache } from "cache-manager";
import { Keyv } from "%s";
import Store from "pannier-client/keyv";
const keyvOf = (options) =>
  new Keyv(new Store({ namespace: "things", connectWaitMs: 0, ...options }), { namespace: "app" });
const keyv = keyvOf();
"""


@pytest.fixture(scope="module", autouse=True)
def built():
    subprocess.run([ROOT / "scripts" / "build_node_client.sh"], check=True)


@pytest.fixture
def socket(tmp_path):
    return f"unix://{tmp_path}/s"


@pytest.fixture(params=["keyv", "keyv6"])
def keyv(request):
    """The start of a script, which makes a Keyv of each major version."""
    return KEYV % request.param


class Program:
    def __init__(self, process):
        self._process = process

    async def paused(self):
        """Gives what it has printed before."""
        try:
            return (await self._process.stdout.readuntil(b"paused\n")).decode()
        except asyncio.IncompleteReadError as ended:
            pytest.fail(ended.partial.decode())

    def resume(self):
        self._process.stdin.write(b"\n")

    async def output(self, status=0, timeout=60):
        """Waits for the process to end by itself."""
        output, _ = await asyncio.wait_for(self._process.communicate(b""), timeout)
        assert self._process.returncode == status, output.decode()
        return output.decode()


@asynccontextmanager
async def running(*command, cwd=TESTS, **environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(
        *command, cwd=cwd, env=os.environ | environment, **pipes
    )
    try:
        yield Program(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def run(*command, **options):
    async with running(*command, **options) as program:
        return await program.output()


def script(code, address):
    return running("node", "--input-type=module", "-e", PRELUDE + code, PANNIER_ADDRESS=address)


async def test_the_packages_own_tests_and_keyvs_suite_pass(world, redis, socket):
    # No lease runs out during a test, so only the client's own conduct can end one.
    namespaces = {"default": {"lease_ttl": 600, "lease_takeover": 600}}
    here = await world.sidecar(redis, listen=[socket], namespaces=namespaces)
    there = await world.sidecar(redis, namespaces=namespaces)
    vitest = TESTS / "node_modules/.bin/vitest", "run", "--no-file-parallelism"
    addresses = f"{here.address} {there.address}"
    stock = await world.redis()
    servers = {"PANNIER_TEST_ADDRESSES": addresses, "PANNIER_TEST_STOCK_REDIS": stock.url}
    # The comparison goes last, since it clears the namespace, which holds plain Sets off.
    for files in (["--exclude", "**/keyv-comparison.test.ts"], ["keyv-comparison"]):
        async with running(*vitest, "--testTimeout=60000", *files, **servers) as program:
            await program.output(timeout=300)


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
async def test_tls_and_a_token(world, transport):
    cert, key = await make_certificate(world.folder, "sidecar")
    token, files = "t" * 32, {"cert_file": cert, "key_file": key}
    sidecar = await world.sidecar(tls=files, token=token, transport=transport)
    code = f"""
        const tls = {{ ca: {Path(cert).read_text()!r} }};
        const things = connect({{ tls, token: {token!r} }});
        assert.equal(await things.getOrLoad("a", () => "value"), "value");
        assert.equal(await things.get("a"), "value");
        await assert.rejects(connect({{ tls }}).get("a"), /InvalidRequestError.*token/);
        const doubting = connect({{ tls: {{}}, connectWaitMs: 0 }});
        await assert.rejects(doubting.get("a"), /UnreachableError.*certificate/);
    """
    async with script(code, sidecar.address) as program:
        assert await program.output() == ""


async def test_it_works_under_jests_fake_timers(world, socket):
    await world.sidecar(listen=[socket])
    jest = TESTS / "node_modules/.bin/jest", "--testRegex=jest.cjs$", "--transform={}"
    assert "3 passed" in await run(*jest, PANNIER_ADDRESS=socket)


@pytest.mark.parametrize("first_call", ["things.increment('count', 0)", "things.get('count')"])
async def test_a_connection_that_runs_out_of_stream_ids_is_replaced(world, first_call):
    code = f"""
        import http2 from "node:http2";
        import {{ mock }} from "node:test";
        const sessions = mock.method(http2, "connect").mock;
        const things = connect();
        await things.increment("count");
        sessions.calls[0].result.setNextStreamID(2 ** 31 - 1);
        await things.increment("count");
        await {first_call};
        assert.equal(await things.increment("count"), 3);
        assert.equal(sessions.callCount(), 2);
    """
    async with script(code, (await world.sidecar()).address) as program:
        await program.output()


async def test_a_stop_sends_a_batch_that_waits_on_to_load_for_itself(world, socket):
    sidecar = await world.sidecar(listen=[socket], shutdown_grace=600)
    await sidecar.call("GetMany", keys=["a", "b"], want_lease=True)
    code = """
        const loaded = await connect().getOrLoadMany(["a", "b"], () => ({ a: "own" }));
        assert.deepEqual(loaded, new Map([["a", "own"]]));
    """
    async with script(code, socket) as program:
        await has_waiter(sidecar)
        sidecar.daemon.stop()
        await program.output()


async def test_with_no_sidecar_a_load_is_shared_only_with_callers_that_can_decode_it(socket):
    code = """
        const client = new pannier.Client(undefined, { connectWaitMs: 0 });
        const slowly = (value) => () => new Promise((resolve) => setTimeout(resolve, 50, value));
        const load = (codec, value) =>
          client.namespace("things", codec).getOrLoad("a", slowly(value));
        const { text, json } = pannier.codecs;
        const loads = [load(text, "not JSON"), load(text, "unused"), load(json(), [1])];
        assert.deepEqual(await Promise.all(loads), ["not JSON", "not JSON", [1]]);
    """
    async with script(code, socket) as program:
        await program.output()


async def test_near_hits_are_reported_by_the_time_it_closes(world):
    sidecar = await world.sidecar(near_cache={"max_reuse": 600})
    code = """
        const client = new pannier.Client();
        const things = client.namespace("things");
        await things.set("a", Buffer.from("value"));
        for (let i = 0; i < 8; i++) await things.get("a");
        await client.close();
    """
    async with script(code, sidecar.address) as program:
        await program.output()
    assert await sidecar.metric("cache_near_hit_total") == 7


async def test_a_process_that_is_done_stays_to_send_what_it_kept(world, socket):
    code = """
        await assert.rejects(connect({ connectWaitMs: 0 }).invalidate("a"), /Unreachable/);
        process.once("beforeExit", () => console.log("paused"));
    """
    async with script(code, socket) as program:
        await program.paused()
        sidecar = await world.sidecar(listen=[socket])
        assert await program.output() == ""
    assert await sidecar.metric("cache_invalidation_total") == 1


async def test_a_frozen_sidecar_does_not_keep_the_process_alive(world, socket):
    """The values are more than the socket takes, so a write is left stuck on it."""
    sidecar = await world.sidecar_process(listen=[socket])
    code = """
        const things = connect();
        await things.get("a");
        await pause();
        const set = (key) => things.set(key, "x".repeat(1 << 20), { timeoutMs: 100 });
        await Promise.all([..."0123456789"].map((key) => assert.rejects(set(key), /Deadline/)));
    """
    async with script(code, socket) as program:
        await program.paused()
        sidecar.freeze()
        program.resume()
        assert await program.output() == (
            'PannierWarning: 10 invalidations in "things" are lost, '
            f"since the process exits while {socket} is away\n"
        )


async def test_a_probe_is_overdue_after_half_of_the_timeout(world, socket):
    """One process's timers fire in order, so the probe's comes before that of the longer call."""
    sidecar = await world.sidecar_process(listen=[socket])
    code = """
        const things = connect({ timeoutMs: 400 });
        await things.get("a", { timeoutMs: 60_000 });
        await pause();
        const late = (timeoutMs) => assert.rejects(things.get("b", { timeoutMs }), /Deadline/);
        await Promise.all([1, 1, 1].map(late));
        await late(300);
        await assert.rejects(things.get("b"), /Unreachable.*frozen/);
    """
    async with script(code, socket) as program:
        await program.paused()
        sidecar.freeze()
        program.resume()
        await program.output()


async def test_what_is_kept_is_bounded_and_survives_a_bad_key(world, redis, socket):
    namespaces = {"things": {}, "many": {}}
    neighbour = await world.sidecar(redis, namespaces=namespaces)
    cached = [("things", "a"), ("things", "untouched"), ("many", "untouched")]
    for namespace, key in cached:
        await neighbour.call("Set", namespace=namespace, key=key, record={"value": b"old"})
    code = """
        const client = new pannier.Client(undefined, { connectWaitMs: 0 });
        const many = Array.from({ length: 20_000 }, (_, index) => String(index));
        await assert.rejects(client.namespace("things").invalidate(["k".repeat(2000), "a"]));
        await assert.rejects(client.namespace("many").invalidate(many));
        await pause();
    """
    async with script(code, socket) as program:
        await program.paused()
        await world.sidecar(redis, listen=[socket], namespaces=namespaces)
        await neighbour.serves("a", None)
        await neighbour.serves("untouched", None, namespace="many")
        program.resume()
        assert '"things" is lost, since the sidecar refused' in await program.output()
    assert await neighbour.value("untouched") == b"old"


async def test_what_a_killed_sidecar_could_not_record_reaches_the_next(world, redis, socket):
    neighbour, proxy = await world.sidecar(redis), await world.proxy(redis)
    await neighbour.call("Set", key="a", record={"value": b"old"})
    sidecar = await world.sidecar_process({"url": proxy.url, "timeout": 0.5}, listen=[socket])
    proxy.cut()
    code = """
        const things = connect();
        await assert.rejects(things.invalidate("a"), { name: "UnavailableError" });
        assert.equal(await things.get("b"), undefined);
        await pause();
    """
    async with script(code, socket) as program:
        await program.paused()
        sidecar.kill()
        await world.sidecar(redis, listen=[socket])
        await neighbour.serves("a", None)


@pytest.mark.parametrize("away", ["sidecar", "redis"])
async def test_in_an_outage_keyv_misses_and_its_writes_end_the_old_values(
    world, redis, socket, keyv, away
):
    neighbour, proxy = await world.sidecar(redis), await world.proxy(redis)
    if away == "redis":
        await world.sidecar({"url": proxy.url, "timeout": 0.5}, listen=[socket])
        proxy.cut()
    code = f"""
        const elsewhere = keyvOf({{ address: {neighbour.address!r} }});
        const keys = ["set", "deleted", "rewritten", "untouched"];
        for (const key of keys) await elsewhere.set(key, "old");

        assert.equal(await keyv.get("untouched"), undefined);
        assert.deepEqual(await keyv.getMany(["set", "deleted"]), [undefined, undefined]);
        assert.equal(await createCache({{ stores: [keyv] }}).wrap("page", () => "new"), "new");
        const both = ["set", "rewritten"].map((key) => ({{ key, value: "new" }}));
        assert.deepEqual(await keyv.setMany(both), [false, false]);
        assert.equal(await keyv.set("rewritten", "new"), false);
        assert.equal(await keyv.delete("deleted"), false);
        await pause();

        while (!(await keyv.set("rewritten", "newer")));
        // An invalidation that is still kept is repeated within this time.
        await new Promise((resolve) => setTimeout(resolve, 2500));
        assert.deepEqual(await elsewhere.getMany(keys), [undefined, undefined, "newer", "old"]);
    """
    async with script(keyv + code, socket) as program:
        warnings = await program.paused()
        if away == "redis":
            proxy.restore()
        else:
            await world.sidecar(redis, listen=[socket])
        program.resume()
        await program.output()
    assert warnings.count("Keyv: a read failed") == warnings.count("Keyv: a write failed") == 1


async def test_keyvs_set_many_is_one_call_and_a_large_value_fails_alone(world, keyv):
    code = """
        import http2 from "node:http2";
        import { mock } from "node:test";
        const sessions = mock.method(http2, "connect").mock;
        await keyv.set("b", "old");
        const requests = mock.method(sessions.calls[0].result, "request").mock;
        const entries = (values) => Object.entries(values).map(([key, value]) => ({ key, value }));
        assert.deepEqual(await keyv.setMany(entries({ a: 1, b: 2, c: 3 })), [true, true, true]);
        const paths = requests.calls.map((call) => call.arguments[0][":path"]);
        assert.deepEqual(paths, ["/pannier.v1.CacheService/SetMany"]);

        const stored = await keyv.setMany(entries({ a: 4, b: "x".repeat(5 << 20) }));
        assert.deepEqual(stored, [true, false]);
        assert.deepEqual(await keyv.getMany(["a", "b", "c"]), [4, undefined, 3]);
    """
    async with script(keyv + code, (await world.sidecar()).address) as program:
        await program.output()


async def test_a_keyv_write_in_an_outage_ends_what_0_2_0_stored(world, redis, socket):
    neighbour = await world.sidecar(redis)
    for key in ("app:set", "app:deleted", "app:untouched"):
        record = {"value": b'{"value":"old"}'}
        await neighbour.call("Set", key=key, record=record, authoritative=True)
    code = """
        keyv.useKeyPrefix = false;
        await keyv.set("set", "new");
        await keyv.delete("deleted");
        await pause();
        while (!(await keyv.get("untouched")));
        assert.deepEqual(await keyv.getMany(["set", "deleted"]), [undefined, undefined]);
    """
    async with script(KEYV % "keyv" + code, socket) as program:
        await program.paused()
        await world.sidecar(redis, listen=[socket])
        program.resume()
        await program.output()


@pytest.mark.parametrize(
    "code",
    [
        "await keyv.delete('a');",
        "await keyv.set('a', 1); process.exit(0);",
        "await keyv.clear(); process.exit();",
    ],
)
async def test_a_job_that_ends_with_a_keyv_write_unsent_fails(socket, keyv, code):
    async with script(keyv + code, socket) as program:
        output = await program.output(status=1)
    assert 'an invalidation in "things" is lost, since the process exits' in output


async def test_a_server_that_stops_on_a_signal_tells_of_an_unsent_write(socket):
    """NestJS disconnects its stores and then raises the signal again."""
    code = "await keyv.delete('a'); await keyv.disconnect(); process.kill(process.pid);"
    async with script(KEYV % "keyv" + code, socket) as program:
        assert '"things" is lost if' in await program.output(status=-signal.SIGTERM)


async def test_past_the_bound_a_keyv_write_raises_and_other_values_stay(world, redis, socket):
    neighbour = await world.sidecar(redis)
    await neighbour.call("Set", key="session", record={"value": b"mine"}, authoritative=True)
    code = """
        const store = new Store({ namespace: "things", connectWaitMs: 0 });
        const writeMany = async () => {
          for (let i = 0; i < 5000; i++) await store.set(String(i).padEnd(1000), "value");
        };
        await assert.rejects(writeMany(), /not kept/);
        await pause();
    """
    async with script(KEYV % "keyv" + code, socket) as program:
        await program.paused()
        await world.sidecar(redis, listen=[socket])
        program.resume()
        await program.output()
    await neighbour.call("Invalidate", keys=["other"], wait_for_fleet=True)
    assert await neighbour.value("session") == b"mine"


async def test_an_operator_finds_keyvs_keys_and_why_they_are_absent(world, redis, keyv):
    sidecar, long = await world.sidecar(redis), "é" * 800
    code = f"""
        import {{ AsyncLocalStorage }} from "node:async_hooks";
        await keyv.set({long!r}, "value");
        await keyv.set("large", "x".repeat(2 << 20));
        const asAnotherCaller = AsyncLocalStorage.snapshot();
        await keyv.get("raced");
        await asAnotherCaller(() => keyv.delete("raced"));
        await keyv.set("raced", "old");
    """
    async with script(keyv + code, sidecar.address) as program:
        await program.output()
    for reason in ("max_value_bytes", "deleted_since_miss"):
        assert await sidecar.metric("cache_not_cached_total", reason=reason) == 1
    # Keyv 6 puts two colons after its namespace.
    options = "--keyv", "app"
    assert b"max_value_bytes" in (await call(sidecar, "inspect", *options, "large")).stdout
    assert b"had missed it" in (await call(sidecar, "inspect", *options, "raced")).stdout
    assert (await call(sidecar, "inspect", *options, long)).returncode == 0
    assert (await call(sidecar, "invalidate", *options, long)).returncode == 0
    assert (await call(sidecar, "inspect", *options, long)).returncode != 0


async def test_a_program_that_makes_no_keyv_store_has_no_hooks(socket):
    """Node gives a promise's callback an async ID only while some hook is on."""
    code = """
        import { executionAsyncId } from "node:async_hooks";
        import Store from "pannier-client/keyv";
        const isHooked = () => Promise.resolve().then(() => executionAsyncId() > 1);
        connect();
        assert.equal(await isHooked(), false);
        new Store();
        assert.equal(await isHooked(), true);
    """
    async with script(code, socket) as program:
        assert await program.output() == ""
