/**
 * Cache-aside: the caller that is given a key's lease loads it, and the others wait.
 *
 * The first request never waits for a load, so its short timeout tells a sidecar that is away from
 * a load that is slow. A value that does not decode is named to the sidecar, which makes it a miss.
 */

import { inspect } from "node:util";
import { crc32 } from "node:zlib";
import { methods } from "./connection.js";
import type { Context } from "./context.js";
import {
  type CodecError,
  DeadlineExceededError,
  errorOf,
  InvalidRequestError,
  isAway,
  PannierError,
  Status,
  warn,
} from "./errors.js";
import {
  type FillRequest,
  type GetResponse,
  Outcome,
  WhenLoading,
} from "./generated/pannier/v1/cache.js";
import { distinct, fits, split } from "./limits.js";
import type { Values } from "./local-loads.js";
import type { Copy } from "./near.js";
import { isAnswer, type Reader, type ReadOptions, type Replies, valueIn } from "./reader.js";
import { bytesOfWrite, recordOf, type Terms } from "./records.js";
import { type Load, type Loads, outerLoads, runLoader } from "./reentry.js";
import { countTooLarge, isTooLarge, reportOf } from "./too-large.js";
import { clearInterval, type Patience, patienceOf, setInterval, within } from "./waiting.js";

// One renewal may be lost before the lease runs out.
const RENEWALS_PER_LEASE = 3;
// How often a key is asked for again after a value that does not decode. Then it loads uncached.
const DECODE_ROUNDS = 3;
const GAVE_UP = { failure: { code: Status.unknown, message: "the loader gave its lease back" } };

export interface LoadOptions extends ReadOptions, Pick<Terms, "tags" | "ttlMs"> {}

/** The values of one key that did not decode. */
interface Undecodable {
  readonly error: CodecError;
  readonly checksums: number[];
  wasInvalidated?: boolean;
}

/** One call of `getOrLoad` or `getOrLoadMany`. Each key ends up found, failed, or in neither. */
export class Loading<T> {
  readonly found = new Map<string, T>();
  readonly failures = new Map<string, PannierError>();
  readonly #context: Context;
  readonly #namespace: string;
  readonly #tags: string[];
  readonly #undecodable = new Map<string, Undecodable>();
  #hasFailed = false;

  constructor(
    private readonly reader: Reader,
    private readonly loader: (loads: Loads) => Promise<Values>,
    private readonly decode: (value: Uint8Array | undefined) => T | undefined,
    private readonly options: LoadOptions = {},
  ) {
    this.#context = reader.context;
    this.#namespace = reader.namespace;
    this.#tags = recordOf(undefined, options).tags ?? [];
  }

