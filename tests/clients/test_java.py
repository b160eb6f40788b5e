"""Runs the Java client's own tests against sidecars, and runs its page's Spring snippets."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.ops.support import self_signed
from tests.support.java import QUICK_START, class_path, java_command
from tests.support.waiting import eventually, free_port

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/java.md").read_text()
TOKEN = "0123456789abcdef-hunter2"
START_SPRING = """
@org.springframework.boot.autoconfigure.EnableAutoConfiguration
class Application {}
var context = org.springframework.boot.SpringApplication.run(
    new Class<?>[] {Application.class, Caching.class, Products.class},
    new String[] {"--spring.main.banner-mode=off"});
System.out.println(context.getBean(Products.class).find(7));
context.close();
"""
SPRING_JOB = """import io.pannier.*;

var client = PannierClient.builder().connectWait(java.time.Duration.ofMillis(200)).build();
var cache = new io.pannier.spring.PannierCacheManager(client).getCache("my users");
%s"""
# The agent traces the JDK's HTTP server. The path says which call to make, and with which key.
TRACED_SERVER = """import com.sun.net.httpserver.HttpServer; import io.pannier.*;

var things = PannierClient.create().namespace("things");
try {
  var server = HttpServer.create(new java.net.InetSocketAddress("127.0.0.1", %d), 0);
  server.createContext("/", exchange -> {
    String key = exchange.getRequestURI().getPath().substring(1);
    byte[] value = key.startsWith("many")
        ? things.getMany(java.util.List.of(key)).get(key) : things.get(key).orElseThrow();
    exchange.sendResponseHeaders(200, 0);
    exchange.getResponseBody().write(value);
    exchange.close();
    if (key.equals("last")) System.exit(0);
  });
  server.setExecutor(java.util.concurrent.Executors.newCachedThreadPool());
  server.start();
  new java.io.File("listening").mkdir();
  Thread.sleep(60_000);
} catch (Exception error) {
  error.printStackTrace();
}
System.exit(1);"""


async def run(command, cwd=None, status=0, **variables):
    result = await asyncio.to_thread(
        subprocess.run,
        command,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


async def run_program(folder, jars, snippet, address, main=None, status=0, flags=()):
    """The snippet is the body of `main`, unless that is given."""
    imports, _, code = snippet.partition("\n\n")
    body, classes = (main, code) if main else (code, "")
    program = f"{imports} class Main {{ public static void main(String[] args) {{ {body} }} }}"
    (folder / "Main.java").write_text(program + classes)
    await run(["javac", *(f"-J{flag}" for flag in QUICK_START), "-cp", jars, "Main.java"], folder)
    command = ["java", *QUICK_START, *flags, "-cp", f".:{jars}", "Main"]
    return await run(command, folder, status, PANNIER_ADDRESS=address)


@pytest.fixture
async def sidecar(world):
    namespaces = {name: {} for name in ("default", "prices", "profiles")}
    return await world.sidecar(listen=[f"unix://{world.folder}/s"], namespaces=namespaces)


# The client's own versions of Spring are the newest Boot's. Boot 4.1.0 has the oldest grpc-java.
@pytest.mark.timeout(300)
@pytest.mark.parametrize("boot", [None, "3.5.16", "4.1.0"])
async def test_its_own_tests_pass(world, redis, boot):
    launcher = "org.junit.platform.console.ConsoleLauncher"
    junit = await asyncio.to_thread(java_command, launcher, boot)
    # A lease that is not given back holds its test up until that fails.
    long_leases = {"lease_ttl": 600, "lease_takeover": 600}
    namespaces = dict.fromkeys(("default", "counted", "kept", "spring"), long_leases)
    sidecar = await world.sidecar(redis, listen=[f"unix://{world.folder}/s"], namespaces=namespaces)
    neighbour = await world.sidecar(redis, namespaces=namespaces)
    certificate, key = self_signed(world.folder, "server")
    guarded = await world.sidecar(
        tls={"cert_file": str(certificate), "key_file": str(key)},
        token=TOKEN,
        namespaces=namespaces,
    )
    lost_redis = await world.redis()
    without_redis = await world.sidecar(lost_redis, namespaces=namespaces)
    lost_redis.kill()
    stock_redis = await world.redis()

    options = "--scan-classpath --include-classname=.*IT --fail-if-no-tests --disable-ansi-colors"
    await run(
        [
            *junit,
            "execute",
            *options.split(),
            *([] if boot else ["--exclude-tag=boot"]),
            "--config=junit.jupiter.execution.timeout.default=30s",
        ],
        PANNIER_ADDRESS=sidecar.address,
        NEIGHBOUR=neighbour.address,
        GUARDED=guarded.address,
        WITHOUT_REDIS=without_redis.address,
        STOCK_PORT=stock_redis.port,
        SPRING_SEEDS=os.environ.get("SPRING_SEEDS", 5 if boot else 13),
        CA=certificate,
        TOKEN=TOKEN,
        FOLDER=world.folder,
    )
    assert await sidecar.metric("cache_near_hit_total", namespace="counted") == 99
    for reason in ("deleted_since_miss", "max_value_bytes"):
        assert await sidecar.metric("cache_not_cached_total", namespace="spring", reason=reason)


async def test_the_pages_boot_application_caches_with_no_optional_library(sidecar, tmp_path):
    every_jar = (await asyncio.to_thread(class_path)).split(":")
    optional = "spring-(tx|web|boot-(cache|health|actuator))|reactor|micrometer-core|opentelemetry"
    jars = ":".join(jar for jar in every_jar if not re.search(optional, jar))
    result = await run_program(tmp_path, jars, blocks("java")[1], sidecar.address, START_SPRING)
    assert result.stdout == "from the database\n"
    assert await sidecar.value("products::7", namespace="default")


async def test_under_opentelemetrys_agent_each_miss_joins_its_own_request(
    world, echo, collector, tmp_path
):
    tracing = {"target": collector.target, "sample_ratio": 0}
    sidecar = await world.sidecar_process(tracing=tracing, namespaces={"things": {"origin": echo}})
    every_jar = (await asyncio.to_thread(class_path)).split(":")
    jars = ":".join(jar for jar in every_jar if "opentelemetry" not in jar)
    flags = [
        f"-javaagent:{ROOT}/client/java/target/opentelemetry-javaagent.jar",
        *(f"-Dotel.{signal}.exporter=none" for signal in ("traces", "metrics", "logs")),
    ]
    port = free_port()
    server = asyncio.create_task(
        run_program(tmp_path, jars, TRACED_SERVER % port, sidecar.address, flags=flags)
    )
    await eventually(lambda: (tmp_path / "listening").exists() or server.done(), within=60)

    async def joins_its_trace(key):
        trace = key.encode().hex().zfill(32)
        headers = {"traceparent": f"00-{trace}-00000000000000aa-01"}
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/{key}", headers=headers) as got:
            # The origin's values are the traceparent that it was sent.
            assert (await got.text()).startswith(f"00-{trace}-")

    await asyncio.gather(*map(joins_its_trace, ["one", "two", "three", "many1", "many2"]))
    await joins_its_trace("last")
    await server


async def run_job(folder, address, body, status=0):
    jars = await asyncio.to_thread(class_path)
    return await run_program(folder, jars, SPRING_JOB % body, address, status=status)


async def test_the_command_line_finds_a_key_by_springs_name(sidecar, tmp_path):
    await run_job(
        tmp_path, sidecar.address, 'cache.put(7, ""); cache.put("\\u00e9".repeat(2000), "");'
    )
    for key in ("7", "é" * 2000):
        # Inspect exits with 1 for a key that is not cached.
        for command, status in (("inspect", 0), ("invalidate", 0), ("inspect", 1)):
            arguments = [command, "--address", sidecar.address, "--spring", "my users", key]
            await run([sys.executable, "-m", "pannier_sidecar", *arguments], status=status)


@pytest.mark.parametrize(
    "ending",
    [
        'cache.evict("a"); System.exit(0);',
        'reactor.core.publisher.Mono.just("a").doOnNext(cache::evict).block();',
    ],
)
async def test_a_job_fails_after_its_own_hooks_if_no_sidecar_took_its_eviction(tmp_path, ending):
    slow_hook = """Runtime.getRuntime().addShutdownHook(new Thread(() -> {
      java.util.concurrent.locks.LockSupport.parkNanos(2_500_000_000L);
      System.out.println("flushed");
    }));"""
    result = await run_job(tmp_path, f"127.0.0.1:{free_port()}", slow_hook + ending, status=1)
    assert result.stdout == "flushed\n"
    assert "old values may still be cached" in result.stderr


async def test_with_no_redis_reads_miss_and_a_job_that_writes_fails(world, redis, tmp_path):
    sidecar = await world.sidecar(redis, namespaces={"default": {}})
    redis.kill()
    body = """System.out.println(cache.get("a") + " " + cache.get("b", () -> "loaded"));
    try {
      cache.putIfAbsent("a", "lock");
    } catch (PannierException.Unavailable expected) {
      System.out.println("unavailable");
    }"""
    result = await run_job(tmp_path, sidecar.address, body)
    assert result.stdout == "null loaded\nunavailable\n"

    body = 'cache.put("a", "new"); cache.evict("b"); cache.clear(); client.close();'
    result = await run_job(tmp_path, sidecar.address, body, status=1)
    assert result.stderr.count("will be evicted later") == 3


async def test_the_example_runs(sidecar):
    result = await run([ROOT / "examples/java/run.sh"], PANNIER_ADDRESS=sidecar.address)
    assert result.stdout.splitlines() == ["ada, load 1", "ada, load 1", "ada, load 2"]


async def test_an_exit_waits_for_a_sidecar_to_take_what_is_kept(world, tmp_path):
    address, marker = f"127.0.0.1:{free_port()}", tmp_path / "exiting"
    snippet = """import io.pannier.*;

    var client = PannierClient.builder().connectWait(java.time.Duration.ZERO).build();
    try {
      client.namespace("default").invalidate("a");
    } catch (PannierException.Unreachable expected) {
      Runtime.getRuntime().addShutdownHook(new Thread(new java.io.File("exiting")::mkdir));
    }"""
    jars = await asyncio.to_thread(class_path)
    running = asyncio.create_task(run_program(tmp_path, jars, snippet, address))
    await eventually(lambda: marker.exists() or running.done(), within=60)
    sidecar = await world.sidecar(listen=[address], namespaces={"default": {}})
    assert "never got" not in (await running).stderr
    assert await sidecar.metric("cache_invalidation_total")
