/**
 * A store for Keyv, and so for cache-manager.
 *
 * A `set` that follows its caller's read is made as of that read, so a slow query cannot bring a
 * deleted value back. Any other `set` is the truth itself, and always applies.
 *
 * Keyv does not say whether the caller of a `set` has only read the source or has changed it. So
 * when the sidecar refuses one, the store does what is safe for both, by what the key holds now:
 *
 *   The key holds          After a miss                 After a hit
 *   nothing                leave it                     invalidate
 *   another miss's fill    invalidate, if it differs    invalidate: the key was deleted meanwhile
 *   any other write        leave it                     overwrite: the last writer wins
 *
 * Those invalidations come of doubt, so they end only copies.
 */

import { EventEmitter } from "node:events";
import { Client, type ClientOptions } from "./client.js";
import { text } from "./codecs.js";
import { LimitExceededError, PannierError } from "./errors.js";
import type { Namespace, SetOptions } from "./namespace.js";
import { type PastRead, PastReads } from "./past-reads.js";
import { now } from "./waiting.js";

// The moment of a read that failed. Whatever was loaded after it may have missed a change.
const BEFORE_EVERYTHING = 1n;
// A `set` that comes this long after a read is more likely a write than that read's load.
const LONGEST_LOAD_MS = 60_000;
// The version of a value that was set after a miss. Any other has none.
const FILL = 1n;
const MAX_CONTESTED_KEYS = 10_000;
// Two loads of one value differ in this part of Keyv's envelope.
const EXPIRY = /,"expires":[\d.]+}$/;
// Invalidating it changes nothing, and gives a consistency token.
const UNUSED_KEY = "\0pannier:keyv";

type Write = (options: SetOptions) => Promise<boolean>;

export interface KeyvPannierOptions extends ClientOptions {
  /** A client to share. With none, the store makes its own from the other options. */
  client?: Client;
  address?: string;
  /** A namespace with no origin, from the sidecar's settings. The default is "default". */
  namespace?: string;
}

export class KeyvPannier extends EventEmitter {
  /** Keyv's own namespace, which Keyv sets. Its keys share a tag, and `clear` invalidates that. */
  namespace: string | undefined;
  // biome-ignore lint/suspicious/noExplicitAny: Keyv's interface has it so.
  readonly opts: any = {};
  readonly #ownClient: Client | undefined;
  readonly #values: Namespace<string>;
  readonly #reads = new PastReads();
  /** When each key's fill was refused. */
  readonly #contested = new Map<string, number>();

  constructor(addressOrOptions: string | KeyvPannierOptions = {}) {
    super();
    const options: KeyvPannierOptions =
      typeof addressOrOptions === "string" ? { address: addressOrOptions } : addressOrOptions;
    const client = options.client ?? new Client(options.address, options);
    this.#ownClient = options.client ? undefined : client;
    this.#values = client.namespace(options.namespace ?? "default", text);
  }

  async get<Value = string>(name: string): Promise<Value | undefined> {
    const key = this.#keyOf(name);
    const read = newRead();
    this.#reads.note(new Map([[key, read]]));
    return this.#read(key, read);
  }

  /** A key that fails is a miss, as it is for Keyv's `get`. */
  async getMany<Value = string>(names: string[]): Promise<(Value | undefined)[]> {
    const keys = names.map((name) => this.#keyOf(name));
    const reads = new Map(keys.map((key) => [key, newRead()]));
    this.#reads.note(reads);
    const read = (key: string) => this.#read<Value>(key, reads.get(key) as PastRead);
    return Promise.all(keys.map((key) => read(key).catch(() => undefined)));
  }

  /** Gives false if the value was not stored. With no `ttl`, there is no expiry. */
  async set(name: string, value: string, ttl?: number): Promise<boolean> {
    const key = this.#keyOf(name);
    const ttlMs = typeof ttl === "number" && ttl !== 0 ? Math.max(ttl, 1) : Infinity;
    const write: Write = async (options) => {
      const terms = { tags: this.#tag, ttlMs, exactTtl: true, ...options };
      return (await this.#values.set(key, value, terms)).applied;
    };
    const read = this.#reads.take(key);
    const isRecent = read && now() - read.at <= LONGEST_LOAD_MS;
    try {
      if (!read || (read.isHit && !isRecent)) return await write({ authoritative: true });
      const { asOf, isHit, sets } = read;
      if (!isRecent || asOf === BEFORE_EVERYTHING) return await write({ asOf, fromWriter: true });
      if (await write({ asOf, version: isHit ? 0n : FILL })) return true;
      // The code around a `wrap` has set the key since, and its value is the newer one.
      if (sets > 1) return false;
      if (isHit) return await this.#overwrite(key, write);
      await this.#doubtFill(key, value);
      return false;
    } catch (error) {
      // The source may have changed all the same, so an old copy must go.
      if (error instanceof LimitExceededError) await this.#values.invalidateCopy(key);
      throw error;
    }
  }

  async delete(name: string): Promise<boolean> {
    const key = this.#keyOf(name);
    this.#reads.note(new Map([[key, undefined]]));
    return this.#values.delete(key);
  }

  async clear(): Promise<void> {
    this.#reads.note(undefined);
    await this.#values.invalidate({ tags: this.#tag });
  }

  async disconnect(): Promise<void> {
    await this.#ownClient?.close();
  }

  get #tag(): string {
    return `keyv:${this.namespace ?? ""}`;
  }

  /** With `useKeyPrefix: false`, Keyv leaves it to the store to keep its namespaces apart. */
  #keyOf(name: string): string {
    const prefix = this.namespace ? `${this.namespace}:` : "";
    return prefix && !String(name).startsWith(prefix) ? prefix + name : name;
  }

  async #read<Value>(key: string, read: PastRead): Promise<Value | undefined> {
    try {
      const { value, asOf } = await this.#values.read(key);
      read.isHit = value !== undefined;
      read.asOf = read.isHit ? this.#values.moment() : asOf;
      return value as Value | undefined;
    } catch (error) {
      read.asOf = BEFORE_EVERYTHING;
      throw error;
    }
  }

  /** Follows a refused `set` after a hit. */
  async #overwrite(key: string, write: Write): Promise<boolean> {
    try {
      // This pod may be yet to hear of the change. Any later change's token makes a read wait.
      const { consistencyToken } = await this.#values.invalidate(UNUSED_KEY);
      const { value, version } = await this.#values.read(key, { consistencyToken });
      if (value !== undefined && version !== FILL) return await write({ authoritative: true });
    } catch (error) {
      if (!(error instanceof PannierError)) throw error;
    }
    await this.#values.invalidateCopy(key);
    return false;
  }

  /** Follows a refused `set` after a miss. Nobody knows which of two fills is the newer. */
  async #doubtFill(key: string, refused: string): Promise<void> {
    const refusedAt = this.#contested.get(key) ?? -Infinity;
    // Loads whose values always differ would otherwise invalidate each other for ever.
    if (now() - refusedAt <= LONGEST_LOAD_MS) return;
    if (this.#contested.size >= MAX_CONTESTED_KEYS) this.#contested.clear();
    this.#contested.set(key, now());
    const { value = "", version } = await this.#values.read(key);
    if (version === FILL && value.replace(EXPIRY, "}") !== refused.replace(EXPIRY, "}")) {
      await this.#values.invalidateCopy(key);
    }
  }
}

function newRead(): PastRead {
  return { at: now(), asOf: 0n, isHit: false, sets: 0, spentFrom: Infinity };
}

export default KeyvPannier;
