/** Checks keys and tags, and splits lists of them to fit a sidecar's limits. */

import { InvalidRequestError } from "./errors.js";

// Each name in a request also has a tag, a length and perhaps a version, hits or a lease.
const BYTES_PER_NAME = 32;
// For a request's namespace, token and flags.
const ENVELOPE_BYTES = 512;

export interface Limits {
  readonly maxMessageBytes: number;
  readonly maxKeysPerCall: number;
  /** By namespace. */
  readonly maxValueBytes: ReadonlyMap<string, bigint>;
}

/** One string is one name, never its letters. */
export type Names = string | Iterable<string>;

/** Something for each key: a Map, a list of pairs, or a plain object. */
export type ByKey<T> = Iterable<readonly [string, T]> | Readonly<Record<string, T>>;

export function checkName(name: string): string {
  if (typeof name !== "string") {
    throw new TypeError(`keys, tags and namespaces are strings, not of type ${typeof name}`);
  }
  // UTF-8 would turn every lone surrogate into U+FFFD, and so make one name of several.
  if (!name.isWellFormed()) throw new InvalidRequestError("a key or tag has a lone surrogate");
  return name;
}

export function distinct(names: Names = []): string[] {
  const isList = typeof names === "object" && Symbol.iterator in names;
  return [...new Set(isList ? names : [names])].map(checkName);
}

export function mapOf<T>(what: string, byKey: ByKey<T>): Map<string, T> {
  const refusal = () => new TypeError(`${what} must be a Map, a list of pairs or a plain object`);
  if (typeof byKey !== "object" || byKey === null) throw refusal();
  const map = new Map<string, T>();
  for (const pair of Symbol.iterator in byKey ? byKey : Object.entries(byKey)) {
    if (!Array.isArray(pair) || pair.length !== 2) throw refusal();
    map.set(checkName(pair[0]), pair[1]);
  }
  return map;
}

export function fits(bytes: number, limits: Limits): boolean {
  return bytes <= limits.maxMessageBytes - ENVELOPE_BYTES;
}

/** An item that is too large for any request is left alone in one. */
export function split<T>(items: Iterable<T>, limits: Limits, bytesOf: (item: T) => number): T[][] {
  const parts: T[][] = [];
  let part: T[] | undefined;
  let used = 0;
  for (const item of items) {
    const bytes = bytesOf(item) + BYTES_PER_NAME;
    if (!part || part.length >= limits.maxKeysPerCall || !fits(used + bytes, limits)) {
      part = [];
      used = 0;
      parts.push(part);
    }
    part.push(item);
    used += bytes;
  }
  return parts;
}
