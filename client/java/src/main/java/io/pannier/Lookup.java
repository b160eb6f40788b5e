package io.pannier;

import io.pannier.v1.GetResponse;
import java.util.Optional;

/** A read's full reply. It remembers the moment of a miss, which makes "get, query, set" safe. */
public final class Lookup<T> {
  /** Only a miss has a moment, and a smaller one is always safe. */
  private static final long BEFORE_EVERYTHING = 1;

  private final Namespace<T> namespace;
  private final String key;
  private final Optional<T> value;
  private final GetResponse reply;

  Lookup(Namespace<T> namespace, String key, GetResponse reply) {
    this.namespace = namespace;
    this.key = key;
    this.reply = reply;
    value = namespace.valueOf(key, reply);
  }

  /** Returns what the read found. */
  public Optional<T> value() {
    return value;
  }

  /** Returns true if the value is past its TTL or unconfirmed, as its namespace allows. */
  public boolean stale() {
    return reply.getStale();
  }

  /** Returns the source's version of the value, or 0 if it gave none. */
  public long version() {
    return reply.getVersion();
  }

  /** Returns the moment of a miss, for {@link WriteOptions#withAsOf}, and otherwise 0. */
  public long asOf() {
    return reply.getAsOf();
  }

  /**
   * Returns true for a miss for which the sidecar could not ask Redis. The key may have a value.
   */
  public boolean unsure() {
    return reply.getUnsure();
  }

  /**
   * Caches a value that was read from its source after the miss. If the key, its tags or its
   * namespace have changed since, the call changes nothing.
   */
  public SetResult fill(T loaded, WriteOptions options) {
    return namespace.set(key, loaded, options.withAsOf(asOf() == 0 ? BEFORE_EVERYTHING : asOf()));
  }

  /** Like {@link #fill}, for a caller that may have changed the source: a refusal invalidates. */
  public SetResult set(T written, WriteOptions options) {
    return namespace.set(key, written, options, asOf());
  }
}
