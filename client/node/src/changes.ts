/** The calls that change a namespace. One that may not have got through is kept: see resender.ts. */

import { type Entry, notKept, requestOf, splitEntries } from "./backlog.js";
import { methods } from "./connection.js";
import type { CallOptions, Context } from "./context.js";
import {
  errorOf,
  InvalidRequestError,
  isUnrecorded,
  LimitExceededError,
  PannierError,
  Status,
  withNote,
} from "./errors.js";
import type { InvalidateResponse, SetRequest, SetResponse } from "./generated/pannier/v1/cache.js";
import type { Method } from "./grpc.js";
import { type ByKey, checkName, distinct, mapOf, type Names, split } from "./limits.js";
import type { Link } from "./link.js";
import { bytesOfWrite, uint64 } from "./records.js";
import { checkSize } from "./resender.js";
import { explain } from "./too-large.js";
import type { Patience } from "./waiting.js";

// These refuse a Set whatever its key, so they are the failure of a whole batch.
const REFUSES_ALL = new Set<number>([
  Status.notFound,
  Status.permissionDenied,
  Status.unauthenticated,
]);

export interface InvalidateOptions extends CallOptions {
  keys?: Names;
  tags?: Names;
  /** Every key of the namespace. */
  all?: boolean;
  /** Resolve only when no pod can still serve the old values. */
  waitForFleet?: boolean;
  /** For any of the keys: never cache a version below this, even if a lagging source returns one. */
  minVersions?: ByKey<bigint | number>;
}

/** The lists are filled only with `waitForFleet`. */
export interface Receipt {
  /** Pass it to a read on another pod to see this change. */
  consistencyToken: string;
  confirmed: string[];
  trustExpired: string[];
  unconfirmedRegions: string[];
}

export async function invalidate(
  context: Context,
  namespace: string,
  options: InvalidateOptions,
): Promise<Receipt> {
  if (options.keys === undefined && options.tags === undefined && !options.all) {
    throw new InvalidRequestError("nothing to invalidate: give keys, tags or all");
  }
  const keys = distinct(options.keys);
  const versions = mapOf("minVersions", options.minVersions ?? []);
  if (keys.filter((key) => versions.has(key)).length < versions.size) {
    throw new InvalidRequestError("minVersions names a key that is not in keys");
  }
  const entries: Entry[] = [
    ...keys.map((name) => {
      const minVersion = uint64("each of minVersions", versions.get(name) ?? 0n);
      return { namespace, kind: "key" as const, name, minVersion };
    }),
    ...distinct(options.tags).map((name) => ({ namespace, kind: "tag" as const, name })),
    ...(options.all ? [{ namespace, kind: "all" as const, name: "" }] : []),
  ];
  // An empty list of changed keys is no mistake.
  if (entries.length === 0) return receiptOf({});
  return sendOrKeep(context, entries, options);
}

async function sendOrKeep(
  context: Context,
  entries: Entry[],
  options: InvalidateOptions,
): Promise<Receipt> {
  const { link, resender, localLoads } = context;
  const patience = context.patience(options);
  localLoads.forget();
  let { reconnects } = resender.backlog;
  try {
    const limits = await link.limits(patience);
    checkSize(entries, limits);
    reconnects = resender.backlog.reconnects;
    const parts = splitEntries(entries, limits);
    let reply: InvalidateResponse = {};
    let unrecorded: unknown;
    for (const part of parts) {
      // The log is applied in order, so confirming the last part confirms them all.
      const waitForFleet = options.waitForFleet && part === parts.at(-1);
      const request = { ...requestOf(part), waitForFleet };
      try {
        reply = await link.call(
          methods.invalidate,
          request,
          part === parts[0] ? patience : context.patience(options),
        );
      } catch (error) {
        // Without Redis each part still holds on this pod and is retried, so all are sent.
        if (!isUnrecorded(error)) throw error;
        unrecorded = error;
      }
    }
    if (unrecorded) throw unrecorded;
    return receiptOf(reply);
  } catch (error) {
    context.countFailure(error);
    if (error instanceof InvalidRequestError) throw error;
    const failure = keep(context, entries, error);
    if (isUnrecorded(error)) resender.backlog.hold(entries, reconnects);
    throw failure;
  }
}

