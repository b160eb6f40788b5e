package io.pannier;

import java.util.concurrent.atomic.LongAdder;
import java.util.function.Supplier;

/**
 * What a client has done. The two counts of invalidations are the whole process's, for its sidecar.
 *
 * @param nearHits keys that the near cache answered
 * @param sidecarHits keys that the sidecar answered, with a value or "not found"
 * @param loads keys for which a loader ran
 * @param fallbacks keys that were loaded, or taken for misses, because the sidecar was away
 * @param errors calls that the sidecar failed or did not answer, whether or not they fell back
 * @param tooLarge values that were not cached because they are past {@code max_value_bytes}
 * @param lostInvalidations keys and tags that the sidecar refused, or that were not kept
 * @param keptInvalidations keys and tags that now wait to be sent
 * @param connected whether the sidecar is there, and is not frozen
 */
public record Stats(
    long nearHits,
    long sidecarHits,
    long loads,
    long fallbacks,
    long errors,
    long tooLarge,
    long lostInvalidations,
    long keptInvalidations,
    boolean connected) {

  /** A client's running counts. */
  static final class Counts {
    final LongAdder nearHits = new LongAdder();
    final LongAdder sidecarHits = new LongAdder();
    final LongAdder loads = new LongAdder();
    final LongAdder fallbacks = new LongAdder();
    final LongAdder errors = new LongAdder();
    final LongAdder tooLarge = new LongAdder();

    /** Makes a call to the sidecar, and counts an error if it fails. */
    <R> R countingErrors(Supplier<R> call) {
      try {
        return call.get();
      } catch (PannierException error) {
        errors.increment();
        throw error;
      }
    }

    Stats toStats(Backlog backlog, boolean isConnected) {
      return new Stats(
          nearHits.sum(),
          sidecarHits.sum(),
          loads.sum(),
          fallbacks.sum(),
          errors.sum(),
          tooLarge.sum(),
          backlog.lost(),
          backlog.size(),
          isConnected);
    }
  }
}