  /** `copies` has what the near cache holds of each key. */
  async run(keys: string[], copies: (Copy | undefined)[]): Promise<void> {
    const missing = keys.filter((key, i) => !(copies[i] && this.#take(key, copies[i].value)));
    const reentered = new Set(missing.filter((key) => outerLoads(this.#namespace, key).length));
    await this.#loadUncached([...reentered]);
    const parts = await this.#split(missing.filter((key) => !reentered.has(key)));
    for (const [index, part] of parts.entries()) {
      const left = await this.#obtain(part);
      if (left.length) return this.#fallBack([...left, ...parts.slice(index + 1).flat()]);
    }
  }

  /** Gives lists that each fit one request. Keys that need no sidecar are loaded here instead. */
  async #split(keys: string[]): Promise<string[][]> {
    if (keys.length === 0) return [];
    if (this.#context.isOff) return this.#loadShared(keys).then(() => []);
    if (keys.length === 1) return [keys];
    try {
      return split(keys, await this.#context.link.limits(this.#patience()), Buffer.byteLength);
    } catch (error) {
      this.#count(error);
      if (!isAway(error)) throw error;
      return this.#fallBack(keys).then(() => []);
    }
  }

  /** Asks, loads and waits until each key is settled. Gives the rest if the sidecar is away. */
  async #obtain(keys: string[]): Promise<string[]> {
    let whenLoading = WhenLoading.WHEN_LOADING_RETURN;
    let waiting: Patience | undefined;
    while (keys.length) {
      const named = new Set(keys.flatMap((key) => this.#undecodable.get(key)?.checksums ?? []));
      let replies: Replies;
      try {
        replies = await this.#ask(keys, [...named], whenLoading, waiting);
      } catch (error) {
        if (waiting && error instanceof DeadlineExceededError) {
          const late = new DeadlineExceededError("another caller's load outlasted loadTimeoutMs");
          return this.#fail(keys, late);
        }
        if (named.size && error instanceof InvalidRequestError) {
          keys = this.#failUndecodable(keys);
          continue;
        }
        this.#count(error);
        if (isAway(error)) return keys;
        if (error instanceof InvalidRequestError || !(error instanceof PannierError)) throw error;
        return this.#fail(keys, error);
      }
      this.#context.localLoads.forget();
      await this.#loadLeased(new Map([...replies].filter(([, { lease }]) => lease?.length)));
      const { loading, leftOut, undecodable } = this.#sort(replies);
      keys = [...loading, ...leftOut, ...(await this.#nextRound(undecodable, named))];
      if (loading.length === 0) continue;
      // The namespace's own setting comes first, since it may allow a stale value.
      whenLoading = waiting ? WhenLoading.WHEN_LOADING_WAIT : WhenLoading.WHEN_LOADING_UNSPECIFIED;
      waiting ??= this.#patienceForLoad();
    }
    return [];
  }

  #ask(
    keys: string[],
    undecodable: number[],
    whenLoading: WhenLoading,
    waiting: Patience | undefined,
  ): Promise<Replies> {
    const { consistencyToken } = this.options;
    const asking = { wantLease: true, whenLoading, consistencyToken, undecodable };
    const giveBack = (late: Replies) => void this.#fill(late, new Map());
    const ask = (patience: Patience) => this.reader.askSome(keys, asking, patience, giveBack);
    if (!waiting) return ask(this.#patience());
    return this.#context.link.probe.watch(waiting.signal, (signal) => ask({ ...waiting, signal }));
  }

  /** Settles the keys that have an answer or a failure, and sorts the rest by why they have none. */
  #sort(replies: Replies): Record<"loading" | "leftOut" | "undecodable", string[]> {
    const [loading, leftOut, undecodable]: [string[], string[], string[]] = [[], [], []];
    const hasAnyFit = [...replies.values()].some(({ failure }) => !failure?.didNotFit);
    for (const [key, reply] of replies) {
      const { lease, failure } = reply;
      if (lease?.length) continue;
      if (isAnswer(reply)) {
        if (!this.#take(key, valueIn(reply))) undecodable.push(key);
      } else if (failure?.didNotFit && hasAnyFit) leftOut.push(key);
      else if (reply.outcome !== Outcome.OUTCOME_FAILED || failure?.isStopping) loading.push(key);
      else this.#fail([key], errorOf(failure));
    }
    return { loading, leftOut, undecodable };
  }

  /** Takes keys that did not decode. Gives those worth another request, and loads the rest. */
  async #nextRound(keys: string[], named: Set<number>): Promise<string[]> {
    const [again, hopeless, ignored]: [string[], string[], string[]] = [[], [], []];
    for (const key of keys) {
      const seen = this.#undecodable.get(key) as Undecodable;
      if (seen.checksums.length > DECODE_ROUNDS) hopeless.push(key);
      else again.push(key);
      if (seen.wasInvalidated || !named.has(seen.checksums.at(-1) as number)) continue;
      seen.wasInvalidated = true;
      ignored.push(key);
    }
    if (ignored.length) {
      // A 0.2.0 sidecar serves a value that was named. If this fails, the rounds run out.
      const request = { namespace: this.#namespace, keys: ignored };
      await this.#context.link.call(methods.invalidate, request, this.#patience()).catch(() => {});
    }
    await this.#loadUncached(hopeless);
    return again;
  }

  /** Takes a value that someone else has loaded, and gives false if it does not decode. */
  #take(key: string, value: Uint8Array | undefined): boolean {
    try {
      this.#put(key, value);
      return true;
    } catch (error) {
      const seen = this.#undecodable.get(key) ?? { error: error as CodecError, checksums: [] };
      seen.checksums.push(crc32(value as Uint8Array));
      this.#undecodable.set(key, seen);
      this.#context.warnOfUndecodable(this.#namespace);
      // No stamp ends its near copy when a load replaces it.
      const copy = this.#context.near.copiesOf(this.#namespace).get(key);
      if (copy) copy.until = 0;
      return false;
    }
  }

  /** Takes this call's own values. To load one again would not make it decode. */
  #takeLoaded(values: Values): void {
    for (const [key, value] of values) {
      try {
        this.#put(key, value);
      } catch (error) {
        this.failures.set(key, error as CodecError);
      }
    }
  }

  #put(key: string, value: Uint8Array | undefined): void {
    const decoded = this.decode(value);
    if (decoded !== undefined) this.found.set(key, decoded);
  }

  /** No loader can replace an origin's value, so it is an error. Gives the other keys. */
  #failUndecodable(keys: string[]): string[] {
    for (const key of keys) {
      const seen = this.#undecodable.get(key);
      if (seen) this.failures.set(key, seen.error);
    }
    return keys.filter((key) => !this.failures.has(key));
  }

  #fail(keys: string[], error: PannierError): [] {
    this.#count(error);
    for (const key of keys) this.failures.set(key, error);
    return [];
  }

  /** Counts the call as an error, at most once. */
  #count(error: unknown): void {
    this.#hasFailed ||= this.#context.countFailure(error);
  }

  #fallBack(keys: string[]): Promise<void> {
    this.#context.counts.fallbacks += keys.length;
    return this.#loadShared(keys);
  }

  async #loadShared(keys: string[]): Promise<void> {
    const own: Values = new Map();
    const load = async (mine: string[]) => {
      const values = await this.#runLoader(this.#loadsOf(mine));
      for (const [key, value] of values) own.set(key, value);
      return values;
    };
    const { localLoads } = this.#context;
    const values = await localLoads.share(this.#namespace, keys, load, this.#patienceForLoad());
    this.#takeLoaded(own);
    // The caller that loaded a value may have had another codec.
    await this.#loadUncached(keys.filter((k) => !(own.has(k) || this.#take(k, values.get(k)))));
  }

  async #loadUncached(keys: string[]): Promise<void> {
    if (keys.length) this.#takeLoaded(await this.#runLoader(this.#loadsOf(keys)));
  }

  async #loadLeased(leased: Replies): Promise<void> {
    if (leased.size === 0) return;
    const renewing = this.#keepRenewing(leased);
    const results = new Map<string, FillRequest>();
    try {
      const loads = this.#loadsOf([...leased.keys()]);
      const values = await this.#runLoader(loads);
      for (const [key, load] of loads) results.set(key, resultOf(values.get(key), load));
      this.#takeLoaded(values);
    } catch (error) {
      const isCached = ([key, reply]: [string, GetResponse]) =>
        reply.outcome === Outcome.OUTCOME_FOUND && this.#take(key, reply.value);
      if (this.options.signal?.aborted || ![...leased].every(isCached)) throw error;
      warn(`a refresh in ${this.#namespace} failed; serving what is cached`, inspect(error));
    } finally {
      clearInterval(renewing);
      // An aborted caller does not wait for the sidecar, but the leases still go back.
      await this.#untilAborted(this.#fill(leased, results));
    }
  }

