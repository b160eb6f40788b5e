/**
 * A namespace as a stand-in for Redis: each value is an original, and each write applies at once.
 *
 * The one exception is the sidecar's to decide. A caller's miss is remembered and goes with its
 * next write of that key, which leaves the key absent if someone has deleted it in between.
 *
 * No outage fails a call. A read misses, and a write keeps an invalidation in its place.
 */

import type { Entry } from "./backlog.js";
import { addNote, callersNotes, callersRequest, followCallers, type Note } from "./callers.js";
import { keep } from "./changes.js";
import { methods } from "./connection.js";
import type { Context } from "./context.js";
import { errorOf, InvalidRequestError, LimitExceededError, UnavailableError } from "./errors.js";
import { type GetResponse, Outcome } from "./generated/pannier/v1/cache.js";
import type { Limits } from "./limits.js";
import { TOO_LARGE } from "./loading.js";
import { Reader } from "./reader.js";
import { recordOf, type Terms } from "./records.js";
import { now, type Patience } from "./waiting.js";

// A write that comes this long after a miss is no answer to it.
const MISS_MS = 60_000;
// No key is empty, so this one stands for a clear.
const ALL = "";

type Value = Uint8Array | undefined;
/** A key that could not be read has no reply. */
type Reply = { value?: Value; missedAt?: bigint } | undefined;
type Send = (patience: Patience, limits: Limits) => Promise<boolean>;

interface Writing {
  readonly isSet: boolean;
  /** Resolves when it may be sent. */
  readonly turn: Promise<void>;
  /** Resolves when it and the key's earlier writes have ended. */
  readonly done: Promise<void>;
}

interface Reading {
  readonly replies: Promise<Reply[]>;
  /** Those of its keys whose delete or clear was begun while it was under way. */
  readonly removed: Set<string>;
}

/** The keys that one read missed, until each is written or forgotten. */
class Misses implements Note {
  readonly #until = now() + MISS_MS;
  readonly #request = callersRequest();

  constructor(
    readonly owner: Originals,
    readonly byKey: Map<string, { missedAt: bigint; tags: string[] }>,
  ) {}

  get hasEnded(): boolean {
    return this.byKey.size === 0 || this.#request?.hasEnded || now() > this.#until;
  }
}

export class Originals {
  readonly #context: Context;
  readonly #namespace: string;
  readonly #reader: Reader;
  readonly #report: (what: string, error: Error) => void;
  /** Each key's last write that is under way. Later calls see it, as on one Redis connection. */
  readonly #writing = new Map<string, Writing>();
  /** Each key's reads that are under way. Later writes wait for them. */
  readonly #reading = new Map<string, Set<Reading>>();

  /** `report` hears of each failure that fails no call. */
  constructor(context: Context, namespace: string, report: (what: string, error: Error) => void) {
    this.#context = context;
    this.#namespace = namespace;
    this.#reader = new Reader(context, namespace);
    this.#report = report;
    followCallers();
  }

  /** Reads keys, and remembers the misses. `tagsOf` gives the tags that a key would have. */
  async get(keys: string[], tagsOf: (index: number) => string[]): Promise<Value[]> {
    const removed = new Set<string>();
    const replies = await this.#read(keys, removed);
    // Such a removal may be the caller's own, and precedes its load. So the miss counts from then.
    const again = [...removed];
    const later = again.length ? await this.#read(again) : [];
    const laterByKey = new Map(again.map((key, index) => [key, later[index]]));
    const misses: Misses["byKey"] = new Map();
    const found = keys.map((key, index) => {
      const reply = replies[index];
      if (reply) this.#takeMiss(key);
      const missedAt = reply?.missedAt && (laterByKey.get(key) ?? reply).missedAt;
      if (missedAt) misses.set(key, { missedAt, tags: tagsOf(index) });
      return reply?.value;
    });
    if (misses.size) addNote(new Misses(this, misses));
    return found;
  }

