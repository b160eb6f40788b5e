/** A tie to a sidecar that outlasts its connections: calls wait for it, and are tried again. */

import { Connection } from "./connection.js";
import {
  BrokenConnection,
  DeadlineExceededError,
  PannierError,
  UnreachableError,
} from "./errors.js";
import type { GetRequest, GetResponse } from "./generated/pannier/v1/cache.js";
import { frame, type Method } from "./grpc.js";
import type { Limits } from "./limits.js";
import { Probe } from "./probe.js";
import type { OnLate } from "./read-stream.js";
import type { Target } from "./target.js";
import { backgroundPatience, now, type Patience, sleep, within } from "./waiting.js";

const RETRY_MS = 10;
// The shares of `connectWaitMs` for which calls wait for a sidecar that has gone, as in a restart.
const GONE_SHARE = 1 / 2;
const GONE_SHARE_WITH_FALLBACK = 1 / 8;
// A connection is ended after this much silence, or `timeoutMs` if that is longer.
const MIN_SILENCE_MS = 5000;
// These neither read nor store a value, so they need not wait for kept invalidations.
const IN_ANY_ORDER = new Set(["Describe", "Invalidate", "RenewLeases"]);
// Any other call does no harm if it is carried out twice.
const AT_MOST_ONCE = new Set(["Set", "SetMany", "Add", "Increment", "Touch", "Delete"]);

export interface LinkOptions {
  readonly timeoutMs: number;
  readonly connectWaitMs: number;
  /** What must reach the sidecar before any read or write. */
  readonly owed?: { readonly hasUnsent: boolean; send(): Promise<void> };
  onConnect(connection: Connection): void;
}

export class Link {
  readonly probe: Probe;
  readonly #target: Target;
  readonly #options: LinkOptions;
  #connection: Connection | undefined;
  #connecting: Promise<void> | undefined;
  #hasEverAnswered = false;
  #awaySince: number | undefined;

  constructor(target: Target, options: LinkOptions) {
    this.#target = target;
    this.#options = options;
    this.probe = new Probe(options.timeoutMs, () => this.#sendProbe());
  }

  read(request: GetRequest, patience: Patience, onLate?: OnLate): Promise<GetResponse> {
    return this.#run("Get", patience, (connection) => connection.read(request, patience, onLate));
  }

  call<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    patience: Patience,
    onMessage?: (message: Response) => void,
  ): Promise<Response> {
    const framed = frame(method.requestType, request);
    return this.#run(method.name, patience, (connection) =>
      connection.call(method, framed, patience, onMessage),
    );
  }

  /** What the sidecar last said. It sends nothing on a connection that is open. */
  limits(patience: Patience): Promise<Limits> {
    return this.#run("Describe", patience, async ({ limits }) => limits);
  }

  /** A reload may have raised a limit, and it leaves the connection open. */
  renewLimits(): void {
    if (!this.#connection?.isOpen) return;
    this.#connection.describe(backgroundPatience(this.#options.timeoutMs)).catch(() => {});
  }

  /** Whether the sidecar was there when it was last needed, and is not frozen. */
  get isSidecarThere(): boolean {
    return this.#hasEverAnswered && this.#awaySince === undefined && !this.probe.isFrozen;
  }

  /** For a call that is not worth a new connection. */
  get isOpen(): boolean {
    return this.#connection?.isOpen ?? false;
  }

  close(): void {
    this.#connection?.close();
    this.#connection = undefined;
    this.probe.reset();
  }

  async #run<T>(
    method: string,
    patience: Patience,
    attempt: (connection: Connection) => Promise<T>,
  ): Promise<T> {
    const owed = IN_ANY_ORDER.has(method) ? undefined : this.#options.owed;
    for (let failures = 0; ; ) {
      patience.signal?.throwIfAborted();
      if (this.probe.isFrozen) throw this.#unreachable("it is frozen");
      const connection = this.#connection;
      try {
        if (!connection?.isOpen) await within(this.#connect().catch(goOnWaiting), patience);
        else if (owed?.hasUnsent) await within(owed.send().catch(goOnWaiting), patience);
        else {
          const result = await attempt(connection);
          if (method !== "Describe") this.#noteAnswer();
          return result;
        }
      } catch (error) {
        if (!(error instanceof BrokenConnection)) {
          this.#noteFailure(error);
          throw error;
        }
        this.#awaySince ??= now();
        if (error.mayHaveRun && AT_MOST_ONCE.has(method)) throw this.#unreachable(error.message);
        // One failure may be only an old connection.
        if (++failures === 1) continue;
        const until = Math.min(patience.deadline, this.#awaySince + this.#waitMsOf(patience));
        if (now() + RETRY_MS >= until) throw this.#unreachable(error.message);
        await sleep(RETRY_MS);
      }
    }
  }

  #connect(): Promise<void> {
    this.#connecting ??= Connection.open(this.#target, backgroundPatience(this.#options.timeoutMs))
      .then((connection) => {
        this.#connection?.close();
        this.#connection = connection;
        this.#hasEverAnswered = true;
        this.#noteAnswer();
        this.#options.onConnect(connection);
      })
      .finally(() => {
        this.#connecting = undefined;
      });
    return this.#connecting;
  }

  /** For how long the sidecar may be away before this call fails with no wait at all. */
  #waitMsOf({ canFallBack }: Patience): number {
    const share = canFallBack ? GONE_SHARE_WITH_FALLBACK : GONE_SHARE;
    return this.#options.connectWaitMs * (this.#hasEverAnswered ? share : 1);
  }

  #noteAnswer(): void {
    this.probe.reset();
    // A sidecar that is stopping still answers the calls that it had begun.
    if (this.#awaySince !== undefined && this.isOpen) this.#awaySince = undefined;
  }

  #noteFailure(error: unknown): void {
    if (error instanceof PannierError && error.status !== undefined) this.#noteAnswer();
    else if (error instanceof DeadlineExceededError) this.probe.noteTimeout();
    else this.probe.check();
  }

  async #sendProbe(): Promise<void> {
    const connection = this.#connection;
    if (!connection?.isOpen) return this.#connect();
    const patience = backgroundPatience(Math.max(this.#options.timeoutMs, MIN_SILENCE_MS));
    try {
      await connection.describe(patience);
    } catch (error) {
      // A write that is stuck on the connection would keep the process alive.
      const isOnlyBusy = connection === this.#connection && !this.probe.isSilent;
      if (error instanceof DeadlineExceededError && !isOnlyBusy) connection.destroy();
      throw error;
    }
  }

  #unreachable(cause: string): UnreachableError {
    return new UnreachableError(`no sidecar answers at ${this.#target.address}: ${cause}`);
  }
}

/** Work that many calls wait for has its own deadline, and each call goes by its own. */
function goOnWaiting(error: unknown): void {
  if (error instanceof UnreachableError) throw new BrokenConnection(error.message, false);
  if (!(error instanceof DeadlineExceededError)) throw error;
}
