/**
 * A store for Keyv 5 and 6 that stands in for @keyv/redis. originals.ts has the rule that it keeps.
 *
 * This file spells keys, tags and TTLs. It has Keyv 5's interface, which Keyv 6 takes too.
 */

import { createHash } from "node:crypto";
import { EventEmitter } from "node:events";
import { Client, type ClientOptions } from "./client.js";
import { CodecError, warn } from "./errors.js";
import { checkName } from "./limits.js";
import { Originals } from "./originals.js";
import { recordOf } from "./records.js";
import { now } from "./waiting.js";

// The default of limits.max_key_bytes. A longer key keeps its start, and ends in a hash.
const MAX_KEY_BYTES = 1024;
const KEPT_CODE_POINTS = 200;
// How many nested namespaces, such as "shop" and "shop::carts", can clear one key.
const MAX_TAGS = 8;
// Ends each value, but none that 0.2.0 stored. It is white space, so JSON stays JSON.
const MARK = /\t *\r$/;
// An outage fails every call, so each kind of warning is given once in this time.
const WARN_EVERY_MS = 60_000;

export interface KeyvPannierOptions extends ClientOptions {
  /** A client to share. With none, the store makes its own from the other options. */
  client?: Client;
  address?: string;
  /** A namespace with no origin, from the sidecar's settings. The default is "default". */
  namespace?: string;
}

/** Where a value is kept. */
interface Place {
  /** The key that @keyv/redis would use. */
  readonly redisKey: string;
  readonly key: string;
  /** Has a space for each letter of `redisKey` that `key` leaves off, so it tells two such apart. */
  readonly mark: string;
  /** Where 0.2.0 kept the value, if that is elsewhere. */
  readonly formerKey: string | undefined;
}

export class KeyvPannier extends EventEmitter {
  /** Keyv's own namespace, which Keyv sets. */
  namespace: string | undefined;
  // biome-ignore lint/suspicious/noExplicitAny: Keyv's interface has it so.
  readonly opts: any = {};
  readonly #ownsClient: boolean;
  readonly #originals: Originals;
  readonly #warnedAt = new Map<string, number>();
  #isUnderKeyv6 = false;

  constructor(addressOrOptions: string | KeyvPannierOptions = {}) {
    super();
    const options: KeyvPannierOptions =
      typeof addressOrOptions === "string" ? { address: addressOrOptions } : addressOrOptions;
    const client = options.client ?? new Client(options.address, options);
    this.#ownsClient = !options.client;
    const namespace = checkName(options.namespace ?? "default");
    this.#originals = new Originals(client.context, namespace, this.#report);
  }

  /** Only Keyv 6 asks for this, as it takes the store. With none, it passes TTLs as Keyv 5 does. */
  get capabilities(): undefined {
    this.#isUnderKeyv6 = true;
    return undefined;
  }

  async get<Value = string>(name: string): Promise<Value | undefined> {
    return (await this.getMany<Value>([name]))[0];
  }

