import { AsyncResource } from "node:async_hooks";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { Agent, createServer, get, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { performance } from "node:perf_hooks";
import { text } from "node:stream/consumers";
import { setImmediate as nextTurn } from "node:timers/promises";
import { CacheInterceptor, CacheModule } from "@nestjs/cache-manager";
import { Controller, Get, Module, UseInterceptors } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { createCache } from "cache-manager";
import { Cacheable } from "cacheable";
import Keyv, { type KeyvOptions } from "keyv";
import { codecs } from "pannier-client";
import { KeyvPannier } from "pannier-client/keyv";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { type Cache, keyvOf, STACKS } from "./stacks.js";
import { ADDRESS, connect, gate, newKey, nextWarning, OTHER_POD } from "./support.js";

const storeOn = (address = ADDRESS) => new KeyvPannier({ client: connect({}, address) });

/** Each test has a Keyv namespace of its own. */
function keyvOn(major: number, address = ADDRESS, options?: KeyvOptions) {
  const namespace = expect.getState().currentTestName;
  return keyvOf(major, storeOn(address), { namespace, ...options });
}

const REMOVALS = {
  del: (cache: Cache, key: string) => cache.del(key),
  mdel: (cache: Cache, key: string) => cache.mdel([key]),
  clear: (cache: Cache) => cache.clear(),
};

describe.for(STACKS)("$name", ({ major, over }) => {
  const cacheOn = async (address = ADDRESS) => over(keyvOn(major, address));

  for (const [name, remove] of Object.entries(REMOVALS)) {
    test.each(["here", "on another pod"])(`a slow load loses to ${name} %s`, async (where) => {
      const [cache, key, slow] = [await cacheOn(), newKey(), gate<string>()];
      const loading = cache.wrap(key, slow.pass);
      await slow.reached;
      await remove(where === "here" ? cache : await cacheOn(OTHER_POD), key);
      slow.open("old");
      expect(await loading).toBe("old");
      expect(await cache.get(key)).toBeUndefined();
      expect(await cache.wrap(key, async () => "new")).toBe("new");
      expect(await cache.get(key)).toBe("new");
    });

    test.each(["hit", "miss"])(
      `a set after a %s and a helper's ${name} is stored`,
      async (read) => {
        const [cache, key] = [await cacheOn(), newKey()];
        const helper = async () => {
          await nextTurn();
          await remove(cache, key);
        };
        if (read === "hit") await cache.set(key, "old");
        await cache.get(key);
        await helper();
        await cache.set(key, "new");
        expect(await cache.get(key)).toBe("new");
      },
    );
  }

  test("calls that are not awaited one by one take effect in order", async () => {
    const [cache, key] = [await cacheOn(), newKey()];
    await cache.set(key, "old");
    await cache.get(key);
    await Promise.all(Array.from({ length: 50 }, (_, index) => cache.set(key, index)));
    expect(await cache.get(key)).toBe(49);
  });
});

describe.for([5, 6])("Keyv %i", (major) => {
  /** Deletes as a caller that shares nothing with the test's own. */
  const deleteElsewhere = (key: string) => keyvOn(major, OTHER_POD).delete(key);
  type Read = (keyv: Keyv, key: string) => Promise<unknown>;

  test.for<[string, Read]>([
    ["has", (keyv, key) => keyv.has(key)],
    ["getMany", (keyv, key) => keyv.getMany([newKey(), key])],
    ["Promise.all", (keyv, key) => Promise.all([null, keyv.get(key), 1, keyv.get(newKey())])],
    ["Promise.race", (keyv, key) => Promise.race([keyv.get(key), new Promise(() => {})])],
    ["then", (keyv, key) => nextTurn().then(() => keyv.get(key))],
    ["finally", (keyv, key) => keyv.get(key).finally(nextTurn)],
    ["a wrapper", (keyv, key) => new Promise((resolve) => void keyv.get(key).then(resolve))],
    [
      "a helper",
      async (keyv, key) => {
        await null;
        await nextTurn();
        return keyv.get(key);
      },
    ],
    [
      "a helper that returns other work",
      async (keyv, key) => {
        await keyv.get(key);
        return Promise.resolve();
      },
    ],
    [
      "a helper that leaves work behind",
      async (keyv, key) => {
        await (async () => void nextTurn())();
        await (async () => nextTurn())();
        await keyv.get(key);
      },
    ],
    [
      "a helper that enters another scope",
      async (keyv, key) => {
        AsyncResource.bind(() => Promise.resolve())();
        await keyv.get(key);
      },
    ],
    [
      "thousands of other misses",
      async (keyv, key) => {
        await Promise.all(Array.from({ length: 2100 }, () => keyv.get(newKey())));
        await keyv.get(key);
        await Promise.all(Array.from({ length: 500 }, () => keyv.get(newKey())));
      },
    ],
  ])("a miss reaches its caller through %s, and counts for one write", async ([, read]) => {
    const [keyv, key] = [keyvOn(major), newKey()];
    await read(keyv, key);
    await deleteElsewhere(key);
    await new Promise((resolve) => setTimeout(() => resolve(keyv.set(key, "old"))));
    expect(await keyv.get(key)).toBeUndefined();
    await deleteElsewhere(key);
    await keyv.set(key, "old");
    await keyv.set(key, "new");
    expect(await keyv.get(key)).toBe("new");
  });

  test("a miss does not pass to a caller that it wakes", async () => {
    const [keyv, key, missed, deleted] = [keyvOn(major), newKey(), gate<void>(), gate<void>()];
    const reader = async () => {
      await keyv.get(key);
      await deleted.pass();
      await keyv.set(key, "old");
      missed.open();
    };
    const writer = async () => {
      await deleted.reached;
      await keyv.delete(key);
      deleted.open();
    };
    await Promise.all([reader(), writer(), missed.pass()]);
    expect(await keyv.get(key)).toBeUndefined();
  });

  test.each(["delete", "clear"] as const)(
    "a set after the caller's own %s through another store is stored",
    async (removal) => {
      const [keyv, key] = [keyvOn(major), newKey()];
      await keyv.get(key);
      await keyvOn(major)[removal](key);
      await keyv.set(key, "new");
      expect(await keyv.get(key)).toBe("new");
    },
  );

  test("a miss ends after a minute", async () => {
    const [keyv, key] = [keyvOn(major), newKey()];
    await keyv.get(key);
    await deleteElsewhere(key);
    const now = performance.now.bind(performance);
    const clock = vi.spyOn(performance, "now").mockImplementation(() => now() + 61_000);
    onTestFinished(() => clock.mockRestore());
    await keyv.set(key, "new");
    expect(await keyv.get(key)).toBe("new");
  });

  test.each(["left behind", "next on the socket"])(
    "a miss ends with its request: %s",
    async (how) => {
      const [keyv, key, later] = [keyvOn(major), newKey(), gate<void>()];
      let setting: Promise<unknown> | undefined;
      const visit = await serve(async ({ url }, response) => {
        await (url === "/get" ? keyv.get(key) : keyv.set(key, "new"));
        if (how === "left behind") setting = later.pass().then(() => keyv.set(key, "new"));
        response.end();
      });
      await visit("/get");
      await deleteElsewhere(key);
      later.open();
      await (setting ?? visit("/set"));
      expect(await keyv.get(key)).toBe("new");
    },
  );

  test("a slow load loses to a delete behind cacheable's memory tier", async () => {
    const [shared, key, slow] = [keyvOn(major), newKey(), gate<string>()];
    const cache = new Cacheable({ secondary: shared });
    const loading = cache.getOrSet(key, slow.pass);
    await slow.reached;
    await cache.delete(key);
    slow.open("old");
    await loading;
    expect(await cache.secondary?.get(key)).toBeUndefined();
  });

  test("a slow page loses to a delete under NestJS's interceptor", async () => {
    const [keyv, slow] = [keyvOn(major), gate<string>()];
    let render = slow.pass;
    class Pages {
      page() {
        return render();
      }
    }
    class App {}
    Get()(Pages.prototype, "page", Object.getOwnPropertyDescriptor(Pages.prototype, "page") ?? {});
    Reflect.decorate([Controller(), UseInterceptors(CacheInterceptor)], Pages);
    Module({ imports: [CacheModule.register({ stores: [keyv] })], controllers: [Pages] })(App);
    const app = await NestFactory.create(App, { logger: false, forceCloseConnections: true });
    onTestFinished(() => app.close());
    await app.listen(0, "127.0.0.1");
    const url = await app.getUrl();
    const visit = async () => (await fetch(url)).text();

    const visiting = visit();
    await slow.reached;
    await keyv.delete("/");
    slow.open("old");
    expect(await visiting).toBe("old");
    render = async () => "new";
    expect(await visit()).toBe("new");
    expect(await keyv.get("/")).toBe("new");
  });

  test("a call sees the writes that were begun before it", async () => {
    const [keyv, store, key] = [keyvOn(major), storeOn(), newKey()];
    await store.set(key, "old");
    await store.get(key);
    expect(await Promise.all([store.set(key, "new"), store.get(key)])).toEqual([true, "new"]);
    await Promise.all([store.delete(key), store.set(key, "newer")]);
    expect(await store.get(key)).toBe("newer");
    await Promise.all([store.set(key, "a"), store.clear(), store.set(key, "newest")]);
    expect(await store.get(key)).toBe("newest");
    const many = (value: string) => store.setMany([newKey(), key].map((key) => ({ key, value })));
    await Promise.all([store.set(key, "a"), many("b"), store.set(key, "c"), many("d")]);
    expect(await store.get(key)).toBe("d");
    await Promise.all([store.set(key, "a"), store.delete(key)]);
    expect(await store.get(key)).toBeUndefined();
    await store.set(key, "a");
    expect((await Promise.all([store.clear(), store.get(key)]))[1]).toBeUndefined();
    await Promise.all([keyv.set(key, "a"), keyv.delete(newKey())]);
    expect(await keyv.deleteMany([key, newKey()])).toEqual(major === 5 ? true : [true, false]);
  });

  test("a read does not see the writes that were begun after it", async () => {
    const [keyv, store, key] = [keyvOn(major), storeOn(), newKey()];
    await keyv.set(key, "old");
    expect(await Promise.all([keyv.get(key), keyv.set(key, "new")])).toEqual(["old", true]);
    const calls = [store.set(key, "a"), store.get(key), store.set(key, "b"), store.get(key)];
    expect(await Promise.all([...calls, store.clear()])).toEqual([true, "a", true, "b", undefined]);
  });

  test.each(["delete", "clear"] as const)(
    "a %s beside a miss does not refuse the next set, but a later delete does",
    async (removal) => {
      const keyv = keyvOn(major);
      for (let round = 0; round < 20; round++) {
        const [key, isDeletedLater] = [newKey(), round % 2 === 1];
        await Promise.all([keyv.get(key), keyv[removal](key)]);
        if (isDeletedLater) await deleteElsewhere(key);
        await keyv.set(key, "new");
        expect(await keyv.get(key)).toBe(isDeletedLater ? undefined : "new");
      }
    },
  );

  test.each([2 << 20, 20 << 20])("a value of %i bytes removes the old one", async (bytes) => {
    const [keyv, key, warning] = [keyvOn(major), newKey(), nextWarning()];
    await keyv.set(key, "old");
    expect(await keyv.set(key, "x".repeat(bytes))).toBe(false);
    expect(await warning).toMatch(/not stored.*max_value_bytes is 1048576/);
    expect(await warning).toContain(key);
    expect(await keyv.get(key)).toBeUndefined();
  });

  test("a mistyped namespace is a warning, with no listener", async () => {
    const store = new KeyvPannier({ client: connect(), namespace: "defualt" });
    const [keyv, warning] = [keyvOf(major, store), nextWarning()];
    expect(await keyv.get("a")).toBeUndefined();
    expect(await warning).toContain("defualt");
    const second = nextWarning();
    await keyv.set("a", "value").catch(() => {});
    expect(await second).toMatch(/a set failed.*defualt/);
  });
});

test("a slow load loses to a delete behind cache-manager's memory tier", async () => {
  const [shared, key, slow] = [keyvOn(5), newKey(), gate<string>()];
  const cache = createCache({ stores: [new Keyv(), shared] });
  const loading = cache.wrap(key, slow.pass);
  await slow.reached;
  await cache.del(key);
  slow.open("old");
  await loading;
  expect(await shared.get(key)).toBeUndefined();
});

test.each([50.5, "50"])("the TTL %j reaches the sidecar", async (ttl) => {
  const [store, key] = [storeOn(), newKey()];
  expect(await store.set(key, "value", ttl as number)).toBe(true);
  await expect.poll(() => store.get(key)).toBeUndefined();
});

test("a key that repeats its namespace is a key of its own", async () => {
  const keyv = keyvOn(5, ADDRESS, { namespace: "user", useKeyPrefix: false });
  const id = newKey();
  await keyv.set(`user:${id}`, "long");
  expect(await keyv.get(id)).toBeUndefined();
  await keyv.set(id, "short");
  expect(await keyv.get([`user:${id}`, id])).toEqual(["long", "short"]);
});

test("a Keyv with no namespace never reads a value of one that has", async () => {
  const [none, users, id] = [keyvOn(6, ADDRESS, { namespace: undefined }), keyvOn(5), newKey()];
  await users.set(id, "a user");
  expect(await none.get(`${users.namespace}:${id}`)).toBeUndefined();
  await none.set(`${users.namespace}:${id}`, "no user");
  expect(await users.get(id)).toBeUndefined();
});

test("a key of 1,511 bytes is stored under its start and its hash", async () => {
  const key = newKey().padEnd(1511, "k");
  await storeOn().set(key, "value");
  const stored = `${key.slice(0, 200)}#${createHash("sha256").update(key).digest("hex")}`;
  expect(await connect().namespace("default", codecs.text).get(stored)).toMatch(/^value\s*$/);
});

test.for<KeyvOptions>([{}, { useKeyPrefix: false }, { namespace: undefined }])(
  "what 0.2.0 stored is read, replaced, deleted and cleared, with %o",
  async (options) => {
    const [keyv, keys] = [keyvOn(5, ADDRESS, options), [newKey(), newKey(), "k".repeat(300)]];
    const [replaced = "", deleted = ""] = keys;
    const prefix = keyv.namespace ? `${keyv.namespace}:` : "";
    const terms = { authoritative: true, tags: `keyv:${keyv.namespace ?? ""}`, ttlMs: Infinity };
    const values = connect().namespace("default", codecs.text);
    for (const key of keys) await values.set(prefix + key, '{"value":"session"}', terms);

    expect(await keyv.get(keys)).toEqual(["session", "session", "session"]);
    await keyv.set(replaced, "new");
    expect(await keyv.get(replaced)).toBe("new");
    await keyv.delete(replaced);
    expect(await keyv.delete(deleted)).toBe(true);
    expect(await keyv.get(keys)).toEqual([undefined, undefined, "session"]);
    await keyv.clear();
    expect(await keyv.get(keys)).toEqual([undefined, undefined, undefined]);
  },
);

/** Gives a function that visits a path, always on one socket. */
async function serve(listener: RequestListener) {
  const agent = new Agent({ keepAlive: true, maxSockets: 1 });
  const server = createServer(listener).listen(0, "127.0.0.1");
  onTestFinished(() => server.close().closeAllConnections());
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  return async (path: string) =>
    text((await once(get({ host: "127.0.0.1", port, path, agent }), "response"))[0]);
}
