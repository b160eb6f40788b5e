package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.pannier.v1.CacheRecord;
import java.time.Duration;
import java.util.List;

/**
 * The terms on which a value is cached.
 *
 * @param tags invalidating any of these invalidates the value
 * @param ttl null for the namespace's
 */
public record WriteOptions(List<String> tags, Duration ttl) {
  /** No tags, and the namespace's TTL. */
  public static final WriteOptions DEFAULT = new WriteOptions(List.of(), null);

  /** Refuses a TTL that is not positive. */
  public WriteOptions {
    tags = Names.checked(tags);
    if (ttl != null && (ttl.isZero() || ttl.isNegative())) {
      throw new IllegalArgumentException("a TTL is positive, not " + ttl);
    }
  }

  /** Returns options with these tags. */
  public static WriteOptions tagged(String... tags) {
    return new WriteOptions(List.of(tags), null);
  }

  /** Returns these options with another TTL. */
  public WriteOptions withTtl(Duration ttl) {
    return new WriteOptions(tags, ttl);
  }

  CacheRecord.Builder toRecord() {
    return CacheRecord.newBuilder()
        .addAllTags(tags)
        .setTtlMs(ttl == null ? 0 : Math.max(MILLISECONDS.convert(ttl), 1));
  }
}
