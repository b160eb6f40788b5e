/** The calls that an application makes, with values going through a codec. */

import { inspect } from "node:util";
import {
  changeOnce,
  type InvalidateOptions,
  invalidate,
  type Receipt,
  set,
  setMany,
} from "./changes.js";
import { bytes, type Codec, onlyReads, text } from "./codecs.js";
import { methods } from "./connection.js";
import type { CallOptions, Context } from "./context.js";
import { CodecError, errorOf, PannierError, PartialResultError } from "./errors.js";
import { type GetResponse, Outcome, type SetResponse, Tier } from "./generated/pannier/v1/cache.js";
import { type ByKey, checkName, distinct, mapOf, type Names } from "./limits.js";
import { Loading, type LoadOptions } from "./loading.js";
import type { Values } from "./local-loads.js";
import type { Copy } from "./near.js";
import { type PrewarmOptions, type Progress, prewarm } from "./prewarm.js";
import { Reader, type ReadOptions, valueIn } from "./reader.js";
import { expiryOf, int64, recordOf, type Terms, uint64 } from "./records.js";
import type { Load, Loads } from "./reentry.js";

/** It gives undefined for "not found". With the bytes and text codecs, so does null. */
export type Loader<T> = (key: string, load: Load) => Loaded<T> | PromiseLike<Loaded<T>>;
/** It gives the values of the keys that exist. A key that it leaves out is "not found". */
export type BatchLoader<T> = (
  keys: string[],
  batch: BatchLoad,
) => ByKey<Loaded<T>> | PromiseLike<ByKey<Loaded<T>>>;
type Loaded<T> = T | undefined | (T extends Buffer | string ? null : never);

/** A batch loader's second argument. */
export interface BatchLoad {
  /** The caller's signal, if it gave one. */
  readonly signal: AbortSignal | undefined;
  /** The terms on which one key's value is cached, which the loader may change. */
  of(key: string): Load;
}

export interface SetOptions extends CallOptions, Terms {
  /** A miss's `asOf`. The value is stored only if its key and tags have not changed since. */
  asOf?: bigint;
  /** With `asOf`: the caller may have changed the source, so a refusal invalidates the key. */
  fromWriter?: boolean;
  /** The value is the truth itself, as a session is, and no earlier invalidation refuses it. */
  authoritative?: boolean;
  /** No jitter, early refresh or stale reply. */
  exactTtl?: boolean;
}

export interface SetManyOptions extends Omit<SetOptions, "version"> {}
export interface AddOptions extends CallOptions, Pick<Terms, "tags" | "ttlMs"> {}
export interface TouchOptions extends CallOptions, Pick<Terms, "ttlMs"> {}

export interface Deletion extends CallOptions {
  key: string;
}

export interface IncrementOptions extends CallOptions {
  /** Whether an absent key is created, with the value `delta`. The default is true. */
  create?: boolean;
  /** The TTL of a key that is created. One that exists keeps its time of expiry. */
  ttlMs?: number;
}

export interface SetResult {
  /** False when the value was not cached, because it may be older than a known change. */
  applied: boolean;
  /** Pass it to a read on another pod to see this change. */
  consistencyToken: string;
}

export interface Reply<T> {
  value: T | undefined;
  /** With "miss" and "loading", nobody knows yet whether the source has the key. */
  outcome: "found" | "notFound" | "miss" | "loading";
  tier: "near" | "l1" | "l2" | "origin" | undefined;
  stale: boolean;
  version: bigint;
  /** The moment of a miss, to pass to `set`. It is 0 for any other outcome. */
  asOf: bigint;
  /** For a miss: the sidecar could not ask Redis, so the key may have a value all the same. */
  unsure: boolean;
}

const OUTCOMES: Partial<Record<Outcome, Reply<unknown>["outcome"]>> = {
  [Outcome.OUTCOME_FOUND]: "found",
  [Outcome.OUTCOME_NOT_FOUND]: "notFound",
  [Outcome.OUTCOME_LOADING]: "loading",
};
const TIERS: Partial<Record<Tier, Reply<unknown>["tier"]>> = {
  [Tier.TIER_L1]: "l1",
  [Tier.TIER_L2]: "l2",
  [Tier.TIER_ORIGIN]: "origin",
};

