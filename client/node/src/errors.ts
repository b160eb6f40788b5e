/** Everything that a client throws, apart from a loader's errors, aborts and mistakes of type. */

/** The gRPC status codes that the client tells apart. */
export const Status = {
  unknown: 2,
  invalidArgument: 3,
  deadlineExceeded: 4,
  notFound: 5,
  permissionDenied: 7,
  resourceExhausted: 8,
  failedPrecondition: 9,
  unimplemented: 12,
  unavailable: 14,
  unauthenticated: 16,
} as const;

/** The base of them all. */
export class PannierError extends Error {
  override name = "PannierError";
  /** The gRPC status code, if the sidecar answered with one. */
  status?: number;
}

/** Trying again cannot help: an unknown namespace, a bad key, a call that does not apply. */
export class InvalidRequestError extends PannierError {
  override name = "InvalidRequestError";
}

/** A value is too large, or the sidecar is protecting itself or the origin. */
export class LimitExceededError extends PannierError {
  override name = "LimitExceededError";
}

/** No answer came in time. A write may have been carried out all the same. */
export class DeadlineExceededError extends PannierError {
  override name = "DeadlineExceededError";
}

/** The origin or Redis failed, or the sidecar is away. */
export class UnavailableError extends PannierError {
  override name = "UnavailableError";
}

/** The sidecar is away. */
export class UnreachableError extends UnavailableError {
  override name = "UnreachableError";
}

/** A value could not be encoded or decoded. */
export class CodecError extends PannierError {
  override name = "CodecError";
}

/** Some keys of a batch failed. `found` has the others' values, or the results of their Sets. */
export class PartialResultError<T = unknown> extends PannierError {
  override name = "PartialResultError";
  readonly #found: Map<string, T>;

  constructor(
    found: Map<string, T>,
    readonly failures: Map<string, PannierError>,
  ) {
    const [key, error] = failures.entries().next().value ?? [];
    super(`${failures.size} of the keys failed; the first is ${JSON.stringify(key)}: ${error}`);
    this.#found = found;
  }

  // A getter, so that logging the error prints no values.
  get found(): Map<string, T> {
    return this.#found;
  }
}

const BY_STATUS: Record<number, typeof PannierError> = {
  [Status.invalidArgument]: InvalidRequestError,
  [Status.deadlineExceeded]: DeadlineExceededError,
  [Status.notFound]: InvalidRequestError,
  [Status.permissionDenied]: InvalidRequestError,
  [Status.resourceExhausted]: LimitExceededError,
  [Status.failedPrecondition]: InvalidRequestError,
  [Status.unavailable]: UnavailableError,
  [Status.unauthenticated]: InvalidRequestError,
};

export function errorOf(failure: { code?: number; message?: string } = {}): PannierError {
  const status = failure.code ?? Status.unknown;
  const error = new (BY_STATUS[status] ?? PannierError)(failure.message || `gRPC status ${status}`);
  error.status = status;
  return error;
}

/** Adds to the message of an error of ours. It makes a new one, since calls may share an error. */
export function withNote(error: unknown, note: string): unknown {
  if (!(error instanceof PannierError)) return error;
  const Kind = error.constructor as typeof PannierError;
  return Object.assign(new Kind(`${error.message}; ${note}`), { status: error.status });
}

/** Whether a call failed because the sidecar is not there, or did not answer in time. */
export function isAway(error: unknown): boolean {
  return error instanceof UnreachableError || error instanceof DeadlineExceededError;
}

/** Whether a sidecar applied an invalidation on its own pod, but could not record it in Redis. */
export function isUnrecorded(error: unknown): boolean {
  return error instanceof UnavailableError && !(error instanceof UnreachableError);
}

/** The connection ended before the call did. Callers see an UnreachableError instead. */
export class BrokenConnection extends Error {
  constructor(
    message: string,
    /** False if the sidecar surely did not begin the call. */
    readonly mayHaveRun: boolean,
  ) {
    super(message);
  }
}

/** Reports a failure that fails no call. Applications can listen with `process.on("warning")`. */
export function warn(message: string, detail?: string): void {
  process.emitWarning(message, { type: "PannierWarning", detail });
}
