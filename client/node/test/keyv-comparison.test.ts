// Plays the same random calls on the store and on @keyv/redis, and compares every answer.
//
// Four callers on two pods take turns, and may lose theirs in the middle of a load. The one
// exception is written out below, as an eviction from Redis. Nothing else may differ.

import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import KeyvRedis5 from "@keyv/redis";
import type { KeyvOptions, KeyvStoreAdapter } from "keyv";
import { KeyvRedis as KeyvRedis6 } from "keyv6";
import { KeyvPannier } from "pannier-client/keyv";
import { expect, onTestFinished, test } from "vitest";
import { type Cache, keyvOf, STACKS, type Stack } from "./stacks.js";
import { ADDRESS, connect, OTHER_POD } from "./support.js";

const SEED = Number(process.env.PANNIER_TEST_SEED ?? 1);
const CALLERS = 4;
const CALLS_EACH = 30;
const LONG = "é".repeat(800);
// Each history draws from one of these lists, whose keys are easily taken for each other.
const KEYS = [
  ["42", "user:42", "user::42", ":42"],
  [`${LONG}a`, `${LONG}b`, "", "\0 *\n"],
  ["\ud800", "\ufffd", "a::b", "😀".repeat(300)],
];
const VALUES = ["", 0, null, "\ud800", { a: [1] }, Buffer.from([255])];
const SHORT_MS = 20;
const TTLS = [0, null, NaN, 60_000, "60000", 2 ** 50, -1, "soon", SHORT_MS, `${SHORT_MS}`];
// The two Keyvs of each history.
const SETUPS: KeyvOptions[][] = [
  [{ namespace: "user" }, { namespace: "user::a" }],
  [
    { namespace: "user", useKeyPrefix: false },
    { namespace: "user", useKeyPrefix: true },
  ],
  [{ namespace: undefined }, { namespace: "a", useKeyPrefix: false }],
];

interface Backend {
  storeOn(pod: number): KeyvStoreAdapter;
  /** Runs as each caller's turn begins. */
  beginTurn(caller: number): Promise<void>;
}

async function pannier(): Promise<Backend> {
  const clients = [connect({}, ADDRESS), connect({}, OTHER_POD)];
  const on = (pod: number) => clients[pod % 2] as (typeof clients)[0];
  await on(0).namespace("default").invalidate({ all: true, waitForFleet: true });
  let last = 0;
  return {
    storeOn: (pod) => new KeyvPannier({ client: on(pod) }),
    async beginTurn(caller) {
      // A change takes a moment to reach the other pod. A read with a later token waits for that.
      if (on(caller) !== on(last)) {
        const receipt = await on(last).namespace("default").invalidate("unused");
        await on(caller).namespace("default").get("unused", receipt);
      }
      last = caller;
    },
  };
}

/** @keyv/redis, on a Redis that evicts what is set after its caller's miss and another's delete. */
async function redis(major: number): Promise<Backend & { evictions: number }> {
  const KeyvRedis = (major === 5 ? KeyvRedis5 : KeyvRedis6) as typeof KeyvRedis5;
  const admin = new KeyvRedis(process.env.PANNIER_TEST_STOCK_REDIS);
  onTestFinished(() => admin.disconnect());
  const client = (await admin.getClient()) as import("@keyv/redis").RedisClientType;
  await client.flushAll();
  let caller = 0;
  let misses: { caller: number; store: object; key: string; isDeleted?: boolean }[] = [];

  function storeOn(): KeyvStoreAdapter {
    const store = new KeyvRedis(process.env.PANNIER_TEST_STOCK_REDIS);
    onTestFinished(() => store.disconnect());
    const keyOf = (name: string) => store.createKeyPrefix(name, store.namespace).toWellFormed();
    const forget = (covers: (key: string) => boolean) => {
      const own = misses.filter((m) => m.caller === caller && m.store === store && covers(m.key));
      misses = misses.filter((miss) => !own.includes(miss));
      return own[0];
    };
    const remove = (covers: (key: string) => boolean) => {
      misses = misses.filter((miss) => !(miss.caller === caller && covers(miss.key)));
      for (const miss of misses) miss.isDeleted ||= covers(miss.key);
    };
    const read = async (key: string) => {
      const exists = await client.exists(key);
      forget((each) => each === key);
      if (!exists) misses.push({ caller, store, key });
    };
    const written = async (key: string) => {
      if (forget((each) => each === key)?.isDeleted) backend.evictions += await client.del(key);
    };
    const after = (method: string, then: (first: never) => unknown) => {
      const original = Reflect.get(store, method).bind(store);
      Reflect.set(store, method, async (...args: never[]) => {
        let hasFailed = false;
        const fail = () => {
          hasFailed = true;
        };
        store.on("error", fail);
        const result = await original(...args).finally(() => store.off("error", fail));
        if (!hasFailed) await then(args[0] as never);
        return result;
      });
    };
    const keysIn = (names: string | string[]) => [names].flat().map(keyOf);
    for (const method of ["get", "getMany", "has", "hasMany"]) {
      after(method, (names) => Promise.all(keysIn(names).map(read)));
    }
    after("set", (name) => written(keyOf(name)));
    after("setMany", async (entries: { key: string }[]) => {
      const keys = keysIn(entries.map(({ key }) => key));
      // Of two entries for one key, the first spends the miss and the second stays.
      forget((key) => keys.indexOf(key) !== keys.lastIndexOf(key));
      await Promise.all(keys.map(written));
    });
    for (const method of ["delete", "deleteMany"]) {
      after(method, (names) => remove((key) => keysIn(names).includes(key)));
    }
    after("clear", () =>
      remove((key) => (store.namespace ? key.startsWith(keyOf("")) : !key.includes("::"))),
    );
    return store;
  }

  const backend = {
    evictions: 0,
    storeOn,
    async beginTurn(next: number) {
      caller = next;
    },
  };
  return backend;
}

