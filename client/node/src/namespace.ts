/** The calls that an application makes, with values going through a codec. */

import { change, type InvalidateOptions, invalidate, type Receipt } from "./changes.js";
import { bytes, type Codec, onlyReads, text } from "./codecs.js";
import { methods } from "./connection.js";
import type { CallOptions, Context } from "./context.js";
import { CodecError, errorOf, type PannierError, PartialResultError } from "./errors.js";
import { type GetResponse, Outcome, Tier } from "./generated/pannier/v1/cache.js";
import { distinct, type Names } from "./limits.js";
import { Loading, type LoadOptions } from "./loading.js";
import { type PrewarmOptions, type Progress, prewarm } from "./prewarm.js";
import { Reader, type ReadOptions, valueIn } from "./reader.js";
import { recordOf, type Terms, uint64 } from "./records.js";
import type { Load } from "./reentry.js";

/** It gives undefined for "not found". With the bytes and text codecs, so does null. */
export type Loader<T> = (key: string, load: Load) => Loaded<T> | PromiseLike<Loaded<T>>;
type Loaded<T> = T | undefined | (T extends Buffer | string ? null : never);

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
    const replies = await this.#reader.askMany(missing, options);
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
    if (failures.size) throw new PartialResultError(found, failures);
    return found;
  }

  /** The key's value. On a miss, `loader` runs once across the fleet. */
  async getOrLoad(key: string, loader: Loader<T>, options?: LoadOptions): Promise<T | undefined> {
    const copy = this.#reader.nearHit(key, options);
    if (copy) return this.#decodeShared(copy.value);
    if (typeof loader !== "function") throw new TypeError("a loader is a function");
    const loadBytes = async (load: Load) => {
      const value = await loader(key, load);
      const hasNoNull = this.#codec === (bytes as unknown) || this.#codec === (text as unknown);
      return value === undefined || (value === null && hasNoNull)
        ? undefined
        : this.#encode(value as T);
    };
    return this.#decodeShared(await new Loading(this.#reader, key, loadBytes, options).result());
  }

  /** The present moment, for a later `set`. It is 0 while the near cache has no stamp file. */
  moment(): bigint {
    return this.#context.near.moment();
  }

  /** Writes a key, as the namespace's write mode says. */
  async set(key: string, value: T, options: SetOptions = {}): Promise<SetResult> {
    const { asOf = 0n, fromWriter, authoritative, exactTtl } = options;
    const record = { ...recordOf(this.#encode(value), options), exactTtl };
    const request = {
      namespace: this.name,
      key,
      record,
      asOf: uint64("asOf", asOf),
      fromWriter,
      authoritative,
    };
    const reply = await change(this.#context, methods.set, request, options);
    return { applied: reply.applied ?? false, consistencyToken: reply.consistencyToken ?? "" };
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

  /** Invalidates a key of a namespace with no origin, and says whether it had a value. */
  async delete(key: string, options?: CallOptions): Promise<boolean> {
    const request = { namespace: this.name, key };
    return (await change(this.#context, methods.delete, request, options)).existed ?? false;
  }

  /** Loads keys from the origin ahead of their traffic, within ten minutes by default. */
  async prewarm(keys: Names, options: PrewarmOptions = {}): Promise<Progress> {
    return prewarm(this.#context, this.name, distinct(keys), options);
  }

  #ask(key: string, options: ReadOptions | undefined): Promise<GetResponse> {
    const asking = options && { consistencyToken: options.consistencyToken };
    return this.#reader.ask(key, asking, this.#context.patience(options));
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
    if (!data || onlyReads(this.#codec)) return this.#decode(data);
    const own = Buffer.allocUnsafe(data.length);
    own.set(data);
    return this.#decode(own);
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

/** Another library's message may quote the value, so it stays out of ours. */
function codecError(what: string, cause: unknown): CodecError {
  if (cause instanceof CodecError) return new CodecError(`${what}: ${cause.message}`);
  return new CodecError(what, { cause });
}
