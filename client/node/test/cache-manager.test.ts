import { once } from "node:events";
import { Agent, createServer, get } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { createCache } from "cache-manager";
import Keyv from "keyv";
import { KeyvPannier } from "pannier-client/keyv";
import { expect, onTestFinished, test, vi } from "vitest";
import { ADDRESS, connect, gate, newKey, OTHER_POD } from "./support.js";

/** Each test has a Keyv namespace of its own. */
function keyvOf(address = ADDRESS) {
  const namespace = expect.getState().currentTestName;
  return new Keyv(new KeyvPannier({ client: connect({}, address) }), { namespace });
}
const cacheOf = (address = ADDRESS) => createCache({ stores: [keyvOf(address)] });
type Cache = ReturnType<typeof cacheOf>;

const REMOVALS = {
  del: (cache: Cache, key: string) => cache.del(key),
  mdel: (cache: Cache, key: string) => cache.mdel([key]),
  clear: (cache: Cache) => cache.clear(),
};

for (const [name, remove] of Object.entries(REMOVALS)) {
  test(`after ${name}, 100 cached calls cause one load`, async () => {
    const [cache, key, load] = [cacheOf(), newKey(), vi.fn(async () => "value")];
    await cache.wrap(key, () => "old");
    await remove(cache, key);
    for (let i = 0; i < 100; i++) expect(await cache.wrap(key, load)).toBe("value");
    await remove(cache, key);
    await Promise.all(Array.from({ length: 100 }, () => cache.wrap(key, load)));
    expect(await cache.get(key)).toBe("value");
    expect(load).toHaveBeenCalledTimes(2);
  });

  test.each(["here", "on another pod"])(`a slow load loses to ${name} %s`, async (where) => {
    const [cache, key, slow] = [cacheOf(), newKey(), gate<string>()];
    const loading = cache.wrap(key, slow.pass);
    await slow.reached;
    await remove(where === "here" ? cache : cacheOf(OTHER_POD), key);
    slow.open("old");
    expect(await loading).toBe("old");
    expect(await cache.get(key)).toBeUndefined();
  });

  test(`a set after the caller's own miss and ${name} is stored`, async () => {
    const [cache, key] = [cacheOf(), newKey()];
    expect(await cache.get(key)).toBeUndefined();
    await remove(cache, key);
    await cache.set(key, "session");
    expect(await cache.get(key)).toBe("session");
  });
}

test("a slow load loses to a delete behind a memory tier too", async () => {
  const [shared, key, slow] = [keyvOf(), newKey(), gate<string>()];
  const cache = createCache({ stores: [new Keyv(), shared] });
  const loading = cache.wrap(key, slow.pass);
  await slow.reached;
  await cache.del(key);
  slow.open("old");
  await loading;
  expect(await shared.get(key)).toBeUndefined();
});

test.each(["first", "last"])("a slow load loses to a set, whose caller ends %s", async (order) => {
  const [cache, key, slow] = [cacheOf(), newKey(), gate<string>()];
  const loading = cache.wrap(key, slow.pass);
  await slow.reached;
  if (order === "last") {
    slow.open("old");
    await loading;
  }
  await cache.set(key, "new");
  slow.open("old");
  await loading;
  expect(await cache.get(key)).toBe("new");
});

test.each(["empty", "loaded anew"])("a slow refresh loses to a delete, %s", async (state) => {
  const [cache, other, key, slow] = [cacheOf(), cacheOf(OTHER_POD), newKey(), gate<string>()];
  await cache.set(key, "old", 60_000);
  const refreshed = new Promise((resolve) => cache.on("refresh", resolve));
  expect(await cache.wrap(key, slow.pass, 60_000, 120_000)).toBe("old");
  await slow.reached;
  await other.del(key);
  if (state === "loaded anew") await other.wrap(key, () => "new");
  slow.open("old");
  await refreshed;
  expect(await cache.wrap(key, () => "new")).toBe("new");
});

test("a refresh is stored if nothing has changed", async () => {
  const [cache, key] = [cacheOf(), newKey()];
  await cache.wrap(key, () => "old", 60_000);
  const refreshed = new Promise((resolve) => cache.on("refresh", resolve));
  await cache.wrap(key, async () => "new", 60_000, 120_000);
  await refreshed;
  expect(await cache.get(key)).toBe("new");
});

