/** The link for the address `off`. It answers as a sidecar would that forgets each value at once. */

import { UnreachableError } from "./errors.js";
import { type GetRequest, type GetResponse, Outcome } from "./generated/pannier/v1/cache.js";
import type { Method } from "./grpc.js";
import type { Limits } from "./limits.js";
import { Link } from "./link.js";

const MISS = { outcome: Outcome.OUTCOME_MISS };

export class OffLink extends Link {
  override async read({ wantLease }: GetRequest): Promise<GetResponse> {
    // The caller then loads for itself, as it does while a sidecar is away.
    if (wantLease) throw new UnreachableError("the cache is off");
    return MISS;
  }

  /** An empty reply says that nothing was stored and that nothing existed. */
  override async call<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
  ): Promise<Response> {
    const { keys = [] } = request as { keys?: string[] };
    return (method.name === "GetMany" ? { results: keys.map(() => MISS) } : {}) as Response;
  }

  override async limits(): Promise<Limits> {
    return { maxMessageBytes: Infinity, maxKeysPerCall: Infinity, maxValueBytes: new Map() };
  }
}
