// ioredis's part in tests/clients/test_redis_clients.py, which has what it must print.

import { once } from "node:events";
import { Redis } from "ioredis";

const [proxyPort, redisPort, version] = process.argv.slice(2).map(Number);
const protocol = version === 2 ? 2 : 3;
const app = new Redis({ host: "127.0.0.1", port: Number(proxyPort), protocol });
const otherPod = new Redis({ host: "127.0.0.1", port: Number(redisPort), protocol });

async function getsInRedis() {
  return Number(/cmdstat_get:calls=(\d+)/.exec(await otherPod.info("commandstats"))?.[1] ?? 0);
}

async function readOften() {
  const before = await getsInRedis();
  const seen = new Set();
  for (let round = 0; round < 100; round++) {
    const values = [await app.get("price"), ...(await app.mget("price", "missing"))];
    seen.add(values.map((value) => value ?? "absent").join(" "));
  }
  const gets = (await getsInRedis()) - before;
  console.log(`100 rounds of GET and MGET: ${[...seen]}, with ${gets} GETs in Redis`);
}

/** @param {import("ioredis").ChainableCommander} batch */
async function resultsOf(batch) {
  return (await batch.exec())?.map(([error, value]) => error ?? value).join(" ") ?? "aborted";
}

console.log(`protocol: ${/resp=(\d)/.exec(await app.client("INFO"))?.[1]}`);
await app.set("price", "old");
await readOften();

await otherPod.set("price", "new");
while ((await app.get("price")) === "old");
console.log(`another pod's write: ${await app.get("price")}`);

await app.set("count", 1);
console.log(`pipeline: ${await resultsOf(app.pipeline().get("count").incr("count").get("count"))}`);

await app.get("count");
const committed = await resultsOf(app.multi().incr("count").get("count"));
console.log(`transaction: ${committed}, then ${await app.get("count")}`);

await app.watch("count");
await otherPod.set("count", 10);
const watched = await app.get("count");
const raced = await resultsOf(app.multi().incr("count"));
console.log(`transaction after another pod's write: ${raced}, then ${watched}`);

await app.get("count");
const returned = await app.eval("return redis.call('INCR', KEYS[1])", 1, "count");
console.log(`script: ${returned}, then ${await app.get("count")}`);

const subscriber = app.duplicate();
await subscriber.subscribe("news");
const [[, message]] = await Promise.all([
  once(subscriber, "message"),
  app.publish("news", "hello"),
]);
console.log(`message: ${message}`);

const worker = app.duplicate();
const popping = worker.blpop("jobs", 0);
while (!(await otherPod.info("clients")).includes("blocked_clients:1"));
const meanwhile = await app.get("price");
await app.rpush("jobs", "job");
console.log(`blocking pop: ${(await popping)?.[1]}, after a read of ${meanwhile}`);

await readOften();
await Promise.all([app, otherPod, subscriber, worker].map((client) => client.quit()));
