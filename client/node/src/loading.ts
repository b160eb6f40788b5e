/**
 * Cache-aside: the caller that is given a key's lease loads it, and the others wait.
 *
 * The first request never waits for a load, so its short timeout tells a sidecar that is away from
 * a load that is slow.
 */

import { methods } from "./connection.js";
import { DeadlineExceededError, Status, UnreachableError, warn } from "./errors.js";
import {
  type FillRequest,
  type GetResponse,
  Outcome,
  WhenLoading,
} from "./generated/pannier/v1/cache.js";
import { distinct, fits } from "./limits.js";
import { type Reader, type ReadOptions, valueIn } from "./reader.js";
import { recordOf, type Terms } from "./records.js";
import { type Load, outerLoads, runLoader } from "./reentry.js";
import { type Patience, patienceOf, within } from "./waiting.js";

// One renewal may be lost before the lease runs out.
const RENEWALS_PER_LEASE = 3;
const GAVE_UP = { failure: { code: Status.unknown, message: "the loader gave its lease back" } };
export const TOO_LARGE = {
  failure: { code: Status.resourceExhausted, message: "the value is too large" },
};

export interface LoadOptions extends ReadOptions, Pick<Terms, "tags" | "ttlMs"> {}

type Value = Uint8Array | undefined;

/** One call of `getOrLoad` that the near cache could not answer. */
export class Loading {
  readonly #load: Load;

  constructor(
    private readonly reader: Reader,
    private readonly key: string,
    private readonly loader: (load: Load) => Promise<Value>,
    private readonly options: LoadOptions = {},
  ) {
    const { tags = [] } = recordOf(undefined, options);
    this.#load = { signal: options.signal, tags, ttlMs: options.ttlMs };
  }

  async result(): Promise<Value> {
    const { context, namespace } = this.reader;
    if (outerLoads(namespace, this.key).length) return this.#run();

    let reply = await this.#ask(WhenLoading.WHEN_LOADING_RETURN, context.patience(this.options));
    const patience = patienceOf(context.settings.loadTimeoutMs, this.options.signal);
    // The namespace's own setting comes first, since it may allow a stale value.
    let whenLoading = WhenLoading.WHEN_LOADING_UNSPECIFIED;
    while (reply && !reply.lease?.length) {
      const { outcome } = reply;
      if (outcome === Outcome.OUTCOME_FOUND || outcome === Outcome.OUTCOME_NOT_FOUND) {
        return valueIn(reply);
      }
      reply = await this.#ask(whenLoading, patience);
      whenLoading = WhenLoading.WHEN_LOADING_WAIT;
    }
    if (reply) return this.#loadLeased(reply);
    return context.localLoads.share(namespace, this.key, () => this.#run(), patience);
  }

  /** Gives undefined if the sidecar is away. */
  async #ask(whenLoading: WhenLoading, patience: Patience): Promise<GetResponse | undefined> {
    const asking = {
      wantLease: true,
      whenLoading,
      consistencyToken: this.options.consistencyToken,
    };
    const giveBack = ({ lease }: GetResponse) => lease?.length && void this.#fill(lease, GAVE_UP);
    try {
      const reply = await this.reader.ask(this.key, asking, patience, giveBack);
      this.reader.context.localLoads.forget();
      return reply;
    } catch (error) {
      if (error instanceof UnreachableError) return undefined;
      if (!(error instanceof DeadlineExceededError)) throw error;
      if (whenLoading === WhenLoading.WHEN_LOADING_RETURN) return undefined;
      throw new DeadlineExceededError("another caller's load outlasted loadTimeoutMs");
    }
  }

  async #loadLeased(reply: GetResponse): Promise<Value> {
    const { context, namespace } = this.reader;
    const lease = reply.lease as Uint8Array;
    const renewal = { namespace, leases: new Map([[this.key, lease]]) };
    const renew = () =>
      context.link.call(methods.renewLeases, renewal, context.patience()).catch(() => {});
    const renewing = setInterval(renew, Number(reply.leaseTtlMs) / RENEWALS_PER_LEASE).unref();
    let result: FillRequest = GAVE_UP;
    try {
      const value = await this.#run();
      result = resultOf(value, this.#load);
      return value;
    } catch (error) {
      if (reply.outcome !== Outcome.OUTCOME_FOUND || this.options.signal?.aborted) throw error;
      // A loader's own message may quote a value.
      const kind = error instanceof Error ? error.name : typeof error;
      warn(`a refresh in ${namespace} failed with ${kind}; serving what is cached`);
      return reply.value;
    } finally {
      clearInterval(renewing);
      // An aborted caller does not wait for the sidecar, but the lease still goes back.
      await this.#untilAborted(this.#fill(lease, result));
    }
  }

  #run(): Promise<Value> {
    const run = () => this.#untilAborted(this.loader(this.#load));
    return runLoader(this.reader.namespace, this.key, this.#load, run);
  }

  #untilAborted<T>(work: Promise<T>): Promise<T> {
    return within(work, { deadline: Infinity, signal: this.options.signal });
  }

  /** It never fails, since the caller has its value either way. */
  async #fill(lease: Uint8Array, result: FillRequest): Promise<void> {
    const { context, namespace } = this.reader;
    const patience = context.patience();
    try {
      const request = { namespace, key: this.key, lease };
      const size = methods.fill.requestType.encode({ ...request, ...result }).finish().length;
      if (!fits(size, await context.link.limits(patience))) {
        warn(`a load in ${namespace} was not cached: it is past limits.max_message_bytes`);
        result = TOO_LARGE;
      }
      await context.link.call(methods.fill, { ...request, ...result }, patience);
    } catch (error) {
      warn(`a load in ${namespace} was not cached: ${(error as Error).message}`);
    }
  }
}

function resultOf(value: Value, load: Load): FillRequest {
  const { noStore } = load;
  if (value) return { record: { ...recordOf(value, load), noStore } };
  // With no tags nobody has said which concern the key, so any tag must end its "not found".
  const tags = distinct(load.tags);
  return tags.length || noStore ? { absent: { tags, noStore } } : { notFound: true };
}
