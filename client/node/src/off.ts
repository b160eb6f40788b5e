/** The link for the address `off`. It answers as a sidecar would that forgets each value at once. */

import { type GetResponse, Outcome } from "./generated/pannier/v1/cache.js";
import type { Method } from "./grpc.js";
import type { Limits } from "./limits.js";
import { Link } from "./link.js";

type Fields = { keys?: string[]; sets?: unknown[]; delta?: bigint };

const MISS = { outcome: Outcome.OUTCOME_MISS };

export class OffLink extends Link {
  override async read(): Promise<GetResponse> {
    return MISS;
  }

  override async call<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
  ): Promise<Response> {
    return replyTo(method.name, request as Fields) as Response;
  }

  override async limits(): Promise<Limits> {
    return { maxMessageBytes: Infinity, maxKeysPerCall: Infinity, maxValueBytes: new Map() };
  }
}

/** An empty reply says that nothing was stored and that nothing existed. */
function replyTo(method: string, { keys = [], sets = [], delta }: Fields): object {
  switch (method) {
    case "GetMany":
      return { results: keys.map(() => MISS) };
    case "SetMany":
      return { results: sets.map(() => ({})) };
    case "Add":
      return { added: true };
    case "Increment":
      return { value: delta };
    default:
      return {};
  }
}