  async getMany<Value = string>(names: string[]): Promise<(Value | undefined)[]> {
    const places = names.map((name) => this.#placeOf(name));
    const keys = places.map(({ key }) => key);
    const found = await this.#originals.get(keys, (index) => tagsOf(places[index] as Place));
    const values = places.map(({ mark }, index) => textOf(found[index], mark));
    if (!places.some(({ formerKey }, index) => formerKey && !found[index])) {
      return values as (Value | undefined)[];
    }
    const former = places.map((place, index) => values[index] ?? this.#getFormer(place));
    return (await Promise.all(former)) as (Value | undefined)[];
  }

  async has(name: string): Promise<boolean> {
    return (await this.get(name)) !== undefined;
  }

  async hasMany(names: string[]): Promise<boolean[]> {
    return (await this.getMany(names)).map((value) => value !== undefined);
  }

  /** Gives false if the value is too large, or may not have reached Redis. */
  async set(name: string, value: string | Buffer, ttl?: number): Promise<boolean> {
    return (await this.setMany([{ key: name, value, ttl }]))[0];
  }

  // biome-ignore lint/suspicious/noExplicitAny: Keyv 5 passes on a list, but declares none.
  async setMany(entries: { key: string; value: string | Buffer; ttl?: number }[]): Promise<any> {
    try {
      const writes = entries.map(({ key, value, ttl }) => {
        const place = this.#placeOf(key);
        const terms = { tags: tagsOf(place), ttlMs: millisecondsOf(ttl) };
        return { place, key: place.key, record: recordOf(bytesOf(value, place.mark), terms) };
      });
      const areStored = await this.#originals.set(writes);
      await Promise.all(writes.map(({ place }) => this.#deleteFormer(place)));
      return areStored;
    } catch (error) {
      throw this.#warn("a set failed", error as Error);
    }
  }

  async delete(name: string): Promise<boolean> {
    try {
      const place = this.#placeOf(name);
      const existed = await this.#originals.delete(place.key);
      return (await this.#deleteFormer(place)) || existed;
    } catch (error) {
      throw this.#warn("a delete failed", error as Error);
    }
  }

  /** Keyv 6 is told of each key whether it had a value, and Keyv 5 whether any had. */
  // biome-ignore lint/suspicious/noExplicitAny: it must fit both interfaces.
  async deleteMany(names: string[]): Promise<any> {
    const existed = await Promise.all(names.map((name) => this.delete(name)));
    return this.#isUnderKeyv6 ? existed : existed.includes(true);
  }

  async clear(): Promise<void> {
    try {
      await this.#originals.clear(tagOf(this.namespace ?? ""));
    } catch (error) {
      throw this.#warn("a clear failed", error as Error);
    }
  }

  async disconnect(): Promise<void> {
    await this.#originals.finish(this.#ownsClient);
  }

  #placeOf(name: string): Place {
    const { namespace } = this;
    const given = String(name);
    const redisKey = (namespace ? `${namespace}::${given}` : given).toWellFormed();
    const key = withoutRepeat(redisKey);
    const former =
      !namespace || given.startsWith(`${namespace}:`) ? given : `${namespace}:${given}`;
    const hasMoved = !this.#isUnderKeyv6 && former !== key && former.isWellFormed();
    return {
      redisKey,
      key: shorten(key),
      mark: `\t${" ".repeat(redisKey.length - key.length)}\r`,
      formerKey: hasMoved && former === shorten(former) ? former : undefined,
    };
  }

  async #getFormer({ formerKey }: Place): Promise<string | undefined> {
    if (!formerKey) return undefined;
    return textOf((await this.#originals.peek(formerKey))?.value);
  }

  /** Deletes what 0.2.0 stored. If that cannot be read, it may be there, and must not come back. */
  async #deleteFormer({ formerKey }: Place): Promise<boolean> {
    if (!formerKey) return false;
    const reply = await this.#originals.peek(formerKey);
    if (reply && textOf(reply.value) === undefined) return false;
    return this.#originals.delete(formerKey);
  }

  /** Tells of a failure that fails no call. */
  readonly #report = (what: string, error: Error): void => {
    this.#warn(what, error);
    try {
      this.emit("error", error);
    } catch {
      // Keyv 6 throws an error that nobody listens for.
    }
  };

  /** Keyv 5 and NestJS drop an error that nobody listens for, so each is a warning too. */
  #warn(what: string, error: Error): Error {
    const kind = `${what} ${error.name}`;
    if (now() - (this.#warnedAt.get(kind) ?? -Infinity) >= WARN_EVERY_MS) {
      this.#warnedAt.set(kind, now());
      warn(`Keyv: ${what}: ${error.message}`);
    }
    return error;
  }
}

/** Keyv 5 puts its namespace before a name, and @keyv/redis does so again. Once is enough. */
function withoutRepeat(redisKey: string): string {
  const end = redisKey.indexOf("::");
  const rest = redisKey.slice(end + 2);
  const isRepeat = end > 0 && rest.startsWith(redisKey.slice(0, end + 1)) && rest[end + 1] !== ":";
  return isRepeat ? rest : redisKey;
}

/** Fits a key to the sidecar, which takes no empty key either. */
function shorten(key: string): string {
  if (key && Buffer.byteLength(key) <= MAX_KEY_BYTES) return key;
  const start = [...key.slice(0, 2 * KEPT_CODE_POINTS)].slice(0, KEPT_CODE_POINTS).join("");
  return `${start}#${createHash("sha256").update(key).digest("hex")}`;
}

/** As in @keyv/redis, a namespace clears each key under `NAMESPACE::`, and none clears the rest. */
function tagsOf({ redisKey }: Place): string[] {
  const ends = [...redisKey.matchAll(/(?=::)/g)].slice(0, MAX_TAGS);
  if (ends.length === 0) return [tagOf("")];
  return ends.filter(({ index }) => index > 0).map(({ index }) => tagOf(redisKey.slice(0, index)));
}

function tagOf(namespace: string): string {
  return shorten(`keyv:${namespace}`.toWellFormed());
}

/** Keyv 5 passes on whatever it was given, and Redis takes digits too. */
function millisecondsOf(ttl: unknown): number {
  if (!ttl) return Infinity;
  const milliseconds = Number(String(ttl));
  if (milliseconds > 0) return milliseconds < 2 ** 63 ? milliseconds : Infinity;
  throw new RangeError(`a TTL is a number of milliseconds, not ${JSON.stringify(String(ttl))}`);
}

function bytesOf(value: unknown, mark: string): Uint8Array {
  if (typeof value === "string" || Buffer.isBuffer(value)) return Buffer.from(`${value}${mark}`);
  throw new CodecError("Keyv must serialize its values to strings");
}

/** A stored value, if it has the given mark or none. */
function textOf(value: Uint8Array | undefined, mark?: string): string | undefined {
  if (!value) return undefined;
  const text = Buffer.from(value.buffer, value.byteOffset, value.length).toString();
  if (mark && text.endsWith(mark)) return text.slice(0, -mark.length);
  return MARK.test(text) ? undefined : text;
}

export default KeyvPannier;
