/** A loader that asks for a key which it is loading would wait for itself. It runs uncached. */

import { AsyncLocalStorage } from "node:async_hooks";
import { InvalidRequestError } from "./errors.js";

// Wrappers re-enter a key once or twice. Past this depth it is a cycle.
const MAX_DEPTH = 8;

/** A loader's second argument. The loader may change the terms on which its value is cached. */
export interface Load {
  /** The caller's signal, if it gave one. */
  readonly signal: AbortSignal | undefined;
  tags: string[];
  ttlMs?: number;
  version?: bigint | number;
  /** Answer the callers that are waiting, but cache nothing. */
  noStore?: boolean;
}

/** The keys of one call of a loader. */
export type Loads = Map<string, Load>;

interface Running {
  readonly namespace: string;
  readonly loads: Loads;
}

const storage = new AsyncLocalStorage<Running[]>();
// Work that a loader leaves behind still has it in its storage, so this says which are running.
const running = new Set<Running>();

/** The loads of this key, through any client, that the calling code is part of. */
export function outerLoads(namespace: string, key: string): Load[] {
  return enclosing().flatMap((each) => (each.namespace === namespace && each.loads.get(key)) || []);
}

export async function runLoader<T>(
  namespace: string,
  loads: Loads,
  loader: () => Promise<T>,
): Promise<T> {
  const nested = [...loads].map(([key, load]) => ({
    key,
    load,
    outer: outerLoads(namespace, key),
  }));
  const cycle = nested.find(({ outer }) => outer.length > MAX_DEPTH);
  if (cycle) {
    const name = `${JSON.stringify(cycle.key)} in ${namespace}`;
    throw new InvalidRequestError(`the loader of ${name} keeps asking for that same key`);
  }
  const mine = { namespace, loads };
  running.add(mine);
  try {
    return await storage.run([...enclosing(), mine], loader);
  } finally {
    running.delete(mine);
    // While it is enabled, Node 20 makes every promise in the process slower.
    if (running.size === 0) storage.disable();
    for (const { load, outer } of nested) for (const each of outer) addTerms(each, load);
  }
}

function enclosing(): Running[] {
  return storage.getStore()?.filter((each) => running.has(each)) ?? [];
}

/** The outermost load is the one that is cached, so it takes the inner ones' terms too. */
function addTerms(outer: Load, inner: Load): void {
  outer.tags.push(...inner.tags);
  outer.noStore ||= inner.noStore;
  if (inner.ttlMs !== undefined) outer.ttlMs = Math.min(outer.ttlMs ?? Infinity, inner.ttlMs);
}
