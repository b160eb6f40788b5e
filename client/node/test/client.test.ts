// What the conformance suite cannot say, because it is particular to this language.

import { getEventListeners } from "node:events";
import { inspect } from "node:util";
import {
  Client,
  CodecError,
  codecs,
  InvalidRequestError,
  LimitExceededError,
  type Loader,
  PartialResultError,
} from "pannier-client";
import { describe, expect, test } from "vitest";
import { connect, gate, holdNear, newKey, nextWarning, OTHER_POD } from "./support.js";

const texts = (client = connect()) => client.namespace("default", codecs.text);
const PAST_ANY_MESSAGE = 5 << 20;

describe("values", () => {
  test("changing a Buffer changes nothing for the next caller", async () => {
    const [cache, key, written] = [connect().namespace("default"), newKey(), Buffer.from("abc")];
    const setting = cache.set(key, written);
    const other = newKey();
    const settingMany = cache.setMany([[other, written]]);
    written.fill(0);
    await Promise.all([setting, settingMany]);
    expect(await cache.get(other)).toEqual(Buffer.from("abc"));
    for (let i = 0; i < 3; i++) {
      (await cache.get(key))?.fill(0);
      (await cache.getMany([key])).get(key)?.fill(0);
      (await cache.getOrLoad(key, () => undefined))?.fill(0);
    }
    expect(await cache.read(key)).toMatchObject({ tier: "near", value: Buffer.from("abc") });
  });

  test("many of every size come back whole at once, wherever their frames end", async () => {
    const cache = connect({ nearCacheBytes: 0 }).namespace("default");
    const sizes = Array.from({ length: 120 }, (_, i) => (i % 8 ? 16_300 + i : i * 8000));
    const pairs = sizes.map((size, i) => [newKey(), Buffer.alloc(size, `${i},`)] as const);
    await Promise.all(pairs.map(([key, value]) => cache.set(key, value)));
    const same = pairs.map(async ([key, value]) => (await cache.get(key))?.equals(value));
    expect(new Set(await Promise.all(same))).toEqual(new Set([true]));
  });

  test("more reads than one message takes are all answered", async () => {
    const cache = texts();
    const replies = await Promise.all(Array.from({ length: 3000 }, () => cache.get(newKey())));
    expect(new Set(replies)).toEqual(new Set([undefined]));
  });

  test.each([null, 0, "", "\ud800", { rows: [[1, true]] }])("JSON returns %j", async (value) => {
    const [cache, key] = [connect().namespace("default", codecs.json()), newKey()];
    expect(await cache.getOrLoad(key, () => value)).toEqual(value);
    expect(await cache.getMany([key])).toEqual(new Map([[key, value]]));
  });

  const cycle: unknown[] = [];
  cycle.push(cycle);
  test.each([
    [{ rows: [new Date()] }, 'value["rows"][0] is a Date'],
    [{ a: undefined }, 'value["a"] is undefined'],
    [[Number.NaN], "value[0] is not finite"],
    [new Map(), "value is a Map"],
    [1n, "value is a BigInt"],
    [new Array(2), "value has holes"],
    [cycle, "value[0] contains itself"],
  ])("JSON refuses what it would change, and names the place: %#", async (value, message) => {
    const setting = connect().namespace("default", codecs.json()).set(newKey(), value);
    await expect(setting).rejects.toThrow(CodecError);
    await expect(setting).rejects.toThrow(message);
  });

  test("bytes and text refuse what they would change", async () => {
    const raw = connect().namespace("default");
    await expect(raw.set(newKey(), "text" as never)).rejects.toThrow("is a String, not a Buffer");
    await expect(texts().set(newKey(), "\ud800")).rejects.toThrow("lone surrogate");
  });

  test("one that does not decode fails alone, and no error shows a value", async () => {
    const [good, bad] = [newKey(), newKey()];
    await texts().set(good, '"secret"');
    await texts().set(bad, "secret");
    const cache = connect().namespace("default", codecs.json());
    const error = await cache.getMany([good, bad]).catch((error) => error);
    expect(error).toBeInstanceOf(PartialResultError);
    expect(error.found).toEqual(new Map([[good, "secret"]]));
    expect(error.failures.get(bad)).toBeInstanceOf(CodecError);
    expect(inspect(error, { depth: 9 })).not.toContain("secret");
  });

  test("one past the largest message is refused by set, and returned by a load", async () => {
    const [cache, key, huge] = [texts(), newKey(), "x".repeat(PAST_ANY_MESSAGE)];
    await expect(cache.set(key, huge)).rejects.toThrow(LimitExceededError);
    const warning = nextWarning();
    expect((await cache.getOrLoad(key, () => huge))?.length).toBe(huge.length);
    expect(await warning).toContain(key);
    expect(await cache.getOrLoad(key, () => "small")).toBe("small");
  });
});

