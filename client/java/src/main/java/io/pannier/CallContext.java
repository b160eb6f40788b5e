package io.pannier;

import io.grpc.Deadline;

/**
 * What a request takes from its caller. It is made on the caller's thread, where the trace is.
 *
 * @param traceparent the caller's span, or "" if it has none
 */
record CallContext(Deadline deadline, Patience patience, String traceparent) {
  /** How readily a call gives up on the sidecar. */
  enum Patience {
    /** It fails without the sidecar, so it waits longest for one that is away. */
    NEEDS_SIDECAR,
    /** It can do without the sidecar. */
    FALLS_BACK,
    /** It can too, and waits for another's load, which may rightly outlast the timeout. */
    AWAITS_LOAD
  }

  /** Returns the context of the client's own work, which belongs to no caller's trace. */
  static CallContext untraced(Deadline deadline) {
    return new CallContext(deadline, Patience.NEEDS_SIDECAR, "");
  }

  CallContext until(Deadline other) {
    return new CallContext(other, patience, traceparent);
  }

  CallContext awaitingLoad(Deadline loadDeadline) {
    return new CallContext(loadDeadline, Patience.AWAITS_LOAD, traceparent);
  }
}
