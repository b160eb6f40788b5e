package io.pannier;

import java.util.Optional;

/** A read that remembers the moment of its miss, which makes "get, query, set" safe. */
public final class Lookup<T> {
  /** Only a miss has a moment, and a smaller one is always safe. */
  private static final long BEFORE_EVERYTHING = 1;

  private final Namespace<T> namespace;
  private final String key;
  private final Optional<T> value;
  private final long asOf;
  private final boolean unsure;

  Lookup(Namespace<T> namespace, String key, Optional<T> value, long asOf, boolean unsure) {
    this.namespace = namespace;
    this.key = key;
    this.value = value;
    this.asOf = asOf;
    this.unsure = unsure;
  }

  /** Returns what the read found. */
  public Optional<T> value() {
    return value;
  }

  /**
   * Returns true for a miss for which the sidecar could not ask Redis. The key may have a value.
   */
  public boolean unsure() {
    return unsure;
  }

  /**
   * Caches a value that was read from its source after the miss. If the key, its tags or its
   * namespace have changed since, the call changes nothing.
   */
  public SetResult fill(T loaded, WriteOptions options) {
    return namespace.write(key, loaded, options, asOf == 0 ? BEFORE_EVERYTHING : asOf, false);
  }

  /** Like {@link #fill}, for a caller that may have changed the source: a refusal invalidates. */
  public SetResult set(T written, WriteOptions options) {
    return namespace.write(key, written, options, asOf, true);
  }
}