describe("bad input", () => {
  test("is named, and harms no other read", async () => {
    const [cache, huge] = [texts(), "k".repeat(PAST_ANY_MESSAGE)];
    await cache.get(newKey());
    const bystander = cache.get(newKey());
    await expect(cache.get(huge)).rejects.toThrow(InvalidRequestError);
    await expect(cache.invalidate(huge)).rejects.toThrow(InvalidRequestError);
    await expect(cache.get("\ud800")).rejects.toThrow("lone surrogate");
    await expect(cache.get(7 as never)).rejects.toThrow("are strings");
    await expect(cache.invalidate([7] as never)).rejects.toThrow("are strings");
    await expect(cache.invalidate({})).rejects.toThrow("nothing to invalidate");
    await expect(cache.set("a", "", { ttlMs: 0 })).rejects.toThrow("ttlMs");
    await expect(cache.getOrLoad(newKey(), expect.unreachable, { ttlMs: -1 })).rejects.toThrow(
      "ttlMs",
    );
    await expect(cache.setMany(["ab"] as never)).rejects.toThrow("list of pairs");
    await expect(cache.increment("a", 1.5)).rejects.toThrow("delta");
    await expect(cache.touch("a", 50 as never)).rejects.toThrow("{ ttlMs }");
    expect(await bystander).toBeUndefined();
  });

  test("a delete of a bare key does not compile, and points to invalidate", async () => {
    const [cache, key] = [texts(), newKey()];
    await cache.add(key, "value");
    // @ts-expect-error: such a caller may count on a failed delete being sent again.
    const deleting = cache.delete(key);
    await expect(deleting).rejects.toThrow(TypeError);
    await expect(deleting).rejects.toThrow("invalidate(key)");
    await expect(cache.delete({ key, signal: AbortSignal.abort() })).rejects.toThrow("aborted");
    expect(await cache.delete({ key })).toBe(true);
  });

  test.each(["localhost", "http://127.0.0.1:7420", "unix:", "127.0.0.1:0"])(
    "%s is no address",
    (address) => {
      expect(() => new Client(address)).toThrow("host:port or unix:///path");
    },
  );
});