  /** Reads a key that the caller did not ask for, so its miss is not remembered. */
  async peek(key: string): Promise<Reply> {
    return (await this.#read([key]))[0];
  }

  /** Gives false if the value is too large, or may not have reached Redis. */
  async set(key: string, value: Uint8Array, terms: Terms): Promise<boolean> {
    const { link } = this.#context;
    const where = { namespace: this.#namespace, key };
    const record = recordOf(value, terms);
    const missedAt = this.#takeMiss(key);
    return this.#write("set", key, async (patience, limits) => {
      const most = limits.maxValueBytes.get(this.#namespace) ?? Infinity;
      if (value.length <= most) {
        await link.call(methods.set, { ...where, record, authoritative: true, missedAt }, patience);
        return true;
      }
      const removal = { ...where, record: { noStore: true }, authoritative: true };
      await link.call(methods.set, removal, patience);
      await link.call(methods.fill, { ...where, ...TOO_LARGE }, patience);
      const cause = `it has ${value.length} bytes, and max_value_bytes is ${most}`;
      this.#report("a value was not stored", new LimitExceededError(cause));
      return false;
    });
  }

  /** Gives whether the key is known to have had a value. */
  async delete(key: string): Promise<boolean> {
    for (const { byKey } of this.#callersMisses()) byKey.delete(key);
    return this.#write("delete", key, async (patience) => {
      const request = { namespace: this.#namespace, key };
      return (await this.#context.link.call(methods.delete, request, patience)).existed ?? false;
    });
  }

  async clear(tag: string): Promise<void> {
    for (const { byKey } of this.#callersMisses()) {
      for (const [key, { tags }] of byKey) if (tags.includes(tag)) byKey.delete(key);
    }
    await this.#write("clear", tag, async (patience) => {
      const request = { namespace: this.#namespace, tags: [tag] };
      await this.#context.link.call(methods.invalidate, request, patience);
      return true;
    });
  }

  /** Waits for the writes under way, and gives what is kept a last try. */
  async finish(closesClient: boolean): Promise<void> {
    await Promise.all([...this.#writing.values()].map(({ done }) => done));
    await (closesClient ? this.#context.close() : this.#context.resender.lastTry());
    // A signal may end the process next, and then no "exit" handler runs.
    this.#context.resender.warnOfUnsent("disconnecting");
  }

  /** Reads keys, and holds back their later writes until it has ended. */
  async #read(keys: string[], removed = new Set<string>()): Promise<Reply[]> {
    const reading = { replies: this.#readInTurn(keys), removed };
    for (const key of keys) {
      this.#reading.set(key, (this.#reading.get(key) ?? new Set()).add(reading));
    }
    try {
      return await reading.replies;
    } finally {
      for (const key of keys) {
        const readings = this.#reading.get(key);
        readings?.delete(reading);
        if (!readings?.size) this.#reading.delete(key);
      }
    }
  }

  async #readInTurn(keys: string[]): Promise<Reply[]> {
    if (this.#writing.size) {
      await Promise.all([ALL, ...keys].map((key) => this.#writing.get(key)?.done));
    }
    const copies = keys.map((key) => this.#reader.nearHit(key, undefined));
    const missing = keys.filter((_, index) => !copies[index]);
    if (missing.length === 0) return copies;
    const replies = await this.#ask(missing);
    return keys.map((key, index) => {
      const reply = replies.get(key);
      if (!reply) return copies[index];
      if (reply.outcome === Outcome.OUTCOME_FOUND) return reply;
      if (reply.outcome === Outcome.OUTCOME_FAILED) return this.#failRead(errorOf(reply.failure));
      if (reply.unsure) return this.#failRead(new UnavailableError("Redis could not be asked"));
      return { missedAt: reply.missedAt };
    });
  }

  async #ask(keys: string[]): Promise<Map<string, GetResponse>> {
    try {
      if (keys.length > 1) return await this.#reader.askMany([...new Set(keys)], undefined);
      const key = keys[0] as string;
      return new Map([[key, await this.#reader.ask(key, undefined, this.#context.patience())]]);
    } catch (error) {
      this.#failRead(error as Error);
      return new Map();
    }
  }

  #failRead(error: Error): undefined {
    this.#report("a read failed, and counts as a miss", error);
  }

  /** Forgets the caller's miss of a key, and gives its moment. */
  #takeMiss(key: string): bigint | undefined {
    let missedAt: bigint | undefined;
    for (let notes = callersNotes(); notes; notes = notes.older) {
      const misses = notes.note as Misses;
      const miss = misses.owner === this && misses.byKey.get(key);
      if (!miss) continue;
      if (!misses.hasEnded) missedAt ??= miss.missedAt;
      misses.byKey.delete(key);
    }
    return missedAt;
  }

  /** The caller's misses in this namespace, through any store: its own delete ends them all. */
  *#callersMisses(): Iterable<Misses> {
    for (let notes = callersNotes(); notes; notes = notes.older) {
      const misses = notes.note as Misses;
      // All the clients of one sidecar share a resender.
      const isSameSidecar = misses.owner.#context.resender === this.#context.resender;
      if (isSameSidecar && misses.owner.#namespace === this.#namespace) yield misses;
    }
  }

  /** Sends a write in its turn. The sidecar keeps the order of Sets, so those go together. */
  #write(write: "set" | "delete" | "clear", name: string, send: Send): Promise<boolean> {
    const key = write === "clear" ? ALL : name;
    const last = this.#writing.get(key);
    const earlier: (Promise<unknown> | undefined)[] =
      write === "clear"
        ? [...this.#writing.values()].map(({ done }) => done)
        : [write === "set" && last?.isSet ? last.turn : last?.done, this.#writing.get(ALL)?.done];
    for (const each of write === "clear" ? this.#reading.keys() : [key]) {
      for (const { replies, removed } of this.#reading.get(each) ?? []) {
        earlier.push(replies);
        if (write !== "set") removed.add(each);
      }
    }
    const turn = Promise.allSettled(earlier).then(() => {});
    const kind = write === "clear" ? "tag" : "key";
    const sending = this.#sendOrKeep({ namespace: this.#namespace, kind, name }, turn, send);
    const done = Promise.allSettled([last?.done, sending]).then(() => {
      if (this.#writing.get(key)?.done === done) this.#writing.delete(key);
    });
    this.#writing.set(key, { isSet: write === "set", turn, done });
    return sending;
  }

  /** Rejects only if the write was refused, or its invalidation could not be kept either. */
  async #sendOrKeep(entry: Entry, turn: Promise<void>, send: Send): Promise<boolean> {
    const { link, resender, localLoads } = this.#context;
    const patience = this.#context.patience();
    await turn;
    const earlier = resender.backlog.find(entry);
    localLoads.forget();
    try {
      const result = await send(patience, await link.limits(patience));
      // This write has ended the old value. If that invalidation were repeated, it would end the new.
      if (earlier) resender.backlog.settle([earlier]);
      return result;
    } catch (error) {
      if (error instanceof InvalidRequestError) throw error;
      resender.failsExit = true;
      const failure = keep(this.#context, [entry], error);
      if (failure !== error) throw failure;
      this.#report("a write failed, and an invalidation is kept in its place", error as Error);
      return false;
    }
  }
}
