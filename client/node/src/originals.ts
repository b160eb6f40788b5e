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
import { keep, sendSets } from "./changes.js";
import { methods } from "./connection.js";
import type { Context } from "./context.js";
import { errorOf, InvalidRequestError, isAway, PannierError, UnavailableError } from "./errors.js";
import { type CacheRecord, Outcome } from "./generated/pannier/v1/cache.js";
import { Reader, type Replies } from "./reader.js";
import { countTooLarge, isTooLarge, reportOf } from "./too-large.js";
import { now, type Patience } from "./waiting.js";

// A write that comes this long after a miss is no answer to it.
const MISS_MS = 60_000;
// No key is empty, so this one stands for a clear.
const ALL = "";

type Value = Uint8Array | undefined;
/** A key that could not be read has no reply. */
type Reply = { value?: Value; missedAt?: bigint } | undefined;
/** Gives a result or a failure for each name of a write. */
type Send = (patience: Patience) => Promise<(boolean | PannierError)[]>;

interface Writing {
  /** It is a lone Set. The sidecar keeps their order, so they need not wait for each other. */
  readonly isPipelined: boolean;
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

  /** Gives false for a value that is too large, or may not have reached Redis. */
  async set(writes: { key: string; record: CacheRecord }[]): Promise<boolean[]> {
    if (writes.length === 0) return [];
    const [{ link }, namespace] = [this.#context, this.#namespace];
    const keys = writes.map(({ key }) => key);
    const missedAts = keys.map((key) => this.#takeMiss(key));
    return this.#write("set", keys, async (patience) => {
      const limits = await link.limits(patience);
      const tooLarge = writes.map((write) => isTooLarge({ namespace, ...write }, limits));
      // A value that is too large still removes the old one.
      const sets = writes.map(({ key, record }, index) =>
        tooLarge[index]
          ? { namespace, key, record: { noStore: true }, authoritative: true }
          : { namespace, key, record, authoritative: true, missedAt: missedAts[index] },
      );
      const results = await sendSets(link, sets, () => patience);
      for (const [index, each] of writes.entries()) {
        if (!tooLarge[index] || results[index] instanceof PannierError) continue;
        const write = { namespace, ...each };
        await link.call(methods.fill, reportOf(write), patience);
        this.#report("a value was not stored", countTooLarge(this.#context, write, limits));
      }
      return results.map((each, index) => (each instanceof PannierError ? each : !tooLarge[index]));
    });
  }

  /** Gives whether the key is known to have had a value. */
  async delete(key: string): Promise<boolean> {
    for (const { byKey } of this.#callersMisses()) byKey.delete(key);
    const [existed = false] = await this.#write("delete", [key], async (patience) => {
      const request = { namespace: this.#namespace, key };
      return [(await this.#context.link.call(methods.delete, request, patience)).existed ?? false];
    });
    return existed;
  }

  async clear(tag: string): Promise<void> {
    for (const { byKey } of this.#callersMisses()) {
      for (const [key, { tags }] of byKey) if (tags.includes(tag)) byKey.delete(key);
    }
    await this.#write("clear", [tag], async (patience) => {
      const request = { namespace: this.#namespace, tags: [tag] };
      await this.#context.link.call(methods.invalidate, request, patience);
      return [true];
    });
  }

  /** Waits for the writes under way, and gives what is kept a last try. */
  async finish(closesClient: boolean): Promise<void> {
    await Promise.all([...this.#writing.values()].map(({ done }) => done));
    await (closesClient ? this.#context.close() : this.#context.resender.finish());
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

  async #ask(keys: string[]): Promise<Replies> {
    const context = this.#context;
    const patience = () => context.patienceWithFallback();
    try {
      const key = keys[0] as string;
      if (keys.length === 1) return new Map([[key, await this.#reader.ask(key, {}, patience())]]);
      const replies = await this.#reader.askMany([...new Set(keys)], {}, patience);
      if ([...replies.values()].some(({ failure }) => failure)) context.counts.errors++;
      return replies;
    } catch (error) {
      context.countFailure(error);
      if (isAway(error)) context.counts.fallbacks += keys.length;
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

  /** Sends a write in its turn: after the earlier calls on each of its keys. */
  #write(write: "set" | "delete" | "clear", names: string[], send: Send): Promise<boolean[]> {
    const keys = write === "clear" ? [ALL] : names;
    const isPipelined = write === "set" && keys.length === 1;
    const lasts = keys.map((key) => this.#writing.get(key));
    const earlier: (Promise<unknown> | undefined)[] =
      write === "clear"
        ? [...this.#writing.values()].map(({ done }) => done)
        : [
            ...lasts.map((last) => (isPipelined && last?.isPipelined ? last.turn : last?.done)),
            this.#writing.get(ALL)?.done,
          ];
    for (const each of write === "clear" ? this.#reading.keys() : keys) {
      for (const { replies, removed } of this.#reading.get(each) ?? []) {
        earlier.push(replies);
        if (write !== "set") removed.add(each);
      }
    }
    const turn = Promise.allSettled(earlier).then(() => {});
    const kind = write === "clear" ? "tag" : "key";
    const entries = names.map((name): Entry => ({ namespace: this.#namespace, kind, name }));
    const sending = this.#sendOrKeep(entries, turn, send);
    const done = Promise.allSettled([...lasts.map((last) => last?.done), sending]).then(() => {
      for (const key of keys) if (this.#writing.get(key)?.done === done) this.#writing.delete(key);
    });
    for (const key of keys) this.#writing.set(key, { isPipelined, turn, done });
    return sending;
  }

  /** Rejects only if some write was refused, or its invalidation could not be kept either. */
  async #sendOrKeep(entries: Entry[], turn: Promise<void>, send: Send): Promise<boolean[]> {
    const { resender, localLoads } = this.#context;
    const patience = this.#context.patienceWithFallback();
    await turn;
    const earlier = entries.map((entry) => resender.backlog.find(entry));
    localLoads.forget();
    const results = await send(patience).catch((error: Error) => entries.map(() => error));
    const hasFailed = (index: number) => typeof results[index] !== "boolean";
    // These writes have ended the old values. A repeated invalidation would end the new ones.
    const outdated = earlier.filter(
      (entry, index) => entry && !entry.minVersion && !hasFailed(index),
    );
    resender.backlog.settle(outdated as Entry[]);

    const errors = results.filter((result) => typeof result !== "boolean");
    this.#context.countFailure(errors[0]);
    const refusal = errors.find((error) => error instanceof InvalidRequestError);
    const error = errors.find((error) => !(error instanceof InvalidRequestError));
    if (error) {
      resender.failsExit = true;
      const unsent = entries.filter(
        (_, index) => hasFailed(index) && !(results[index] instanceof InvalidRequestError),
      );
      const failure = keep(this.#context, unsent, error);
      if (failure !== error) throw failure;
      this.#report("a write failed, and an invalidation is kept in its place", error);
    }
    if (refusal) throw refusal;
    return results.map((result) => result === true);
  }
}
