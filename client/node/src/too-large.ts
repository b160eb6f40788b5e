/** Values that are too large to cache. Each is counted, and its key is named here and in `top`. */

import { methods } from "./connection.js";
import type { Context } from "./context.js";
import { LimitExceededError, type PannierError, Status } from "./errors.js";
import type { AddRequest, FillRequest } from "./generated/pannier/v1/cache.js";
import type { Limits } from "./limits.js";
import { bytesOfWrite } from "./records.js";

const FAILURE = { code: Status.resourceExhausted, message: "the value is too large" };

/** A Set, an Add or a Fill. */
type Write = Pick<AddRequest, "namespace" | "key" | "record">;

export function isTooLarge(write: Write, limits: Limits): boolean {
  return sizeOf(write) > limitOf(write, limits);
}

/** Counts one, and gives an error that names it. */
export function countTooLarge(context: Context, write: Write, limits: Limits): LimitExceededError {
  context.counts.tooLarge++;
  context.link.renewLimits();
  return new LimitExceededError(
    `the value of ${JSON.stringify(write.key)} in ${write.namespace} is too large: ` +
      `it has ${sizeOf(write)} bytes, and max_value_bytes is ${limitOf(write, limits)}`,
  );
}

/** Tells the sidecar of a value that it never sees. */
export function reportOf(write: Write): FillRequest {
  const { namespace, key } = write;
  return { namespace, key, failure: FAILURE, valueBytes: BigInt(sizeOf(write)) };
}

/** The error for a write that has failed. If that was for its size, it names the key. */
export async function explain<Failure>(
  context: Context,
  write: Write,
  error: Failure,
): Promise<Failure | PannierError> {
  if (!(error instanceof LimitExceededError)) return error;
  const patience = context.patienceWithFallback();
  const limits = await context.link.limits(patience).catch(() => undefined);
  if (!(limits && isTooLarge(write, limits))) return error;
  if (bytesOfWrite(write) > limits.maxMessageBytes) {
    // It was refused unread.
    await context.link.call(methods.fill, reportOf(write), patience).catch(() => {});
  }
  return Object.assign(countTooLarge(context, write, limits), { status: error.status });
}

function sizeOf({ record }: Write): number {
  return record?.value?.length ?? 0;
}

function limitOf({ namespace = "" }: Write, limits: Limits): number {
  return Number(limits.maxValueBytes.get(namespace) ?? limits.maxMessageBytes);
}