describe("loading", () => {
  test("a loader sets its value's terms", async () => {
    const [cache, key, tag] = [texts(), newKey(), newKey()];
    await cache.getOrLoad(key, (_, load) => {
      load.tags.push(tag);
      load.version = 7;
      return "first";
    });
    expect(await cache.read(key)).toMatchObject({ value: "first", version: 7n });
    await cache.invalidate({ tags: tag });
    await cache.getOrLoad(key, (_, load) => {
      load.noStore = true;
      return "second";
    });
    expect((await cache.read(key)).outcome).toBe("miss");
    expect(await cache.getOrLoad(key, () => null)).toBeUndefined();
    expect((await cache.read(key)).outcome).toBe("notFound");
  });

  test("a loader may ask for its own key, and the inner tags hold", async () => {
    const [cache, key, tag] = [texts(), newKey(), newKey()];
    const outer = () => texts().getOrLoad(key, () => "inner", { tags: [tag] });
    expect(await cache.getOrLoad(key, outer)).toBe("inner");
    expect(await cache.get(key)).toBe("inner");
    await cache.invalidate({ tags: [tag] });
    expect(await cache.get(key)).toBeUndefined();
  });

  test("a batch loader sets each value's terms, and may ask for its own keys", async () => {
    const [cache, a, b, tag, innerTag] = [texts(), newKey(), newKey(), newKey(), newKey()];
    const loaded = await cache.getOrLoadMany([a, b], async (_, batch) => {
      batch.of(a).tags.push(tag);
      return { [b]: await cache.getOrLoad(b, () => "b", { tags: innerTag }), [a]: "a" };
    });
    expect([...loaded.values()]).toEqual(["a", "b"]);
    await cache.invalidate({ tags: tag });
    expect([...(await cache.getMany([a, b])).keys()]).toEqual([b]);
    await cache.invalidate({ tags: innerTag });
    expect(await cache.get(b)).toBeUndefined();
  });

  test.each([[undefined], [["row"]], [[{ id: 1 }]], [new Map([[1, "row"]])]])(
    "a batch loader that returns %o is refused, and caches no 'not found'",
    async (result) => {
      const [cache, key] = [texts(), newKey()];
      await expect(cache.getOrLoadMany([key], () => result as never)).rejects.toThrow(TypeError);
      expect(await cache.getOrLoad(key, () => "next")).toBe("next");
    },
  );

  test("a batch gives back the leases that come after an abort", async () => {
    const [cache, keys, controller] = [texts(), [newKey(), newKey()], new AbortController()];
    await cache.getMany(keys);
    const aborted = cache.getOrLoadMany(keys, () => expect.unreachable(), {
      signal: controller.signal,
    });
    setImmediate(() => controller.abort(new Error("left")));
    await expect(aborted).rejects.toThrow();
    const next = await cache.getOrLoadMany(keys, (keys) =>
      keys.map((key) => [key, "next"] as const),
    );
    expect([...next.values()]).toEqual(["next", "next"]);
  });

  test("a batch is served values that one reply cannot hold, and loads none", async () => {
    const [cache, keys, large] = [texts(), Array.from({ length: 5 }, newKey), "x".repeat(1 << 20)];
    await cache.setMany(keys.map((key) => [key, large] as const));
    expect((await cache.getOrLoadMany(keys, () => expect.unreachable())).size).toBe(5);
  });

  test("an endless cycle fails at once", async () => {
    const cache = texts();
    const loader: Loader<string> = (key) => cache.getOrLoad(key, loader);
    await expect(cache.getOrLoad(newKey(), loader)).rejects.toThrow("keeps asking");
  });

  test("a waiter gives up after loadTimeoutMs, and does not load", async () => {
    const [key, slow] = [newKey(), gate<string>()];
    const holder = texts().getOrLoad(key, slow.pass);
    await slow.reached;
    const waiter = texts(connect({ loadTimeoutMs: 30 })).getOrLoad(key, expect.unreachable);
    await expect(waiter).rejects.toThrow("outlasted loadTimeoutMs");
    slow.open("value");
    expect(await holder).toBe("value");
  });

  test("a lease that comes after an abort is given back", async () => {
    const [cache, key, controller] = [texts(), newKey(), new AbortController()];
    await cache.get(key);
    const aborted = cache.getOrLoad(key, expect.unreachable, { signal: controller.signal });
    // The request leaves in this turn of the event loop, and its answer is read in a later one.
    setImmediate(() => controller.abort(new Error("left")));
    await expect(aborted).rejects.toThrow();
    expect(await cache.getOrLoad(key, () => "next")).toBe("next");
  });

  test("many calls share one listener on a signal", async () => {
    const [cache, { signal }] = [texts(), new AbortController()];
    const calls = Array.from({ length: 20 }, () => cache.getOrLoad(newKey(), String, { signal }));
    await Promise.all(calls);
    expect(getEventListeners(signal, "abort")).toHaveLength(1);
  });
});

test("a counter is never rounded", async () => {
  const [cache, key] = [texts(), newKey()];
  expect(await cache.increment(key, 2n ** 60n)).toBe(2n ** 60n);
  await expect(cache.increment(key)).rejects.toThrow("pass a bigint");
  expect(await cache.increment(key, 0n)).toBe(2n ** 60n + 1n);
});

test("a set as of a miss is refused only after an invalidation", async () => {
  const [cache, key] = [texts(), newKey()];
  const early = await cache.read(key);
  await cache.invalidate(key);
  const late = await cache.read(key);
  expect((await cache.set(key, "old", { asOf: early.asOf })).applied).toBe(false);
  expect((await cache.set(key, "new", { asOf: late.asOf })).applied).toBe(true);
});

test("a consistency token passes the near cache, on any pod", async () => {
  const [here, there, key] = [texts(), texts(connect({}, OTHER_POD)), newKey()];
  await here.set(key, "old");
  await holdNear(there, key);
  const { consistencyToken } = await here.set(key, "new");
  expect(await there.get(key, { consistencyToken })).toBe("new");
});

test("the near cache keeps to its bound, and a closed client connects again", async () => {
  const client = connect({ nearCacheBytes: 10_000 });
  const [cache, keys] = [texts(client), Array.from({ length: 30 }, newKey)];
  await Promise.all(keys.map((key) => cache.set(key, "x".repeat(500))));
  await cache.getMany(keys);
  expect(client.nearCacheUsedBytes).toBeGreaterThan(5000);
  expect(client.nearCacheUsedBytes).toBeLessThanOrEqual(10_000);
  await client.close();
  expect(client.nearCacheUsedBytes).toBe(0);
  await holdNear(cache, keys[0] as string);
});
