/** Deadlines and aborts. A deadline is a time on `performance.now()`'s clock. */

import perfHooks from "node:perf_hooks";
import timers from "node:timers";
import timerPromises from "node:timers/promises";
import { DeadlineExceededError } from "./errors.js";

// The sidecar lives in real time, so the client holds on to the real clock and timers. A test's
// fake ones replace the globals, `process.nextTick`, and at times these modules' exports too.
export const { setTimeout, clearTimeout, setInterval, clearInterval } = timers;
export const sleep = timerPromises.setTimeout;
const { performance } = perfHooks;

// Node fires a longer timer at once.
const MAX_TIMER_MS = 2 ** 31 - 1;

export interface Patience {
  readonly deadline: number;
  readonly signal?: AbortSignal | undefined;
  /** Nobody waits for this work, so it must not keep the process alive. */
  readonly inBackground?: boolean | undefined;
  /** The caller can do without the sidecar, so it waits less for one that has gone. */
  readonly canFallBack?: boolean | undefined;
}

export function now(): number {
  return performance.now();
}

export function patienceOf(timeoutMs: number, signal?: AbortSignal, canFallBack = false): Patience {
  const deadline = now() + Math.min(positive("timeoutMs", timeoutMs), MAX_TIMER_MS);
  return { deadline, signal, canFallBack };
}

export function backgroundPatience(timeoutMs: number): Patience {
  return { ...patienceOf(timeoutMs), inBackground: true };
}

export function positive(name: string, value: number): number {
  if (typeof value === "number" && value > 0) return value;
  throw new RangeError(`${name} must be a number above 0`);
}

/** Whole milliseconds, fit for a timer and for the API. */
export function msUntil(deadline: number): number {
  return Math.min(Math.max(Math.ceil(deadline - now()), 1), MAX_TIMER_MS);
}

export function tooLate(): DeadlineExceededError {
  return new DeadlineExceededError("the sidecar did not answer in time");
}

/** Stops waiting at the deadline or the abort. The work itself goes on. */
export function within<T>(work: Promise<T>, patience: Patience): Promise<T> {
  const { deadline, signal, inBackground } = patience;
  return new Promise((resolve, reject) => {
    const fail = (error: unknown) => {
      stop();
      reject(error);
    };
    const timer = deadline < Infinity && setTimeout(() => fail(tooLate()), msUntil(deadline));
    if (timer && inBackground) timer.unref();
    const stopListening = onAbort(signal, fail);
    const stop = () => {
      if (timer) clearTimeout(timer);
      stopListening?.();
    };
    work.then((result) => {
      stop();
      resolve(result);
    }, fail);
    if (signal?.aborted) fail(signal.reason);
  });
}

type Listener = (reason: unknown) => void;
const listeners = new WeakMap<AbortSignal, Set<Listener>>();

/** Calls share one listener on a signal, since Node warns of a leak past ten. */
export function onAbort(signal: AbortSignal | undefined, listener: Listener) {
  if (!signal) return undefined;
  const ours = listeners.get(signal) ?? new Set();
  if (!listeners.has(signal)) {
    listeners.set(signal, ours);
    signal.addEventListener("abort", notify, { once: true });
  }
  ours.add(listener);
  return () => void ours.delete(listener);
}

function notify(this: AbortSignal): void {
  for (const listener of listeners.get(this) ?? []) listener(this.reason);
}