test("of two requests that read and rewrite a session, the last wins", async () => {
  const [first, second, key] = [keyvOf(), keyvOf(OTHER_POD), newKey()];
  await first.get(key);
  await first.set(key, "new session");
  await Promise.all([first.get(key), second.get(key)]);
  await first.set(key, "first");
  expect(await second.set(key, "second")).toBe(true);
  expect(await second.get(key)).toBe("second");
});

test("a writer that has missed does not lose to a reader's older value", async () => {
  const [writer, reader, key] = [cacheOf(), cacheOf(OTHER_POD), newKey()];
  expect(await writer.get(key)).toBeUndefined();
  await reader.wrap(key, () => "old");
  await writer.set(key, "new");
  expect(await writer.get(key)).not.toBe("old");
});

test.each([
  ["agree", 1],
  ["never agree", 3],
])("processes that miss together and %s end up with a value", async (kind, rounds) => {
  const [first, second, key] = [keyvOf(), keyvOf(), newKey()];
  for (let round = 0; round < rounds; round++) {
    if ((await Promise.all([first.get(key), second.get(key)]))[0]) break;
    await first.set(key, "value", 60_000);
    await second.set(key, kind === "agree" ? "value" : "other", 70_000);
  }
  expect(await first.get(key)).toBe("value");
});

test("a value that is too large ends an old copy, and leaves an original", async () => {
  const [keyv, copy, original] = [keyvOf(), newKey(), newKey()];
  await keyv.get(copy);
  for (const key of [copy, original]) {
    await keyv.set(key, "old");
    expect(await keyv.set(key, "x".repeat(2 << 20))).toBe(false);
  }
  expect(await keyv.get([copy, original])).toEqual([undefined, "old"]);
});

test("mset after mget drops only the key that was deleted between them", async () => {
  const [cache, keys] = [cacheOf(), [newKey(), newKey()]];
  expect(await cache.mget(keys)).toEqual([undefined, undefined]);
  await cacheOf(OTHER_POD).del(keys[0] as string);
  await cache.mset(keys.map((key) => ({ key, value: "loaded" })));
  expect(await cache.mget(keys)).toEqual([undefined, "loaded"]);
});

test("a caller that has read thousands of keys still has its latest miss", async () => {
  const [cache, key] = [cacheOf(), newKey()];
  for (let i = 0; i < 5; i++) await cache.mget(Array.from({ length: 1000 }, newKey));
  await cache.get(key);
  await cache.mget(Array.from({ length: 1000 }, newKey));
  await cacheOf(OTHER_POD).del(key);
  await cache.set(key, "old");
  expect(await cache.get(key)).toBeUndefined();
});

test("one request's miss does not hold back the next request on its socket", async () => {
  const [keyv, key, agent] = [keyvOf(), newKey(), new Agent({ keepAlive: true, maxSockets: 1 })];
  const server = createServer(async ({ url }, response) => {
    response.end(String(await (url === "/get" ? keyv.get(key) : keyv.set(key, "new"))));
  }).listen(0, "127.0.0.1");
  onTestFinished(() => server.close().closeAllConnections());
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  const visit = async (path: string) =>
    text((await once(get({ host: "127.0.0.1", port, path, agent }), "response"))[0]);

  expect(await visit("/get")).toBe("undefined");
  await keyvOf().set(key, "old");
  expect(await visit("/set")).toBe("true");
  expect(await visit("/get")).toBe("new");
});

test("Keyv's namespaces stay apart when it leaves the prefix to its store", async () => {
  const [client, key] = [connect(), newKey()];
  const named = (namespace: string) =>
    new Keyv(new KeyvPannier({ client }), { namespace, useKeyPrefix: false });
  const [users, orders] = [named("users"), named("orders")];
  await users.set(key, "a user");
  expect(await orders.get(key)).toBeUndefined();
  expect(await orders.getMany([key])).toEqual([undefined]);
  expect(await orders.delete(key)).toBe(false);
  expect(await users.getMany([key])).toEqual(["a user"]);
  expect(await users.delete(key)).toBe(true);
});

test("a TTL reaches the sidecar", async () => {
  const [store, key] = [new KeyvPannier({ client: connect() }), newKey()];
  await store.set(key, "value", 50.5);
  await expect.poll(() => store.get(key)).toBeUndefined();
});
