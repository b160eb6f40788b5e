// The driver for tests/clients/every_language, whose __init__.py has the protocol.

import { createInterface } from "node:readline";
import { context, trace } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import * as pannier from "pannier-client";

class LoaderError extends Error {
  /** @override */
  name = "LoaderError";
}

/** @type {Record<string, string>} */
const ERRORS = {
  InvalidRequestError: "invalid_request",
  LimitExceededError: "limit_exceeded",
  DeadlineExceededError: "deadline_exceeded",
  UnreachableError: "unreachable",
  UnavailableError: "unavailable",
  CodecError: "codec",
  AbortError: "cancelled",
  LoaderError: "loader",
};

context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());

let client = new pannier.Client();
let codec = pannier.codecs.bytes;
/** @type {Map<number, AbortController>} */
const calls = new Map();
/** @type {Map<number, {resolve(loaded: any): void, reject(error: Error): void}>} */
const loads = new Map();

/** @param {object} message */
const write = (message) => process.stdout.write(`${JSON.stringify(message)}\n`);
/** @param {Buffer | undefined} value */
const textOf = (value) => value?.toString("base64") ?? null;
/** @param {string | null} text */
const bytesOf = (text) => (text === null ? undefined : Buffer.from(text, "base64"));
/** @param {Error} error */
const nameOf = (error) => ERRORS[error.name] ?? "other";

/** @type {(byKey: Iterable<[string, any]>, change: (each: any) => any) => Record<string, any>} */
const mapValues = (byKey, change) =>
  Object.fromEntries([...byKey].map(([key, each]) => [key, change(each)]));

/** @type {(shape: Buffer) => pannier.Codec<Buffer>} */
const codecOf = (shape) => ({
  encode: (value) => Buffer.concat([shape, value]),
  decode(data) {
    if (!data.subarray(0, shape.length).equals(shape)) throw new Error("another shape");
    return data.subarray(shape.length);
  },
});

/** @type {(id: number, keys?: string[]) => Promise<any>} */
const load = (id, keys) =>
  new Promise((resolve, reject) => {
    loads.set(id, { resolve, reject });
    write({ id, load: true, keys });
  });

/** @type {(batch: Promise<Map<string, any>>) => Promise<{found: Map<string, any>, failures: object}>} */
async function settle(batch) {
  try {
    return { found: await batch, failures: {} };
  } catch (error) {
    if (!(error instanceof pannier.PartialResultError)) throw error;
    return { found: error.found, failures: mapValues(error.failures, nameOf) };
  }
}

/** @param {Promise<Map<string, Buffer>>} batch */
async function valuesOf(batch) {
  const { found, failures } = await settle(batch);
  return { values: mapValues(found, textOf), failures };
}

/** @type {<T>(traceparent: string | undefined, call: () => T) => T} */
function inSpan(traceparent, call) {
  if (!traceparent) return call();
  const [, traceId = "", spanId = "", flags = ""] = traceparent.split("-");
  const span = { traceId, spanId, traceFlags: Number.parseInt(flags, 16) };
  return context.with(trace.setSpanContext(context.active(), span), call);
}

/** @type {Record<string, (request: any, cache: pannier.Namespace, signal: AbortSignal) => Promise<object | void>>} */
const OPS = {
  async connect({ address, timeout_ms: timeoutMs, connect_wait_ms: connectWaitMs, shape }) {
    await client.close();
    client = new pannier.Client(address, { timeoutMs, connectWaitMs });
    codec = shape ? codecOf(Buffer.from(shape)) : pannier.codecs.bytes;
  },
  get: async ({ key }, cache, signal) => ({ value: textOf(await cache.get(key, { signal })) }),
  async read({ key }, cache) {
    const { value, unsure, asOf } = await cache.read(key);
    return { value: textOf(value), unsure, as_of: String(asOf) };
  },
  get_many: ({ keys }, cache) => valuesOf(cache.getMany(keys)),
  async get_or_load({ id, key, tags }, cache, signal) {
    const loader = async () => bytesOf((await load(id)).value);
    return { value: textOf(await cache.getOrLoad(key, loader, { tags, signal })) };
  },
  get_or_load_many({ id, keys, tags }, cache, signal) {
    /** @type {pannier.BatchLoader<Buffer>} */
    const loader = async (keys) =>
      mapValues(Object.entries((await load(id, keys)).values), bytesOf);
    return valuesOf(cache.getOrLoadMany(keys, loader, { tags, signal }));
  },
  async set({ key, value, tags, version, authoritative, ...more }, cache) {
    const terms = { tags, version, ttlMs: more.ttl_ms || undefined };
    const mode = { asOf: BigInt(more.as_of), authoritative, exactTtl: more.exact_ttl };
    const { applied } = await cache.set(key, Buffer.from(value, "base64"), { ...terms, ...mode });
    return { applied };
  },
  async set_many({ values, tags, authoritative }, cache) {
    const setting = cache.setMany(mapValues(Object.entries(values), bytesOf), {
      tags,
      authoritative,
    });
    return { failures: (await settle(setting)).failures };
  },
  add: async ({ key, value, ttl_ms }, cache) => ({
    added: await cache.add(key, Buffer.from(value, "base64"), { ttlMs: ttl_ms || undefined }),
  }),
  increment: async ({ key, delta, create, ttl_ms }, cache) => ({
    count: (await cache.increment(key, delta, { create, ttlMs: ttl_ms || undefined })) ?? null,
  }),
  touch: async ({ key, ttl_ms }, cache) => ({
    existed: await cache.touch(key, { ttlMs: ttl_ms || undefined }),
  }),
  delete: async ({ key }, cache) => ({ existed: await cache.delete({ key }) }),
  async invalidate(
    { keys, tags, all, wait_for_fleet: waitForFleet, min_versions: minVersions },
    cache,
  ) {
    await cache.invalidate({ keys, tags, all, waitForFleet, minVersions });
  },
  stats: async () =>
    Object.fromEntries(
      Object.entries(client.stats()).map(([name, count]) => [
        name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`),
        count,
      ]),
    ),
  async prewarm({ keys }, cache) {
    const { loaded, notFound, failures } = await cache.prewarm(keys);
    return { loaded, not_found: notFound, failed: failures.size };
  },
};

/** @param {{id: number, op: string, namespace?: string, traceparent?: string}} request */
async function answer(request) {
  const { id, op, namespace = "", traceparent } = request;
  const controller = new AbortController();
  calls.set(id, controller);
  try {
    const call = () => OPS[op]?.(request, client.namespace(namespace, codec), controller.signal);
    write({ id, ...(await inSpan(traceparent, call)) });
  } catch (error) {
    write({ id, error: nameOf(/** @type {Error} */ (error)), message: String(error) });
  }
  calls.delete(id);
  loads.delete(id);
}

// The suite escapes everything but ASCII, so no other character can pass for the end of a line.
for await (const line of createInterface({ input: process.stdin })) {
  const message = JSON.parse(line);
  if (message.op === "loaded") loads.get(message.id)?.resolve(message);
  else if (message.op === "load_failed")
    loads.get(message.id)?.reject(new LoaderError("the source is down"));
  else if (message.op === "cancel") calls.get(message.id)?.abort();
  else void answer(message);
}
await client.close();
