/** The calls that change a namespace. One that may not have got through is kept: see resender.ts. */

import { type Entry, notKept, requestOf, splitEntries } from "./backlog.js";
import { methods } from "./connection.js";
import type { CallOptions, Context } from "./context.js";
import { InvalidRequestError, isUnrecorded, LimitExceededError, withNote } from "./errors.js";
import type { InvalidateResponse } from "./generated/pannier/v1/cache.js";
import type { Method } from "./grpc.js";
import { checkName, distinct, type Names } from "./limits.js";
import { checkSize } from "./resender.js";

export interface InvalidateOptions extends CallOptions {
  keys?: Names;
  tags?: Names;
  /** Every key of the namespace. */
  all?: boolean;
  /** Resolve only when no pod can still serve the old values. */
  waitForFleet?: boolean;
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
  const entries: Entry[] = [
    ...distinct(options.keys).map((name) => ({ namespace, kind: "key" as const, name })),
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
    if (error instanceof InvalidRequestError) throw error;
    const failure = keep(context, entries, error);
    if (isUnrecorded(error)) resender.backlog.hold(entries, reconnects);
    throw failure;
  }
}

/**
 * Sends a Set or a Delete. Unless it is carried out or refused, its key may hold an old value.
 * After a Set, an original stays, whether it is the old one or the new one.
 */
export async function change<Request extends { namespace?: string; key?: string }, Response>(
  context: Context,
  method: Method<Request, Response>,
  request: NoInfer<Request> & { namespace: string; key: string },
  options: CallOptions | undefined,
): Promise<Response> {
  const name = checkName(request.key);
  const patience = context.patience(options);
  context.localLoads.forget();
  const calling = context.link.call(method, request, patience);
  try {
    return await calling;
  } catch (error) {
    const isSet = method.name === methods.set.name;
    const isRefusedSet = isSet && error instanceof LimitExceededError;
    if (error instanceof InvalidRequestError || isRefusedSet) throw error;
    const entry: Entry = { namespace: request.namespace, kind: "key", name, copiesOnly: isSet };
    throw keep(context, [entry], error);
  }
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