  #keepRenewing(leased: Replies): NodeJS.Timeout {
    const { link } = this.#context;
    const leases = new Map([...leased].map(([key, { lease }]) => [key, lease as Uint8Array]));
    const request = { namespace: this.#namespace, leases };
    const renew = () =>
      link.call(methods.renewLeases, request, this.#context.patience()).catch(() => {});
    // The leases of one namespace all last equally long.
    const ttlMs = Number(leased.values().next().value?.leaseTtlMs);
    return setInterval(renew, ttlMs / RENEWALS_PER_LEASE).unref();
  }

  #loadsOf(keys: string[]): Loads {
    const { signal, ttlMs } = this.options;
    return new Map(keys.map((key) => [key, { signal, tags: [...this.#tags], ttlMs }]));
  }

  #runLoader(loads: Loads): Promise<Values> {
    return runLoader(this.#namespace, loads, () => {
      this.#context.counts.loads += loads.size;
      return this.#untilAborted(this.loader(loads));
    });
  }

  /**
   * Caches what was loaded, and gives back the leases of keys with no result.
   *
   * It never fails, since the caller has its values either way.
   */
  async #fill(replies: Replies, results: Map<string, FillRequest>): Promise<void> {
    const [{ link }, namespace] = [this.#context, this.#namespace];
    const notCached = (cause = "") => warn(`a load in ${namespace} was not cached: ${cause}`);
    const leased = [...replies].filter(([, { lease }]) => lease?.length);
    if (leased.length === 0) return;
    try {
      const limits = await link.limits(this.#context.patienceWithFallback());
      const named = new Set<string | undefined>();
      const all = leased.map(([key, { lease }]): FillRequest => {
        const fill = { namespace, key, lease, ...(results.get(key) ?? GAVE_UP) };
        const fitsMessage = fits(bytesOfWrite(fill), limits);
        if (isTooLarge(fill, limits) || !fitsMessage) {
          this.#context.warnOfSize(namespace, countTooLarge(this.#context, fill, limits));
          named.add(key);
        }
        // One that fits is still sent, for the callers that wait for it.
        return fitsMessage ? fill : { lease, ...reportOf(fill) };
      });
      for (const fills of split(all, limits, bytesOfWrite)) {
        const patience = this.#context.patienceWithFallback();
        const reply = await link.call(methods.fillMany, { namespace, fills }, patience);
        const refused = reply.results?.find(
          ({ failure }, index) => failure?.code && !named.has(fills[index]?.key),
        );
        if (refused) notCached(refused.failure?.message);
      }
    } catch (error) {
      this.#count(error);
      notCached((error as Error).message);
    }
  }

  #patience(): Patience {
    return this.#context.patienceWithFallback(this.options);
  }

  #patienceForLoad(): Patience {
    return patienceOf(this.#context.settings.loadTimeoutMs, this.options.signal, true);
  }

  #untilAborted<Result>(work: Promise<Result>): Promise<Result> {
    return within(work, { deadline: Infinity, signal: this.options.signal });
  }
}

function resultOf(value: Uint8Array | undefined, load: Load): FillRequest {
  const { noStore } = load;
  if (value) return { record: { ...recordOf(value, load), noStore } };
  // With no tags nobody has said which concern the key, so any tag must end its "not found".
  const tags = distinct(load.tags);
  return tags.length || noStore ? { absent: { tags, noStore } } : { notFound: true };
}