/** Gives each call and its answer, in order. */
async function play(stack: Stack, backend: Backend, setup: KeyvOptions[], seed: number) {
  // The Lehmer generator, with Park and Miller's constants.
  let state = seed;
  const pick = <T>(items: T[]): T => {
    state = (state * 48271) % 2147483647;
    return items[state % items.length] as T;
  };
  const keys = KEYS[seed % KEYS.length] as string[];
  const pods = [0, 1].map((pod) =>
    setup.map((options) => keyvOf(stack.major, backend.storeOn(pod), options)),
  );
  const history: unknown[] = [];
  const waiting = new Map<number, () => void>();
  const passTurn = () => waiting.size && waiting.get(pick([...waiting.keys()].sort()))?.();

  async function turn(caller: number, hasTurn = true) {
    await new Promise<void>((resolve) => {
      waiting.set(caller, resolve);
      if (hasTurn || waiting.size === CALLERS) passTurn();
    });
    waiting.delete(caller);
    await backend.beginTurn(caller);
  }

  async function run(caller: number) {
    const caches = await Promise.all((pods[caller % 2] ?? []).map((keyv) => stack.over(keyv)));
    for (let call = 0; call < CALLS_EACH; call++) {
      await turn(caller, call > 0);
      const [cache, key, value] = [pick<Cache>(caches), pick(keys), `${caller}.${call}`];
      const pair = [key, pick(keys.filter((k) => k.toWellFormed() !== key.toWellFormed()))];
      const load = () => turn(caller).then(() => value);
      const calls = {
        get: () => cache.get(key),
        mget: () => cache.mget(pair),
        getBoth: () => Promise.all(pair.map((each) => cache.get(each))),
        has: () => cache.has(key),
        wrap: () => cache.wrap(key, load),
        set: () => cache.set(key, value),
        mset: () => cache.mset(pair.map((each) => ({ key: each, value }))),
        del: () => cache.del(key),
        mdel: () => cache.mdel([key]),
        clear: () => cache.clear(),
        async setOddly() {
          const ttl = pick(TTLS);
          // @keyv/redis 5 answers true even when Redis refuses the TTL.
          await cache
            .set(key, pick(VALUES), ttl as number)
            .catch((error) => history.push(`${error}`));
          if (Number(ttl) === SHORT_MS) await sleep(3 * SHORT_MS);
          return [ttl, await cache.get(key)];
        },
      };
      const name = pick([...Object.keys(calls), "get", "wrap", "wrap", "set", "del"]);
      const answer = await calls[name as keyof typeof calls]();
      history.push([
        caller,
        caches.indexOf(cache),
        name,
        pair.map((each) => keys.indexOf(each)),
        answer,
      ]);
    }
    passTurn();
  }

  await Promise.all(Array.from({ length: CALLERS }, (_, caller) => run(caller)));
  for (const keyv of pods[0] ?? []) {
    await backend.beginTurn(0);
    for (const key of keys) history.push(await keyv.get(key));
  }
  return history.map((call) => inspect(call, { depth: 9, breakLength: Infinity, compact: true }));
}

test.for(STACKS)("$name answers as on @keyv/redis", async (stack) => {
  let evictions = 0;
  for (const [index, setup] of SETUPS.entries()) {
    const seed = SEED * 1000 + STACKS.indexOf(stack) * 10 + index;
    const stock = await redis(stack.major);
    const expected = await play(stack, stock, setup, seed);
    const history = await play(stack, await pannier(), setup, seed);
    // One difference leads to others, so the histories are shown up to the first.
    const end = expected.findIndex((call, at) => call !== history[at]) + 1 || Infinity;
    expect(history.slice(0, end), `seed ${seed}`).toEqual(expected.slice(0, end));
    evictions += stock.evictions;
  }
  expect(evictions, "how often the exception came up").toBeGreaterThan(0);
});
