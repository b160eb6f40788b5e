/**
 * The invalidations that a process still owes its sidecar, bounded in bytes. It does no I/O.
 *
 * An invalidation is *unsent* until a sidecar answers it. If the answer is UNAVAILABLE it is *held*:
 * that sidecar has applied it and is retrying Redis, so reads may go on, but a kill would lose it.
 * Any reconnect may have reached a new sidecar, so it makes the held ones unsent again.
 *
 * A caller's invalidation ends originals too, so nothing can stand in for it. What a failed Set
 * leaves is *copies only*, and `all` for copies stands in for any number of those. The two sorts
 * have their own entries and their own room, so neither weakens the other or crowds it out.
 */

import { warn } from "./errors.js";
import type { InvalidateRequest } from "./generated/pannier/v1/cache.js";
import { type Limits, split } from "./limits.js";

// For each sort: about 15,000 short keys.
const MAX_BYTES = 4 << 20;
// An entry's object and its places in two tables.
const OVERHEAD_BYTES = 220;

/** A name that is invalidated again gets a new entry, which an earlier send cannot settle. */
export interface Entry {
  readonly namespace: string;
  readonly kind: "key" | "tag" | "all";
  readonly name: string;
  readonly copiesOnly?: boolean;
  /** For a key: no lower version may be cached. A new entry takes over a higher one. */
  minVersion?: bigint;
}

export class Backlog {
  reconnects = 0;
  /** How many entries have been given up. */
  lost = 0;
  readonly #entries = new Map<string, Entry>();
  readonly #held = new Set<Entry>();
  /** The namespaces that have found no room since the backlog was last empty. */
  readonly #warnedOf = new Set<string>();
  readonly #bytes = { callers: 0, copiesOnly: 0 };

  get size(): number {
    return this.#entries.size;
  }

  get unsent(): number {
    return this.#entries.size - this.#held.size;
  }

  /** Takes entries of one namespace, and returns whether all of them found room. */
  add(entries: Entry[]): boolean {
    const lostBefore = this.lost;
    for (const entry of entries) {
      if (this.#hasRoom(entry)) this.#put(entry);
      else this.lost++;
      if (this.#bytes.copiesOnly > MAX_BYTES) this.#tradeCopies();
    }
    if (this.lost === lostBefore) return true;
    const { namespace } = entries[0] as Entry;
    this.#put(allCopiesOf(namespace));
    if (!this.#warnedOf.has(namespace)) warn(notKept(namespace));
    this.#warnedOf.add(namespace);
    return false;
  }

  /** The entries to send, in one list for each namespace and sort. */
  due(withHeld: boolean): Entry[][] {
    const lists = new Map<string, Entry[]>();
    for (const entry of this.#entries.values()) {
      if (!withHeld && this.#held.has(entry)) continue;
      const list = `${sortOf(entry)} ${entry.namespace}`;
      if (!lists.get(list)?.push(entry)) lists.set(list, [entry]);
    }
    return [...lists.values()];
  }

  /** The kept entry that names the same thing. */
  find(entry: Entry): Entry | undefined {
    return this.size ? this.#entries.get(idOf(entry)) : undefined;
  }

  settle(entries: Entry[]): void {
    for (const entry of entries) if (this.#has(entry)) this.#remove(entry);
    if (this.size === 0) this.#warnedOf.clear();
  }

  /** Gives up entries of one namespace that a sidecar has refused. */
  lose(entries: Entry[], cause: string): void {
    if (!entries[0]) return;
    this.lost += entries.length;
    this.settle(entries);
    warn(
      `${describe(entries.length, entries[0].namespace)} lost, since the sidecar refused: ${cause}`,
    );
  }

  /** Takes the count of reconnects from before the entries were sent. */
  hold(entries: Entry[], reconnects: number): void {
    if (reconnects !== this.reconnects) return;
    for (const entry of entries) if (this.#has(entry)) this.#held.add(entry);
  }

  noteReconnect(): void {
    this.reconnects++;
    this.#held.clear();
  }

  #has(entry: Entry): boolean {
    return this.#entries.get(idOf(entry)) === entry;
  }

  #hasRoom(entry: Entry): boolean {
    if (entry.copiesOnly || entry.kind === "all" || this.#entries.has(idOf(entry))) return true;
    return this.#bytes.callers + weightOf(entry) <= MAX_BYTES;
  }

  #put(entry: Entry): void {
    const earlier = this.#entries.get(idOf(entry));
    if (earlier) this.#remove(earlier);
    if ((earlier?.minVersion ?? 0n) > (entry.minVersion ?? 0n))
      entry.minVersion = earlier?.minVersion;
    this.#entries.set(idOf(entry), entry);
    this.#bytes[sortOf(entry)] += weightOf(entry);
  }

  #remove(entry: Entry): void {
    this.#entries.delete(idOf(entry));
    this.#held.delete(entry);
    this.#bytes[sortOf(entry)] -= weightOf(entry);
  }

  /** Trades the fullest namespace's copies-only keys for all of its copies. */
  #tradeCopies(): void {
    const weigh = (entries: Entry[]) => entries.reduce((sum, entry) => sum + weightOf(entry), 0);
    const fullest = this.due(true)
      .filter(([first]) => first?.copiesOnly)
      .reduce((a, b) => (weigh(a) >= weigh(b) ? a : b));
    this.#put(allCopiesOf((fullest[0] as Entry).namespace));
    this.settle(fullest);
  }
}

export function splitEntries(entries: Entry[], limits: Limits): Entry[][] {
  return split(
    entries,
    limits,
    ({ name, minVersion }) => Buffer.byteLength(name) * (minVersion ? 2 : 1),
  );
}

/** Takes entries of one namespace and sort. */
export function requestOf(entries: Entry[]): InvalidateRequest {
  const names = (kind: Entry["kind"]) => entries.filter((e) => e.kind === kind).map((e) => e.name);
  const { namespace, copiesOnly } = entries[0] as Entry;
  const all = names("all").length > 0;
  const minVersions = new Map<string, bigint>();
  for (const { name, minVersion } of entries) if (minVersion) minVersions.set(name, minVersion);
  return { namespace, keys: names("key"), tags: names("tag"), all, copiesOnly, minVersions };
}

/** Begins a sentence about some of a namespace's invalidations. */
export function describe(count: number, namespace: string): string {
  const where = `in ${JSON.stringify(namespace)}`;
  return count === 1 ? `an invalidation ${where} is` : `${count} invalidations ${where} are`;
}

export function notKept(namespace: string): string {
  return (
    `${describe(1, namespace)} lost: it was not kept, since too many are waiting. ` +
    "The namespace's copies will be dropped instead, but an original that it named may stay"
  );
}

function allCopiesOf(namespace: string): Entry {
  return { namespace, kind: "all", name: "", copiesOnly: true };
}

function sortOf({ copiesOnly }: Entry): "callers" | "copiesOnly" {
  return copiesOnly ? "copiesOnly" : "callers";
}

function idOf(entry: Entry): string {
  return JSON.stringify([entry.namespace, sortOf(entry), entry.kind, entry.name]);
}

function weightOf({ name }: Entry): number {
  return name.length * 2 + OVERHEAD_BYTES;
}
