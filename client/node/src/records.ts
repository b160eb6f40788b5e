/** The terms on which a value is cached. */

import type { CacheRecord, FillRequest } from "./generated/pannier/v1/cache.js";
import { distinct, type Names } from "./limits.js";
import { positive } from "./waiting.js";

// A write's numbers, flags and lengths, or the text of its failure.
const OTHER_FIELDS_BYTES = 80;
const NAME_PREFIX_BYTES = 4;

export interface Terms {
  /** Invalidating any of these invalidates the value. */
  tags?: Names;
  /** Replaces the namespace's TTL. `Infinity` means no expiry. */
  ttlMs?: number;
  /** The source's own version of the value, which grows with each change. */
  version?: bigint | number;
}

export function recordOf(
  value: Uint8Array | undefined,
  { tags, ttlMs, version = 0 }: Terms,
): CacheRecord {
  return { value, tags: distinct(tags), ...expiryOf(ttlMs), version: uint64("version", version) };
}

export function expiryOf(ttlMs: number | undefined): Pick<CacheRecord, "ttlMs" | "noExpiry"> {
  if (ttlMs === undefined) return {};
  if (ttlMs === Infinity) return { noExpiry: true };
  return { ttlMs: uint64("ttlMs", Math.ceil(positive("ttlMs", ttlMs))) };
}

/** An upper bound on the size of a Set or a Fill, which costs no copy of its value. */
export function bytesOfWrite({
  namespace = "",
  key = "",
  lease,
  record,
  absent,
}: FillRequest): number {
  const names = [namespace, key, ...((record ?? absent)?.tags ?? [])];
  const bytes = (record?.value?.length ?? 0) + (lease?.length ?? 0) + OTHER_FIELDS_BYTES;
  return names.reduce((sum, name) => sum + Buffer.byteLength(name) + NAME_PREFIX_BYTES, bytes);
}

export function uint64(name: string, value: bigint | number): bigint {
  const isWhole = typeof value === "bigint" || Number.isInteger(value);
  if (isWhole && value >= 0 && value < 2n ** 64n) return BigInt(value);
  throw new RangeError(`${name} must be a whole number that fits 64 unsigned bits`);
}

export function int64(name: string, value: bigint | number): bigint {
  const isWhole = typeof value === "bigint" || Number.isSafeInteger(value);
  if (isWhole && value >= -(2n ** 63n) && value < 2n ** 63n) return BigInt(value);
  throw new RangeError(`${name} must be a whole number that fits 64 signed bits`);
}
