// The driver for tests/clients/every_language, whose __init__.py has the protocol.

import { createInterface } from "node:readline";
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
  AbortError: "cancelled",
  LoaderError: "loader",
};

let client = new pannier.Client();
/** @type {Map<number, AbortController>} */
const calls = new Map();
/** @type {Map<number, {resolve(value?: Buffer): void, reject(error: Error): void}>} */
const loads = new Map();

/** @param {object} message */
const write = (message) => process.stdout.write(`${JSON.stringify(message)}\n`);
/** @param {Buffer | undefined} value */
const textOf = (value) => value?.toString("base64") ?? null;
/** @param {string | null} text */
const bytesOf = (text) => (text === null ? undefined : Buffer.from(text, "base64"));
/** @param {Error} error */
const nameOf = (error) => ERRORS[error.name] ?? "other";

/** @type {Record<string, (request: any, cache: pannier.Namespace, signal: AbortSignal) => Promise<object | void>>} */
const OPS = {
  async connect({ address, timeout_ms: timeoutMs, connect_wait_ms: connectWaitMs }) {
    await client.close();
    client = new pannier.Client(address, { timeoutMs, connectWaitMs });
  },
  get: async ({ key }, cache, signal) => ({ value: textOf(await cache.get(key, { signal })) }),
  async read({ key }, cache) {
    const { value, unsure } = await cache.read(key);
    return { value: textOf(value), unsure };
  },
  async get_many({ keys }, cache) {
    /** @type {Pick<pannier.PartialResultError<Buffer>, "found" | "failures">} */
    const { found, failures } = await cache.getMany(keys).then(
      (found) => ({ found, failures: new Map() }),
      (error) => (error instanceof pannier.PartialResultError ? error : Promise.reject(error)),
    );
    return {
      values: Object.fromEntries([...found].map(([key, value]) => [key, textOf(value)])),
      failures: Object.fromEntries([...failures].map(([key, error]) => [key, nameOf(error)])),
    };
  },
  async get_or_load({ id, key, tags }, cache, signal) {
    /** @type {pannier.Loader<Buffer>} */
    const loader = () =>
      new Promise((resolve, reject) => {
        loads.set(id, { resolve, reject });
        write({ id, load: true });
      });
    return { value: textOf(await cache.getOrLoad(key, loader, { tags, signal })) };
  },
  async set({ key, value, tags }, cache) {
    await cache.set(key, Buffer.from(value, "base64"), { tags });
  },
  async invalidate({ keys, tags, all, wait_for_fleet: waitForFleet }, cache) {
    await cache.invalidate({ keys, tags, all, waitForFleet });
  },
  async prewarm({ keys }, cache) {
    const { loaded, notFound, failures } = await cache.prewarm(keys);
    return { loaded, not_found: notFound, failed: failures.size };
  },
};

/** @param {{id: number, op: string, namespace?: string}} request */
async function answer(request) {
  const { id, op, namespace = "" } = request;
  const controller = new AbortController();
  calls.set(id, controller);
  try {
    write({ id, ...(await OPS[op]?.(request, client.namespace(namespace), controller.signal)) });
  } catch (error) {
    write({ id, error: nameOf(/** @type {Error} */ (error)), message: String(error) });
  }
  calls.delete(id);
  loads.delete(id);
}

// The suite escapes everything but ASCII, so no other character can pass for the end of a line.
for await (const line of createInterface({ input: process.stdin })) {
  const message = JSON.parse(line);
  if (message.op === "loaded") loads.get(message.id)?.resolve(bytesOf(message.value));
  else if (message.op === "load_failed") loads.get(message.id)?.reject(new LoaderError());
  else if (message.op === "cancel") calls.get(message.id)?.abort();
  else void answer(message);
}
