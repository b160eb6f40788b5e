/** The parts that one client's namespaces share. */

import { methods } from "./connection.js";
import { isAway, PannierError, warn } from "./errors.js";
import { Link } from "./link.js";
import { LocalLoads } from "./local-loads.js";
import { NearCache } from "./near.js";
import { OffLink } from "./off.js";
import { Resender } from "./resender.js";
import type { Target } from "./target.js";
import { now, type Patience, patienceOf } from "./waiting.js";

// A count of hits is not worth a long wait.
const REPORT_MS = 250;
const WARN_OF_SIZE_EVERY_MS = 10_000;

export interface CallOptions {
  /** Replaces the client's `timeoutMs` for this call. */
  timeoutMs?: number;
  /** Aborting it rejects the call with the signal's reason. */
  signal?: AbortSignal;
}

export interface Settings {
  /** Each request's deadline. The default is 5,000. */
  timeoutMs: number;
  /** How long `getOrLoad` waits for another caller's load. The default is 60,000. */
  loadTimeoutMs: number;
  /** How long calls wait for a sidecar that is starting. The default is 2,000. */
  connectWaitMs: number;
  /** The near cache's bound; 0 turns it off. The default is 32 MiB. */
  nearCacheBytes: number;
}

/** What a client has done. All but the last two only grow. */
export interface Stats {
  /** Keys that the near cache answered. */
  nearHits: number;
  /** Keys that the sidecar answered, with a value or "not found". */
  sidecarHits: number;
  /** Keys for which a loader ran. */
  loads: number;
  /** Keys that were loaded, or taken for misses, because the sidecar was away. */
  fallbacks: number;
  /** Calls that the sidecar failed or did not answer, whether or not they fell back. */
  errors: number;
  /** Values that were not cached because they are past `max_value_bytes`. */
  tooLarge: number;
  /** The whole process's keys and tags that were given up: refused by the sidecar, or not kept. */
  lostInvalidations: number;
  /** The whole process's keys and tags that now wait to be sent. */
  keptInvalidations: number;
  /** Whether the sidecar was there when it was last needed, and is not frozen. */
  connected: boolean;
}

/** What all the clients of one sidecar share, so that each sees the others' failed changes. */
const bySidecar = new Map<string, [Resender, LocalLoads]>();

export class Context {
  readonly resender: Resender;
  readonly localLoads: LocalLoads;
  readonly near: NearCache;
  readonly link: Link;
  readonly isOff: boolean;
  readonly counts = { nearHits: 0, sidecarHits: 0, loads: 0, fallbacks: 0, errors: 0, tooLarge: 0 };
  /** The namespaces whose values have been seen not to decode. */
  readonly #warnedOf = new Set<string>();
  readonly #warnOfSizeAt = new Map<string, number>();

  constructor(
    target: Target,
    readonly settings: Settings,
  ) {
    const shared = bySidecar.get(target.identity) ?? [new Resender(target), new LocalLoads()];
    bySidecar.set(target.identity, shared);
    [this.resender, this.localLoads] = shared;
    this.isOff = target.isOff;
    this.near = new NearCache(settings.nearCacheBytes, this.resender);
    this.link = new (target.isOff ? OffLink : Link)(target, {
      ...settings,
      owed: this.resender,
      onConnect: ({ stampFile }) => {
        this.resender.backlog.noteReconnect();
        this.near.attach(stampFile);
      },
    });
  }

  patience(options?: CallOptions): Patience {
    return patienceOf(options?.timeoutMs ?? this.settings.timeoutMs, options?.signal);
  }

  /** For a call that can do without the sidecar. */
  patienceWithFallback(options?: CallOptions): Patience {
    return patienceOf(options?.timeoutMs ?? this.settings.timeoutMs, options?.signal, true);
  }

  stats(): Stats {
    const { lost, size } = this.resender.backlog;
    const connected = this.link.isSidecarThere;
    return { ...this.counts, lostInvalidations: lost, keptInvalidations: size, connected };
  }

  /** Counts a call's error if the sidecar gave it or did not answer, and says whether it did. */
  countFailure(error: unknown): boolean {
    const isSidecars =
      isAway(error) || (error instanceof PannierError && error.status !== undefined);
    if (isSidecars) this.counts.errors++;
    return isSidecars;
  }

  /** Waits for the whole of a caller's call, and counts it if it fails. */
  async counted<T>(call: Promise<T>): Promise<T> {
    try {
      return await call;
    } catch (error) {
      this.countFailure(error);
      throw error;
    }
  }

  warnOfUndecodable(namespace: string): void {
    if (this.#warnedOf.has(namespace)) return;
    this.#warnedOf.add(namespace);
    warn(
      `a value in ${namespace} does not decode; where there is a loader, such a value is a miss`,
    );
  }

  warnOfSize(namespace: string, error: Error): void {
    if (now() < (this.#warnOfSizeAt.get(namespace) ?? -Infinity)) return;
    this.#warnOfSizeAt.set(namespace, now() + WARN_OF_SIZE_EVERY_MS);
    warn(`not cached: ${error.message}`);
  }

  async close(): Promise<void> {
    await this.resender.finish();
    this.near.attach(undefined);
    for (const [namespace, copies] of this.near.namespaces) {
      const report = { namespace, wantReuse: true, otherNearHits: copies.takeDroppedHits() };
      if (!(report.otherNearHits && this.link.isOpen)) continue;
      await this.link.call(methods.getMany, report, patienceOf(REPORT_MS)).catch(() => {});
    }
    this.link.close();
    // A report may have found a new sidecar, and its stamp file.
    this.near.attach(undefined);
  }
}
