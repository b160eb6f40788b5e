package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.pannier.v1.CacheRecord;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.List;

/**
 * The terms on which a value is cached.
 *
 * @param tags invalidating any of these invalidates the value
 * @param ttl null for the namespace's, or {@link #NO_EXPIRY}
 * @param version grows with each change to the key; 0 if its source keeps none
 * @param asOf for a reader's set: a moment before it read the value, or 0. If the key, its tags or
 *     its namespace have changed since, the set changes nothing
 * @param authoritative for a set: the value is the truth itself, as a session is, so no earlier
 *     invalidation refuses it
 * @param exactTtl no jitter, early refresh or stale reply. {@code authoritative} implies it
 */
public record WriteOptions(
    List<String> tags,
    Duration ttl,
    long version,
    long asOf,
    boolean authoritative,
    boolean exactTtl) {
  /** The TTL of a value that never expires, though it can still be evicted. */
  public static final Duration NO_EXPIRY = ChronoUnit.FOREVER.getDuration();

  /** No tags, and the namespace's TTL. */
  public static final WriteOptions DEFAULT = new WriteOptions(List.of(), null);

  /** Refuses a TTL that is not positive, and a negative version. */
  public WriteOptions {
    tags = Names.checked(tags);
    if (ttl != null && (ttl.isZero() || ttl.isNegative())) {
      throw new IllegalArgumentException("a TTL is positive, not " + ttl);
    }
    if (version < 0) {
      throw new IllegalArgumentException("a version is 0 or more, not " + version);
    }
  }

  /** Makes options with only tags and a TTL. */
  public WriteOptions(List<String> tags, Duration ttl) {
    this(tags, ttl, 0, 0, false, false);
  }

  /** Returns options with these tags. */
  public static WriteOptions tagged(String... tags) {
    return new WriteOptions(List.of(tags), null);
  }

  /** Returns these options with another TTL. */
  public WriteOptions withTtl(Duration ttl) {
    return new WriteOptions(tags, ttl, version, asOf, authoritative, exactTtl);
  }

  /** Returns these options with the source's version of the value. */
  public WriteOptions withVersion(long version) {
    return new WriteOptions(tags, ttl, version, asOf, authoritative, exactTtl);
  }

  /** Returns these options for a reader, with {@link Lookup#asOf} or {@link Namespace#moment}. */
  public WriteOptions withAsOf(long asOf) {
    return new WriteOptions(tags, ttl, version, asOf, authoritative, exactTtl);
  }

  /** Returns these options for an original, or for a copy. */
  public WriteOptions withAuthoritative(boolean authoritative) {
    return new WriteOptions(tags, ttl, version, asOf, authoritative, exactTtl);
  }

  /** Returns these options with a TTL that is a contract, or one that is not. */
  public WriteOptions withExactTtl(boolean exactTtl) {
    return new WriteOptions(tags, ttl, version, asOf, authoritative, exactTtl);
  }

  /** Refuses the options that a load cannot honour. */
  WriteOptions checkedForCopy() {
    if (asOf != 0 || authoritative) {
      throw new PannierException.InvalidRequest("asOf and authoritative are for a set, not a load");
    }
    return this;
  }

  CacheRecord.Builder toRecord() {
    boolean neverExpires = NO_EXPIRY.equals(ttl);
    return CacheRecord.newBuilder()
        .addAllTags(tags)
        .setTtlMs(ttl == null || neverExpires ? 0 : Math.max(MILLISECONDS.convert(ttl), 1))
        .setNoExpiry(neverExpires)
        .setVersion(version)
        .setExactTtl(exactTtl);
  }
}