/** Sends a call that changes one key atomically. It is never repeated, and nothing is kept. */
export function changeOnce<Request extends { key?: string }, Response>(
  context: Context,
  method: Method<Request, Response>,
  request: NoInfer<Request> & { key: string },
  options: CallOptions | undefined,
): Promise<Response> {
  checkName(request.key);
  context.localLoads.forget();
  return context
    .counted(context.link.call(method, request, context.patience(options)))
    .catch(async (error) => {
      throw await explain(context, request, error);
    });
}

export async function set(
  context: Context,
  request: SetRequest & { key: string },
  options: CallOptions,
): Promise<SetResponse> {
  const setting = changeOnce(context, methods.set, request, options);
  try {
    return await setting;
  } catch (error) {
    throw keepCopies(context, [request], error);
  }
}

/** Gives each Set's reply, or its own failure. */
export async function setMany(
  context: Context,
  sets: SetRequest[],
  options: CallOptions,
): Promise<(SetResponse | PannierError)[]> {
  if (sets.length === 0) return [];
  // A wrong timeout is refused here, where nothing is kept for it.
  context.patience(options);
  context.localLoads.forget();
  const sending = sendSets(context.link, sets, () => context.patience(options));
  const results = await context.counted(sending).catch((error) => {
    throw keepCopies(context, sets, error);
  });
  context.countFailure(results.find((result) => result instanceof PannierError));
  for (const [index, result] of results.entries()) {
    if (!(result instanceof PannierError)) continue;
    const failed = sets[index] as SetRequest;
    const error = keepCopies(context, [failed], result) as PannierError;
    results[index] = await explain(context, failed, error);
  }
  return results;
}

/** Sends Sets of one namespace in as few calls as fit, and gives each one's reply or failure. */
export async function sendSets(
  link: Link,
  sets: SetRequest[],
  patience: () => Patience,
): Promise<(SetResponse | PannierError)[]> {
  const sendOne = (request: SetRequest) =>
    link.call(methods.set, request, patience()).catch((error) => {
      const status = error instanceof PannierError ? error.status : undefined;
      if (status === undefined || REFUSES_ALL.has(status)) throw error;
      return error as PannierError;
    });
  const sendPart = async (part: SetRequest[]) => {
    // A Set that is too large for any message is alone, and its failure is its own.
    if (part.length === 1) return Promise.all(part.map(sendOne));
    try {
      const request = { namespace: part[0]?.namespace, sets: part };
      const { results = [] } = await link.call(methods.setMany, request, patience());
      return results.map((result) => (result.failure ? errorOf(result.failure) : result));
    } catch (error) {
      // A 0.2.0 sidecar has no SetMany.
      if (!(error instanceof PannierError && error.status === Status.unimplemented)) throw error;
      return Promise.all(part.map(sendOne));
    }
  };
  const results = [];
  for (const part of split(sets, await link.limits(patience()), bytesOfWrite)) {
    results.push(await sendPart(part));
  }
  return results.flat();
}

/**
 * Follows Sets that failed, and returns the error for the caller.
 *
 * Unless a writer's Set was refused, its key may hold an old copy. An original stays, whether it is
 * the old one or the new one. A reader has changed nothing, so its Set needs no making up for.
 */
function keepCopies(context: Context, sets: SetRequest[], error: unknown): unknown {
  if (error instanceof InvalidRequestError || error instanceof LimitExceededError) return error;
  const entries = sets
    .filter(({ asOf, fromWriter }) => fromWriter || !asOf)
    .map(
      ({ namespace = "", key = "" }): Entry => ({
        namespace,
        kind: "key",
        name: key,
        copiesOnly: true,
      }),
    );
  return entries.length ? keep(context, entries, error) : error;
}

/** Returns the error for the caller, which says so if some entry was not kept. */
export function keep({ resender, localLoads }: Context, entries: Entry[], error: unknown): unknown {
  const foundRoom = resender.keep(entries);
  localLoads.forget();
  return foundRoom ? error : withNote(error, notKept((entries[0] as Entry).namespace));
}

function receiptOf(reply: InvalidateResponse): Receipt {
  const {
    consistencyToken = "",
    confirmed = [],
    trustExpired = [],
    unconfirmedRegions = [],
  } = reply;
  return { consistencyToken, confirmed, trustExpired, unconfirmedRegions };
}
