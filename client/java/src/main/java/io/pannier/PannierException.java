package io.pannier;

import io.grpc.Status;
import io.pannier.v1.Failure;
import java.util.Map;

/** Every failure of a call, apart from a loader's own exception and a cancellation. */
@SuppressWarnings("serial")
public class PannierException extends RuntimeException {
  /** The sidecar's status, or null if the failure is the client's own. */
  Status.Code code;

  /** A value was too large, and has been counted. */
  boolean isOfSize;

  PannierException(String message) {
    super(message);
  }

  /** Trying again cannot help: an unknown namespace, a bad key, a call that does not apply. */
  public static class InvalidRequest extends PannierException {
    InvalidRequest(String message) {
      super(message);
    }
  }

  /** The sidecar does not accept this client's token. */
  public static final class Unauthenticated extends InvalidRequest {
    Unauthenticated(String message) {
      super(message);
    }
  }

  /** A value is too large, or the sidecar is protecting itself or the origin. */
  public static final class LimitExceeded extends PannierException {
    LimitExceeded(String message) {
      super(message);
    }
  }

  /** No answer came in time. A write may have been carried out all the same. */
  public static final class DeadlineExceeded extends PannierException {
    DeadlineExceeded(String message) {
      super(message);
    }
  }

  /** The origin or Redis failed, or the sidecar is away. */
  public static class Unavailable extends PannierException {
    Unavailable(String message) {
      super(message);
    }
  }

  /** The sidecar is away. */
  public static final class Unreachable extends Unavailable {
    Unreachable(String message) {
      super(message);
    }
  }

  /** A value could not be encoded or decoded. */
  public static final class CodecFailure extends PannierException {
    CodecFailure(String message, Exception cause) {
      super(message);
      initCause(cause);
    }
  }

  /** Some keys of a batch failed. */
  public static final class PartialResult extends PannierException {
    private final transient Map<String, ?> found;
    private final transient Map<String, PannierException> failures;

    PartialResult(Map<String, ?> found, Map<String, PannierException> failures) {
      super(failures.size() + " of the keys failed");
      initCause(failures.values().iterator().next());
      this.found = found;
      this.failures = failures;
    }

    /** Returns the values of the keys that were found, or the results of those that were set. */
    public Map<String, ?> found() {
      return found;
    }

    /** Returns why each of the failed keys failed. */
    public Map<String, PannierException> failures() {
      return failures;
    }
  }

  /** Returns a failure of the same kind that says more. It is new, since calls may share one. */
  PannierException withNote(String note) {
    String message = getMessage() + "; " + note;
    if (this instanceof Unavailable) {
      return this instanceof Unreachable ? new Unreachable(message) : new Unavailable(message);
    }
    if (this instanceof DeadlineExceeded) {
      return new DeadlineExceeded(message);
    }
    return this instanceof LimitExceeded
        ? new LimitExceeded(message)
        : new PannierException(message);
  }

  static PannierException of(Failure failure) {
    return of(Status.fromCodeValue(failure.getCode()).withDescription(failure.getMessage()));
  }

  static PannierException of(Status status) {
    PannierException error = ofKind(status);
    error.code = status.getCode();
    return error;
  }

  private static PannierException ofKind(Status status) {
    String message = status.getCode() + ": " + status.getDescription();
    return switch (status.getCode()) {
      case INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED, FAILED_PRECONDITION ->
          new InvalidRequest(message);
      case UNAUTHENTICATED -> new Unauthenticated(message);
      case RESOURCE_EXHAUSTED -> new LimitExceeded(message);
      case DEADLINE_EXCEEDED -> new DeadlineExceeded(message);
      case UNAVAILABLE -> new Unavailable(message);
      default -> new PannierException(message);
    };
  }
}
