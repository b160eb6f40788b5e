package io.pannier;

import io.pannier.v1.CacheRecord;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Stream;

/**
 * One call of a loader on this thread.
 *
 * <p>A loader that asks for a key which it is loading would wait for itself. The inner loader runs
 * uncached instead, and its tags and TTL hold for the outer value.
 */
final class RunningLoad implements AutoCloseable {
  /** Wrappers re-enter a key once or twice. Past this depth it is a cycle. */
  private static final int MAX_DEPTH = 8;

  private static final ThreadLocal<RunningLoad> INNERMOST = new ThreadLocal<>();

  private final String namespace;
  private final Map<String, CacheRecord.Builder> terms = new HashMap<>();
  private final RunningLoad outer = INNERMOST.get();

  private RunningLoad(String namespace) {
    this.namespace = namespace;
  }

  static boolean isLoading(String namespace, String key) {
    return INNERMOST.get() != null && termsOfLoads(namespace, key).findAny().isPresent();
  }

  static RunningLoad enter(String namespace, List<String> keys, WriteOptions options) {
    var load = new RunningLoad(namespace);
    for (String key : keys) {
      if (termsOfLoads(namespace, key).count() > MAX_DEPTH) {
        throw new PannierException.InvalidRequest(
            "the loader of \"" + key + "\" in " + namespace + " keeps asking for it");
      }
      load.terms.put(key, options.toRecord());
      termsOfLoads(namespace, key).forEach(outer -> adopt(outer, load.termsOf(key)));
    }
    INNERMOST.set(load);
    return load;
  }

  /** Returns the tags and TTL of a key's value. */
  CacheRecord.Builder termsOf(String key) {
    return terms.get(key);
  }

  @Override
  public void close() {
    INNERMOST.set(outer);
  }

  private static Stream<CacheRecord.Builder> termsOfLoads(String namespace, String key) {
    return Stream.iterate(INNERMOST.get(), Objects::nonNull, load -> load.outer)
        .filter(load -> load.namespace.equals(namespace))
        .map(load -> load.termsOf(key))
        .filter(Objects::nonNull);
  }

  private static void adopt(CacheRecord.Builder outer, CacheRecord.Builder inner) {
    inner.getTagsList().stream()
        .filter(tag -> !outer.getTagsList().contains(tag))
        .forEach(outer::addTags);
    if (inner.getTtlMs() > 0 && (outer.getTtlMs() == 0 || inner.getTtlMs() < outer.getTtlMs())) {
      outer.setTtlMs(inner.getTtlMs()).setNoExpiry(false);
    }
  }
}
