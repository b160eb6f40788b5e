package io.pannier;

import static java.lang.System.Logger.Level.WARNING;

import io.grpc.Status;
import io.pannier.v1.CacheRecord;
import io.pannier.v1.DescribeResponse;
import io.pannier.v1.Failure;
import io.pannier.v1.FillRequest;
import java.time.Duration;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentMap;
import java.util.regex.Pattern;

/** Values that are too large to cache. Each is counted, and its key is named here and in top. */
final class TooLarge {
  private static final System.Logger LOG = System.getLogger("io.pannier");
  private static final long WARN_EVERY_NANOS = Duration.ofSeconds(10).toNanos();
  private static final Pattern CONTROL = Pattern.compile("\\p{Cc}");
  private static final Failure FAILURE =
      Failure.newBuilder()
          .setCode(Status.Code.RESOURCE_EXHAUSTED.value())
          .setMessage("the value is too large to send")
          .build();

  private final Stats.Counts counts;
  private final Runnable renewLimits;
  private final ConcurrentMap<String, Long> warnedAt = new ConcurrentHashMap<>();

  TooLarge(Stats.Counts counts, Runnable renewLimits) {
    this.counts = counts;
    this.renewLimits = renewLimits;
  }

  static boolean isPastLimit(Key key, CacheRecord record, DescribeResponse limits) {
    return record.getValue().size() > limitOf(key, limits);
  }

  /** Tells the sidecar of a value that it never sees. */
  static FillRequest reportOf(Key key, CacheRecord record) {
    return FillRequest.newBuilder()
        .setNamespace(key.namespace())
        .setKey(key.text())
        .setFailure(FAILURE)
        .setValueBytes(record.getValue().size())
        .build();
  }

  /** Counts one, and returns an error that names it. */
  PannierException count(Key key, CacheRecord record, DescribeResponse limits) {
    counts.tooLarge.increment();
    renewLimits.run();
    String message =
        "the value of \"%s\" in %s is too large: it has %s bytes, and max_value_bytes is %s"
            .formatted(
                escaped(key.text()),
                key.namespace(),
                record.getValue().size(),
                limitOf(key, limits));
    var error = PannierException.of(Status.RESOURCE_EXHAUSTED.withDescription(message));
    error.isOfSize = true;
    return error;
  }

  /** For a call that throws nothing. */
  void warn(String namespace, PannierException error) {
    long now = System.nanoTime();
    Long last = warnedAt.putIfAbsent(namespace, now);
    if (last == null
        || (now - last >= WARN_EVERY_NANOS && warnedAt.replace(namespace, last, now))) {
      LOG.log(WARNING, "not cached: {0}", error.getMessage());
    }
  }

  private static long limitOf(Key key, DescribeResponse limits) {
    return limits.getMaxValueBytesOrDefault(key.namespace(), limits.getMaxMessageBytes());
  }

  /** A key may hold a line break, which would forge a line of the log. */
  private static String escaped(String text) {
    return CONTROL
        .matcher(text)
        .replaceAll(found -> "\\\\u%04x".formatted((int) found.group().charAt(0)));
  }
}
