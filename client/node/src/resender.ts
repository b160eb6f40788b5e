/**
 * Keeps the invalidations that did not get through, and sends them when the sidecar is back.
 *
 * All the clients of one sidecar in a process share one Resender. Whoever is about to read waits
 * for it. It also sends by itself, on a connection that it has only while something is kept.
 */

import { Backlog, describe, type Entry, requestOf, splitEntries } from "./backlog.js";
import { methods } from "./connection.js";
import { InvalidRequestError, isUnrecorded, Status } from "./errors.js";
import { fits, type Limits } from "./limits.js";
import { Link } from "./link.js";
import type { Target } from "./target.js";
import { backgroundPatience, now, patienceOf, sleep, within } from "./waiting.js";

// How often it looks for the sidecar.
const POLL_MS = 50;
// How often it repeats what a sidecar could not record. Each repeat makes that sidecar load again.
const REPEAT_MS = 2000;
// How long `close`, and the end of the process, wait for the sidecar.
const LAST_TRY_MS = 2000;
const TIMEOUT_MS = 5000;

export class Resender {
  readonly backlog = new Backlog();
  /** Grows whenever something is kept. No stamp tells of that, so it ends near copies itself. */
  epoch = 0;
  /** Something is kept whose caller got no error, so only the exit status can tell of its loss. */
  failsExit = false;
  readonly #address: string;
  readonly #link: Link;
  #sending: Promise<void> | undefined;
  #isPolling = false;
  #epochAtLastExit = 0;

  constructor(target: Target) {
    this.#address = target.address;
    const onConnect = () => this.backlog.noteReconnect();
    this.#link = new Link(target, { timeoutMs: TIMEOUT_MS, connectWaitMs: 0, onConnect });
  }

  get hasUnsent(): boolean {
    return this.backlog.unsent > 0;
  }

  /** Returns whether all of them found room. */
  keep(entries: Entry[]): boolean {
    const foundRoom = this.backlog.add(entries);
    this.epoch++;
    if (!this.#isPolling) void this.#poll();
    return foundRoom;
  }

  /** Callers share one send. If each sent the same, each would revoke the others' loads. */
  send(withHeld = false): Promise<void> {
    this.#sending ??= this.#sendDue(withHeld).finally(() => {
      this.#sending = undefined;
    });
    return this.#sending;
  }

  /** Gives what is kept a last try, as a client closes. */
  async finish(): Promise<void> {
    await this.#lastTry();
    // A signal may end the process next, and then no "exit" handler runs.
    this.#warnOfUnsent(`lost if the process ends before ${this.#address} is back`);
  }

  /** Keeps the process alive until all is sent, or for a short while. */
  async #lastTry(): Promise<void> {
    const patience = patienceOf(LAST_TRY_MS);
    while (this.hasUnsent && now() < patience.deadline) {
      await within(this.send(), patience).catch(() => sleep(POLL_MS));
    }
  }

  /** Prints at once, since a process warning would come too late. */
  #warnOfUnsent(fate: string): void {
    const counts = new Map<string, number>();
    for (const { namespace } of this.backlog.due(false).flat()) {
      counts.set(namespace, (counts.get(namespace) ?? 0) + 1);
    }
    for (const [namespace, count] of counts) {
      console.warn(`PannierWarning: ${describe(count, namespace)} ${fate}`);
    }
  }

  async #poll(): Promise<void> {
    this.#isPolling = true;
    process.on("beforeExit", this.#beforeExit).on("exit", this.#atExit);
    for (let repeatAt = now() + REPEAT_MS; this.backlog.size; ) {
      await sleep(POLL_MS, undefined, { ref: false });
      const withHeld = now() >= repeatAt;
      if (withHeld || this.hasUnsent) await this.send(withHeld).catch(() => {});
      if (withHeld) repeatAt = now() + REPEAT_MS;
    }
    process.off("beforeExit", this.#beforeExit).off("exit", this.#atExit);
    this.#isPolling = this.failsExit = false;
    this.#link.close();
  }

  async #sendDue(withHeld: boolean): Promise<void> {
    const limits = await this.#link.limits(backgroundPatience(TIMEOUT_MS));
    for (const entries of this.backlog.due(withHeld)) {
      for (const part of splitEntries(entries, limits)) await this.#sendPart(part, limits);
    }
  }

  async #sendPart(entries: Entry[], limits: Limits): Promise<void> {
    const { reconnects } = this.backlog;
    try {
      checkSize(entries, limits);
      const request = { ...requestOf(entries), skipInvalid: true };
      const reply = await this.#link.call(
        methods.invalidate,
        request,
        backgroundPatience(TIMEOUT_MS),
      );
      const skipped = new Set(reply.skipped);
      const refused = entries.filter(({ kind, name }) => kind !== "all" && skipped.has(name));
      this.backlog.lose(refused, "a key or tag is empty, or past limits.max_key_bytes");
      this.backlog.settle(entries);
    } catch (error) {
      if (isUnrecorded(error)) return this.backlog.hold(entries, reconnects);
      if (!(error instanceof InvalidRequestError)) throw error;
      if (error.status === Status.unauthenticated) throw error;
      if (entries.length === 1 || error.status !== Status.invalidArgument) {
        return this.backlog.lose(entries, error.message);
      }
      // A 0.2.0 sidecar refuses the whole request for one bad name.
      for (const entry of entries) await this.#sendPart([entry], limits);
    }
  }

  // Node emits this again after each last try, which must not start another.
  readonly #beforeExit = (): void => {
    if (this.#epochAtLastExit !== this.epoch) void this.#lastTry();
    this.#epochAtLastExit = this.epoch;
  };

  readonly #atExit = (code: number): void => {
    this.#warnOfUnsent(`lost, since the process exits while ${this.#address} is away`);
    if (this.hasUnsent && this.failsExit) process.exitCode = code || 1;
  };
}

/** The sidecar would call this a limit, which may pass. But no retry can ever send such a name. */
export function checkSize(entries: Entry[], limits: Limits): void {
  if (!entries.every(({ name }) => fits(Buffer.byteLength(name), limits))) {
    throw new InvalidRequestError("a key or tag is past limits.max_message_bytes");
  }
}
