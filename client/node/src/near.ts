/**
 * The near cache: replies that the sidecar lets this process reuse, bounded in bytes.
 *
 * A copy is good while its time lasts and its two stamps are unchanged. The sidecar raises a stamp
 * before it acknowledges an invalidation, so a hit needs no message.
 */

import {
  type GetResponse,
  Outcome,
  type Reuse,
  type StampFile,
} from "./generated/pannier/v1/cache.js";
import { Stamps } from "./stamps.js";
import { now } from "./waiting.js";

// A copy's objects, numbers and places in two tables.
const OVERHEAD_BYTES = 600;
// One value may not push out more than this share of the others.
const LARGEST_SHARE = 4;
// An expired copy is kept this long, so that its hits reach the sidecar with the next read.
const LINGER_MS = 5000;
const MAX_HITS = 2 ** 32 - 1;

/** One namespace's copies, by key. */
export class Copies extends Map<string, Copy> {
  /** The unreported hits of copies that are gone. The namespace's next read reports them. */
  droppedHits = 0;

  takeHits(key: string): number {
    const copy = this.get(key);
    if (!copy) return 0;
    const hits = Math.min(copy.hits, MAX_HITS);
    copy.hits = 0;
    return hits;
  }

  takeDroppedHits(): bigint {
    const hits = this.droppedHits ? BigInt(this.droppedHits) : 0n;
    this.droppedHits = 0;
    return hits;
  }
}

/** What held when a request was sent. */
export interface Sent {
  readonly at: number;
  readonly epoch: number;
}

export interface Copy {
  readonly copies: Copies;
  readonly key: string;
  /** Undefined for "not found". */
  readonly value: Buffer | undefined;
  readonly version: bigint;
  readonly reuse: Required<Reuse>;
  until: number;
  readonly epoch: number;
  readonly weight: number;
  hits: number;
}

export class NearCache {
  usedBytes = 0;
  readonly #maxBytes: number;
  readonly #kept: { readonly epoch: number };
  readonly namespaces = new Map<string, Copies>();
  // Copies last about a second and are then stored anew, so the oldest is the coldest.
  readonly #byAge = new Set<Copy>();
  #stamps: Stamps | undefined;

  /** All copies end when `kept.epoch` changes. */
  constructor(maxBytes: number, kept: { readonly epoch: number }) {
    this.#maxBytes = maxBytes;
    this.#kept = kept;
  }

  get isWanted(): boolean {
    return this.#maxBytes > 0;
  }

  copiesOf(namespace: string): Copies {
    const copies = this.namespaces.get(namespace) ?? new Copies();
    this.namespaces.set(namespace, copies);
    return copies;
  }

  hit(copies: Copies, key: string): Copy | undefined {
    const copy = copies.get(key);
    const at = now();
    if (
      copy?.epoch === this.#kept.epoch &&
      at < copy.until &&
      this.#stamps?.isReadable(at) &&
      this.#stamps.holds(copy.reuse.keySlot, copy.reuse.keyStamp) &&
      this.#stamps.holds(copy.reuse.namespaceSlot, copy.reuse.namespaceStamp)
    ) {
      copy.hits++;
      return copy;
    }
    return undefined;
  }

  moment(): bigint {
    return this.#stamps?.isReadable(now()) ? this.#stamps.moment() : 0n;
  }

  sending(): Sent {
    return { at: now(), epoch: this.#kept.epoch };
  }

  keep(copies: Copies, key: string, reply: GetResponse, sent: Sent): void {
    this.#add(copies, key, reply, sent);
    for (const oldest of this.#byAge) {
      if (this.usedBytes <= this.#maxBytes && oldest.until > sent.at - LINGER_MS) break;
      this.#remove(oldest);
    }
  }

  #add(copies: Copies, key: string, reply: GetResponse, sent: Sent): void {
    const reuse = reply.reuse as Required<Reuse> | undefined;
    if (!reuse || reuse.fileId !== this.#stamps?.id || !this.#stamps.isReadable(now())) return;
    const found = reply.outcome === Outcome.OUTCOME_FOUND ? reply.value : undefined;
    const weight = (found?.length ?? 0) + key.length * 2 + OVERHEAD_BYTES;
    if (weight * LARGEST_SHARE > this.#maxBytes) return;
    // It gets memory of its own. A view would pin a whole message, or a slab of Node's pool.
    const value = found && Buffer.from(new Uint8Array(found).buffer);
    const replaced = copies.get(key);
    const hits = copies.takeHits(key);
    if (replaced) this.#remove(replaced);
    const [until, epoch, version] = [sent.at + reuse.forMs, sent.epoch, reply.version ?? 0n];
    const copy = { copies, key, value, version, reuse, until, epoch, weight, hits };
    copies.set(key, copy);
    this.#byAge.add(copy);
    this.usedBytes += weight;
  }

  /** Follows a sidecar's stamp file. With none, it holds nothing. */
  attach(file: StampFile | undefined): void {
    if (file?.id === this.#stamps?.id) return;
    for (const copy of this.#byAge) this.#remove(copy);
    this.#stamps?.close();
    this.#stamps = file && this.isWanted ? new Stamps(file) : undefined;
  }

  #remove(copy: Copy): void {
    copy.copies.delete(copy.key);
    copy.copies.droppedHits += copy.hits;
    this.#byAge.delete(copy);
    this.usedBytes -= copy.weight;
  }
}
