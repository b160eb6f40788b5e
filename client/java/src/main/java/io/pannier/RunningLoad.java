package io.pannier;

import io.pannier.v1.CacheRecord;
import java.util.Objects;
import java.util.function.Supplier;
import java.util.stream.Stream;

/**
 * One call of a loader on this thread.
 *
 * <p>A loader that asks for the key which it is loading would wait for itself. The inner loader
 * runs uncached instead, and its tags and TTL hold for the outer value.
 */
final class RunningLoad implements AutoCloseable {
  /** Wrappers re-enter a key once or twice. Past this depth it is a cycle. */
  private static final int MAX_DEPTH = 8;

  private static final ThreadLocal<RunningLoad> INNERMOST = new ThreadLocal<>();

  /** The tags and TTL of the value. */
  final CacheRecord.Builder terms;

  private final Key key;
  private final RunningLoad outer = INNERMOST.get();

  private RunningLoad(Key key, WriteOptions options) {
    this.key = key;
    terms = options.toRecord();
  }

  static boolean isLoading(Key key) {
    return loadsOf(key).findAny().isPresent();
  }

  static RunningLoad enter(Key key, WriteOptions options) {
    if (loadsOf(key).count() > MAX_DEPTH) {
      throw new PannierException.InvalidRequest(
          "the loader of \"" + key.text() + "\" in " + key.namespace() + " keeps asking for it");
    }
    var load = new RunningLoad(key, options);
    loadsOf(key).forEach(outer -> outer.adopt(load.terms));
    INNERMOST.set(load);
    return load;
  }

  /** Calls a loader that gives a future. Only the call counts as the load, not the wait. */
  static <R> R call(Key key, WriteOptions options, Supplier<R> loader) {
    try (var unused = enter(key, options)) {
      return loader.get();
    }
  }

  @Override
  public void close() {
    INNERMOST.set(outer);
  }

  private static Stream<RunningLoad> loadsOf(Key key) {
    return Stream.iterate(INNERMOST.get(), Objects::nonNull, load -> load.outer)
        .filter(load -> load.key.equals(key));
  }

  private void adopt(CacheRecord.Builder inner) {
    inner.getTagsList().stream()
        .filter(tag -> !terms.getTagsList().contains(tag))
        .forEach(terms::addTags);
    if (inner.getTtlMs() > 0 && (terms.getTtlMs() == 0 || inner.getTtlMs() < terms.getTtlMs())) {
      terms.setTtlMs(inner.getTtlMs());
    }
  }
}