export class Namespace<T = Buffer> {
  readonly name: string;
  readonly #context: Context;
  readonly #reader: Reader;
  readonly #codec: Codec<T>;

  /** @internal */
  constructor(context: Context, name: string, codec: Codec<T>) {
    this.name = name;
    this.#context = context;
    this.#reader = new Reader(context, name);
    this.#codec = codec;
  }

  /** The key's value, or undefined. A namespace with an origin loads it on a miss. */
  async get(key: string, options?: ReadOptions): Promise<T | undefined> {
    const copy = this.#reader.nearHit(key, options);
    if (copy) return this.#decodeShared(copy.value);
    return this.#decode(valueIn(await this.#ask(key, options)));
  }

  /** Like `get`, with the full reply. */
  async read(key: string, options?: ReadOptions): Promise<Reply<T>> {
    const copy = this.#reader.nearHit(key, options);
    if (copy) {
      const value = this.#decodeShared(copy.value);
      const outcome = copy.value ? "found" : "notFound";
      return {
        value,
        outcome,
        tier: "near",
        stale: false,
        version: copy.version,
        asOf: 0n,
        unsure: false,
      };
    }
    const reply = await this.#ask(key, options);
    const { outcome = 0, tier = 0, stale = false, version = 0n, asOf = 0n, unsure = false } = reply;
    const value = this.#decode(valueIn(reply));
    return {
      value,
      outcome: OUTCOMES[outcome] ?? "miss",
      tier: TIERS[tier],
      stale,
      version,
      asOf,
      unsure,
    };
  }

