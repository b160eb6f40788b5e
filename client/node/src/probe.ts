/**
 * Tells a sidecar that is frozen from one whose origin or loader is slow.
 *
 * A timeout alone cannot tell them apart. So the sidecar is asked something that needs no load,
 * after a call was given up, and for as long as any caller waits for another's load. The pause
 * before a probe and the wait for its answer each take half of the timeout, so such a caller
 * notices a freeze within the timeout.
 */

import { DeadlineExceededError, UnreachableError } from "./errors.js";
import { backgroundPatience, msUntil, now, onAbort, sleep, within } from "./waiting.js";

const TIMEOUTS_UNTIL_FROZEN = 3;
// Between two probes of a silent sidecar. A process that is done can exit in this gap.
const GAP_MS = 50;

export class Probe {
  readonly #halfTimeoutMs: number;
  readonly #ask: () => Promise<void>;
  readonly #waiters = new Set<AbortController>();
  /** Since the last answer of any kind: the calls that timed out, and whether a probe did. */
  #timeouts = 0;
  #isSilent = false;
  #isDue = false;
  #isRunning = false;

  /** `ask` sends one probe. It may go on waiting for an answer that is overdue. */
  constructor(timeoutMs: number, ask: () => Promise<void>) {
    this.#halfTimeoutMs = timeoutMs / 2;
    this.#ask = ask;
  }

  get isSilent(): boolean {
    return this.#isSilent;
  }

  get isFrozen(): boolean {
    return this.#isSilent && this.#timeouts >= TIMEOUTS_UNTIL_FROZEN;
  }

  /** Ends all doubt, and with it the probing that no waiter needs. */
  reset(): void {
    this.#timeouts = 0;
    this.#isSilent = this.#isDue = false;
  }

  noteTimeout(): void {
    this.#timeouts++;
    this.check();
  }

  /** Probes until the sidecar answers. */
  check(): void {
    this.#isDue = true;
    void this.#run();
  }

  /** Runs a long wait. Its signal aborts with an UnreachableError if a probe goes unanswered. */
  async watch<T>(
    signal: AbortSignal | undefined,
    wait: (signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    signal?.throwIfAborted();
    const waiter = new AbortController();
    const stopListening = onAbort(signal, (reason) => waiter.abort(reason));
    this.#waiters.add(waiter);
    void this.#run();
    try {
      return await wait(waiter.signal);
    } finally {
      this.#waiters.delete(waiter);
      stopListening?.();
    }
  }

  async #run(): Promise<void> {
    if (this.#isRunning) return;
    this.#isRunning = true;
    const isWanted = () => this.#isDue || this.#waiters.size > 0;
    while (isWanted()) {
      if (!this.#isDue)
        await sleep(msUntil(now() + this.#halfTimeoutMs), undefined, { ref: false });
      if (isWanted()) await this.#probe();
      if (this.#isDue) await sleep(GAP_MS, undefined, { ref: false });
    }
    this.#isRunning = false;
  }

  async #probe(): Promise<void> {
    this.#isDue = true;
    // A sidecar that refuses the probe, or has gone, is not frozen either.
    const asking = this.#ask().then(
      () => this.reset(),
      (error) => (error instanceof DeadlineExceededError ? this.#noteSilence() : this.reset()),
    );
    await within(asking, backgroundPatience(this.#halfTimeoutMs)).catch(() => this.#noteSilence());
    await asking;
  }

  #noteSilence(): void {
    // Some other call has had an answer meanwhile, so the sidecar is only busy.
    if (!this.#isDue) return;
    this.#isSilent = true;
    const error = new UnreachableError("the sidecar is frozen");
    for (const waiter of this.#waiters) waiter.abort(error);
  }
}
