/** Carries many reads on one GetStream call. Reads that begin together leave in one message. */

import type { ClientHttp2Stream } from "node:http2";
import { BrokenConnection, InvalidRequestError, UnavailableError } from "./errors.js";
import {
  type GetRequest,
  type GetResponse,
  GetStreamRequest,
  GetStreamResponse,
} from "./generated/pannier/v1/cache.js";
import { callersTraceparent, frame, receive } from "./grpc.js";
import { fits, type Limits, split } from "./limits.js";
import {
  clearTimeout,
  msUntil,
  now,
  onAbort,
  type Patience,
  setTimeout,
  tooLate,
} from "./waiting.js";

// Ids stay small enough for V8 to keep them unboxed.
const ID_MASK = 2 ** 30 - 1;
// UTF-8 takes at most this many bytes for each of a string's code units.
const MAX_BYTES_PER_UNIT = 3;
const CHECKSUM_BYTES = 4;
// Often enough that a Map of pending reads is seldom alive for two minor collections under load.
const READS_PER_MAP = 256;
const SETTLED = Promise.resolve();

/** Takes an answer that came after its caller had left. */
export type OnLate = (response: GetResponse) => void;

interface Caller {
  resolve(response: GetResponse): void;
  reject(error: unknown): void;
}

interface Read {
  readonly id: number;
  readonly request: GetRequest;
  readonly deadline: number;
  readonly traceparent: string | undefined;
  /** Dropped as the read ends, so that a Map's former tables keep no value: see `#add`. */
  caller: Caller | undefined;
  readonly onLate: OnLate | undefined;
  readonly stopListening: (() => void) | undefined;
}

export class ReadStream {
  isOpen = true;
  isStopping = false;
  readonly #stream: ClientHttp2Stream;
  readonly #limits: Limits;
  #pending = new Map<number, Read>();
  #readsInThisMap = 0;
  readonly #abandoned = new Map<number, OnLate>();
  #unsent = new Set<Read>();
  #cancelledIds: number[] = [];
  #lastId = 0;
  #isFlushDue = false;
  /** One timer serves all deadlines. It keeps the process alive only while a read is pending. */
  #timer: NodeJS.Timeout | undefined;
  #timerDeadline = Infinity;

  constructor(stream: ClientHttp2Stream, limits: Limits) {
    this.#stream = stream;
    this.#limits = limits;
    stream.on("drain", this.#flush);
    receive(stream, GetStreamResponse, this.#answer, this.#end);
  }

  read(request: GetRequest, { deadline, signal }: Patience, onLate?: OnLate): Promise<GetResponse> {
    return new Promise((resolve, reject) => {
      // The sidecar would end the whole stream, and with it the other callers' reads.
      if (!fits(bytesOf({ request }), this.#limits)) {
        throw new InvalidRequestError("a key is past limits.max_key_bytes");
      }
      this.#lastId = (this.#lastId + 1) & ID_MASK;
      const id = this.#lastId;
      const stopListening = signal && onAbort(signal, (reason) => this.#abandon(read, reason));
      const traceparent = callersTraceparent();
      const read: Read = {
        id,
        request,
        deadline,
        traceparent,
        caller: { resolve, reject },
        onLate,
        stopListening,
      };
      this.#add(read);
      this.#unsent.add(read);
      if (deadline < this.#timerDeadline || !this.#timer) this.#wakeAt(deadline);
      else this.#timer.ref();
      this.#flushSoon();
    });
  }

  /** Ends the call once the reads that were begun are answered. */
  close(): void {
    this.#flush();
    this.isOpen = false;
    this.#stream.end();
  }

  #flushSoon(): void {
    // A test's fake timers would hold `process.nextTick` and `queueMicrotask` back, but no promise.
    if (!this.#isFlushDue) void SETTLED.then(this.#flush);
    this.#isFlushDue = true;
  }

  readonly #flush = (): void => {
    this.#isFlushDue = false;
    // While the sidecar takes nothing, reads wait here, where their deadlines can drop them.
    if (!this.#stream.writable || this.#stream.writableNeedDrain) return;
    for (const part of split(this.#unsent, this.#limits, bytesOf)) {
      const reads = part.map(({ id, request, deadline, traceparent }) => ({
        id,
        request,
        traceparent,
        timeoutMs: msUntil(deadline),
      }));
      this.#stream.write(frame(GetStreamRequest, { reads }));
    }
    for (const cancelledIds of split(this.#cancelledIds, this.#limits, () => 0)) {
      this.#stream.write(frame(GetStreamRequest, { cancelledIds }));
    }
    this.#unsent = new Set();
    this.#cancelledIds = [];
  };

  readonly #answer = ({ answers = [] }: GetStreamResponse): void => {
    for (const { id = 0, response = {} } of answers) {
      const read = this.#pending.get(id);
      if (read) {
        const caller = this.#remove(read);
        if (response.failure?.isStopping) {
          this.isStopping = true;
          caller.reject(new BrokenConnection("the sidecar is stopping", false));
        } else caller.resolve(response);
      } else {
        this.#abandoned.get(id)?.(response);
        this.#abandoned.delete(id);
      }
    }
  };

  readonly #end = (error?: Error): void => {
    this.isOpen = false;
    clearTimeout(this.#timer);
    // A sidecar that is stopping ends the stream with UNAVAILABLE.
    if (!error || error instanceof UnavailableError) {
      error = new BrokenConnection(error?.message ?? "the stream of reads ended", true);
    }
    for (const read of this.#pending.values()) this.#remove(read).reject(error);
  };

  /**
   * Notes a pending read, and now and then moves them all to a new Map.
   *
   * In V8 each of a Map's former tables points to the next. Once one is in the old generation, all
   * later ones follow it there with their reads, and large values then cause many full collections.
   */
  #add(read: Read): void {
    if (++this.#readsInThisMap > READS_PER_MAP + this.#pending.size) {
      this.#pending = new Map(this.#pending);
      this.#readsInThisMap = 0;
    }
    this.#pending.set(read.id, read);
  }

  #remove(read: Read): Caller {
    const caller = read.caller as Caller;
    read.caller = undefined;
    read.stopListening?.();
    this.#pending.delete(read.id);
    if (this.#pending.size === 0) this.#timer?.unref();
    return caller;
  }

  #abandon(read: Read, reason: unknown): void {
    this.#remove(read).reject(reason);
    if (this.#unsent.delete(read)) return;
    if (read.onLate) this.#abandoned.set(read.id, read.onLate);
    this.#cancelledIds.push(read.id);
    this.#flushSoon();
  }

  #wakeAt(deadline: number): void {
    clearTimeout(this.#timer);
    this.#timerDeadline = deadline;
    this.#timer = setTimeout(this.#expire, msUntil(deadline));
  }

  readonly #expire = (): void => {
    this.#timer = undefined;
    const time = now();
    let next = Infinity;
    for (const read of this.#pending.values()) {
      if (read.deadline <= time) this.#abandon(read, tooLate());
      else next = Math.min(next, read.deadline);
    }
    if (this.#pending.size) this.#wakeAt(next);
  };
}

/** An upper bound, which costs no encoding. */
function bytesOf({
  request,
  traceparent = "",
}: {
  request: GetRequest;
  traceparent?: string;
}): number {
  const { namespace = "", key = "", consistencyToken = "", undecodable } = request;
  const units = namespace.length + key.length + consistencyToken.length + traceparent.length;
  return units * MAX_BYTES_PER_UNIT + (undecodable?.length ?? 0) * CHECKSUM_BYTES;
}