  /** The keys that were found. If any key fails, a PartialResultError has the rest. */
  async getMany(keys: Names, options?: ReadOptions): Promise<Map<string, T>> {
    const wanted = distinct(keys);
    const copies = wanted.map((key) => this.#reader.nearHit(key, options));
    const missing = wanted.filter((_, index) => !copies[index]);
    const asking = { consistencyToken: options?.consistencyToken };
    const patience = () => this.#context.patience(options);
    const replies = await this.#context.counted(this.#reader.askMany(missing, asking, patience));
    const found = new Map<string, T>();
    const failures = new Map<string, PannierError>();
    for (const [index, key] of wanted.entries()) {
      const reply = replies.get(key);
      try {
        if (reply?.outcome === Outcome.OUTCOME_FAILED) throw errorOf(reply.failure);
        const value = reply
          ? this.#decode(valueIn(reply))
          : this.#decodeShared(copies[index]?.value);
        if (value !== undefined) found.set(key, value);
      } catch (error) {
        failures.set(key, error as PannierError);
      }
    }
    this.#context.countFailure([...failures.values()].find(({ status }) => status !== undefined));
    return wholeOf(found, failures);
  }

  /** The key's value. On a miss, `loader` runs once across the fleet. */
  async getOrLoad(key: string, loader: Loader<T>, options?: LoadOptions): Promise<T | undefined> {
    const copy = this.#reader.nearHit(key, options);
    try {
      if (copy) return this.#decodeShared(copy.value);
    } catch {
      // The loader replaces a value that does not decode.
    }
    if (typeof loader !== "function") throw new TypeError("a loader is a function");
    const loadOne = async (loads: Loads) =>
      new Map([[key, await loader(key, loads.get(key) as Load)]]);
    const { found, failures } = await this.#load([checkName(key)], [copy], loadOne, options);
    if (failures.size) throw failures.get(key);
    return found.get(key);
  }

  /**
   * The keys that were found. `loader` gets those that nobody has cached or is loading, in one or
   * more calls. If any key fails, a PartialResultError has the rest.
   */
  async getOrLoadMany(
    keys: Names,
    loader: BatchLoader<T>,
    options?: LoadOptions,
  ): Promise<Map<string, T>> {
    if (typeof loader !== "function") throw new TypeError("a loader is a function");
    const wanted = distinct(keys);
    const copies = wanted.map((key) => this.#reader.nearHit(key, options));
    const loadMany = async (loads: Loads) => {
      const batch = { signal: options?.signal, of: (key: string) => loadOf(loads, key) };
      return mapOf("a batch loader's result", await loader([...loads.keys()], batch));
    };
    const { found, failures } = await this.#load(wanted, copies, loadMany, options);
    const inOrder = wanted.filter((key) => found.has(key));
    return wholeOf(new Map(inOrder.map((key) => [key, found.get(key) as T])), failures);
  }

  /** The present moment, for a later `set`. It is 0 while the near cache has no stamp file. */
  moment(): bigint {
    return this.#context.near.moment();
  }

  /** Writes a key, as the namespace's write mode says. */
  async set(key: string, value: T, options: SetOptions = {}): Promise<SetResult> {
    return setResultOf(
      await set(this.#context, this.#setOf(key, this.#encode(value), options), options),
    );
  }

  /** Writes many keys in one call. If any key fails, a PartialResultError has the rest. */
  async setMany(values: ByKey<T>, options: SetManyOptions = {}): Promise<Map<string, SetResult>> {
    // They are sent after an await, and by then the caller may have changed a Buffer.
    const sets = [...mapOf("the values", values)].map(([key, value]) =>
      this.#setOf(key, this.#unshared(this.#encode(value)), options),
    );
    const replies = await setMany(this.#context, sets, options);
    const results = new Map<string, SetResult>();
    const failures = new Map<string, PannierError>();
    for (const [index, { key }] of sets.entries()) {
      const reply = replies[index] ?? new PannierError("the sidecar's reply leaves out this key");
      if (reply instanceof PannierError) failures.set(key, reply);
      else results.set(key, setResultOf(reply));
    }
    return wholeOf(results, failures);
  }

  /**
   * Removes keys, tags or everything from every pod. If it resolves, all of it was recorded.
   *
   * If it rejects for want of a sidecar or Redis, the process keeps it and sends it later,
   * unless the error says that it was not kept.
   */
  invalidate(keys: Names, options?: Omit<InvalidateOptions, "keys">): Promise<Receipt>;
  invalidate(options: InvalidateOptions): Promise<Receipt>;
  async invalidate(what: Names | InvalidateOptions, options?: InvalidateOptions): Promise<Receipt> {
    const isOptions = typeof what === "object" && what !== null && !(Symbol.iterator in what);
    return invalidate(this.#context, this.name, {
      ...options,
      ...(isOptions ? what : { keys: what }),
    });
  }

  // The next four are for a namespace with no origin, and are atomic across the fleet. None is ever
  // repeated: after an UnavailableError or a deadline, it was carried out once or not at all.

  /** Stores the value only if the key is absent, and says whether it did. */
  async add(key: string, value: T, options: AddOptions = {}): Promise<boolean> {
    const request = { namespace: this.name, key, record: recordOf(this.#encode(value), options) };
    return (await changeOnce(this.#context, methods.add, request, options)).added ?? false;
  }

  /**
   * Adds to a counter, which is stored as decimal text, and gives its new value. That is a bigint
   * if `delta` is one, and undefined for an absent key with `create: false`.
   */
  increment(
    key: string,
    delta?: number,
    options?: IncrementOptions & { create?: true },
  ): Promise<number>;
  increment(
    key: string,
    delta: bigint,
    options?: IncrementOptions & { create?: true },
  ): Promise<bigint>;
  increment(key: string, delta: number, options: IncrementOptions): Promise<number | undefined>;
  increment(key: string, delta: bigint, options: IncrementOptions): Promise<bigint | undefined>;
  async increment(
    key: string,
    delta: number | bigint = 1,
    options: IncrementOptions = {},
  ): Promise<number | bigint | undefined> {
    const { create = true, ttlMs } = options;
    const request = {
      namespace: this.name,
      key,
      delta: int64("delta", delta),
      create,
      ...expiryOf(ttlMs),
    };
    const { existed, value = 0n } = await changeOnce(
      this.#context,
      methods.increment,
      request,
      options,
    );
    if (!(existed || create)) return undefined;
    if (typeof delta === "bigint") return value;
    if (Number.isSafeInteger(Number(value))) return Number(value);
    throw new RangeError("the counter was changed, but a number cannot hold it: pass a bigint");
  }

  /** Makes the key expire `ttlMs` from now, and says whether it had a value. */
  async touch(key: string, options: TouchOptions = {}): Promise<boolean> {
    if (typeof options !== "object") throw new TypeError("touch takes its TTL as { ttlMs }");
    const request = { namespace: this.name, key, ...expiryOf(options.ttlMs) };
    return (await changeOnce(this.#context, methods.touch, request, options)).existed ?? false;
  }

  /** Removes the key, and says whether it had a value. Unlike `invalidate`, it is never kept. */
  async delete(deletion: Deletion): Promise<boolean> {
    if (typeof deletion !== "object" || deletion === null) {
      throw new TypeError(
        "delete takes { key }, and one that fails is not sent again. " +
          "After a change to your data, call invalidate(key) instead",
      );
    }
    const request = { namespace: this.name, key: deletion.key };
    return (await changeOnce(this.#context, methods.delete, request, deletion)).existed ?? false;
  }

  /** Loads keys from the origin ahead of their traffic, within ten minutes by default. */
  async prewarm(keys: Names, options: PrewarmOptions = {}): Promise<Progress> {
    return this.#context.counted(prewarm(this.#context, this.name, distinct(keys), options));
  }

  #ask(key: string, options: ReadOptions | undefined): Promise<GetResponse> {
    const asking = options && { consistencyToken: options.consistencyToken };
    return this.#context.counted(this.#reader.ask(key, asking, this.#context.patience(options)));
  }

  async #load(
    keys: string[],
    copies: (Copy | undefined)[],
    loader: (loads: Loads) => Promise<Map<string, Loaded<T>>>,
    options: LoadOptions | undefined,
  ): Promise<Loading<T>> {
    const loadBytes = async (loads: Loads): Promise<Values> => {
      const loaded = await loader(loads);
      return new Map([...loads.keys()].map((key) => [key, this.#encodeLoaded(loaded.get(key))]));
    };
    const loading = new Loading(
      this.#reader,
      loadBytes,
      (data) => this.#decodeShared(data),
      options,
    );
    await loading.run(keys, copies);
    return loading;
  }

  #setOf(key: string, value: Uint8Array, options: SetOptions) {
    const { asOf = 0n, fromWriter, authoritative, exactTtl } = options;
    const record = { ...recordOf(value, options), exactTtl };
    return {
      namespace: this.name,
      key,
      record,
      asOf: uint64("asOf", asOf),
      fromWriter,
      authoritative,
    };
  }

  #encodeLoaded(value: Loaded<T>): Uint8Array | undefined {
    const hasNoNull = this.#codec === (bytes as unknown) || this.#codec === (text as unknown);
    const isNotFound = value === undefined || (value === null && hasNoNull);
    return isNotFound ? undefined : this.#encode(value as T);
  }

  #encode(value: T): Uint8Array {
    try {
      return bytes.encode(this.#codec.encode(value) as Buffer);
    } catch (error) {
      throw codecError(`the codec of ${this.name} refuses a write`, error);
    }
  }

  /** Takes bytes that other callers also get, which a caller must not be able to change. */
  #decodeShared(data: Uint8Array | undefined): T | undefined {
    return this.#decode(data && this.#unshared(data));
  }

  /** A copy, unless the codec surely leaves the caller no way to change these bytes. */
  #unshared(data: Uint8Array): Uint8Array {
    if (onlyReads(this.#codec)) return data;
    const own = Buffer.allocUnsafe(data.length);
    own.set(data);
    return own;
  }

  #decode(data: Uint8Array | undefined): T | undefined {
    if (!data) return undefined;
    try {
      return this.#codec.decode(data instanceof Buffer ? data : Buffer.from(data));
    } catch (error) {
      throw codecError(`a value in ${this.name} does not decode`, error);
    }
  }
}

function wholeOf<T>(found: Map<string, T>, failures: Map<string, PannierError>): Map<string, T> {
  if (failures.size) throw new PartialResultError(found, failures);
  return found;
}

function setResultOf({ applied = false, consistencyToken = "" }: SetResponse): SetResult {
  return { applied, consistencyToken };
}

function loadOf(loads: Loads, key: string): Load {
  const load = loads.get(key);
  if (load) return load;
  throw new RangeError(`the loader was not given the key ${inspect(key)}`);
}

/** Another library's message may quote the value, so it stays out of ours. */
function codecError(what: string, cause: unknown): CodecError {
  if (cause instanceof CodecError) return new CodecError(`${what}: ${cause.message}`);
  return new CodecError(what, { cause });
}
