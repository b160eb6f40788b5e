package io.pannier.spring;

import static java.util.concurrent.CompletableFuture.completedFuture;

import io.pannier.StandIn;
import io.pannier.StandIn.Read;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.atomic.LongAdder;
import java.util.function.Supplier;
import org.springframework.cache.support.AbstractValueAdaptingCache;

/**
 * One use of a Spring cache.
 *
 * <p>Spring calls {@code put} both to complete a {@code @Cacheable} miss, which stores a copy, and
 * for {@code @CachePut}, which stores an original. It asks the manager for a cache once for each
 * annotation of each call. So a put stores a copy only if this very object has done nothing but
 * give an annotation its miss.
 */
final class PannierCache extends AbstractValueAdaptingCache {
  /**
   * What all uses of one cache share.
   *
   * @param loading the method that is loading each key in this process, if it returned a future
   */
  record Shared(
      String name,
      StandIn<Object> store,
      Misses misses,
      Map<String, String> loading,
      Counts counts) {}

  /** What a cache has done, counted as RedisCache's statistics are. */
  record Counts(LongAdder hits, LongAdder misses, LongAdder puts, LongAdder removals) {
    Counts() {
      this(new LongAdder(), new LongAdder(), new LongAdder(), new LongAdder());
    }

    void noteGet(boolean isHit) {
      (isHit ? hits : misses).increment();
    }
  }

  /** The key is spelled at the miss, since the method may change its arguments. */
  private record Miss(Object key, String text, Read<Object> read) {}

  final Counts counts;
  private final String name;
  private final StandIn<Object> store;
  private final Misses misses;
  private final Map<String, String> loading;
  private final AtomicReference<Miss> annotationsMiss = new AtomicReference<>();
  private volatile boolean isUsed;

  PannierCache(Shared shared) {
    super(true);
    name = shared.name;
    store = shared.store;
    misses = shared.misses;
    loading = shared.loading;
    counts = shared.counts;
  }

  @Override
  public String getName() {
    return name;
  }

  @Override
  public Object getNativeCache() {
    return store.namespace();
  }

  @Override
  protected Object lookup(Object key) {
    boolean isFirstUse = !isUsed;
    String text = use(key);
    Object near = store.peek(text);
    if (near != null) {
      counts.noteGet(true);
      return near;
    }
    Read<Object> read = store.read(text, () -> isFirstUse && Caller.isAnnotation());
    counts.noteGet(read.value() != null);
    if (read.value() != null) {
      return read.value();
    }
    if (isFirstUse && Caller.isAnnotation()) {
      annotationsMiss.set(new Miss(key, text, read));
      evictOnRollback(text, () -> read.asOf() != 0);
    } else {
      misses.remember(text, read.missedAt(), System.nanoTime());
    }
    return null;
  }

  @Override
  public CompletableFuture<ValueWrapper> retrieve(Object key) {
    boolean isFirstUse = !isUsed;
    String text = use(key);
    Object near = store.peek(text);
    if (near != null) {
      counts.noteGet(true);
      return completedFuture(toValueWrapper(near));
    }
    boolean isAnnotation = isFirstUse && Caller.isAnnotation();
    var hasMissed = new AtomicBoolean();
    // After a quick answer, Spring runs the method on this thread, and so in its transaction.
    evictOnRollback(text, hasMissed::get);
    return store
        .readLater(text, isAnnotation)
        .thenApply(
            read -> {
              counts.noteGet(read.value() != null);
              if (isAnnotation && read.value() == null) {
                annotationsMiss.set(new Miss(key, text, read));
                hasMissed.set(read.asOf() != 0);
              }
              return toValueWrapper(read.value());
            });
  }

  @Override
  public <T> T get(Object key, Callable<T> method) {
    String text = use(key);
    var hasRun = new AtomicBoolean();
    Object stored =
        store.getOrLoad(
            text,
            () -> {
              noteMiss(hasRun);
              evictOnRollback(text, () -> true);
              try {
                return toStoreValue(method.call());
              } catch (Exception error) {
                throw new ValueRetrievalException(key, method, error);
              }
            });
    return loadedValueOf(stored, hasRun);
  }

  @Override
  public <T> CompletableFuture<T> retrieve(Object key, Supplier<CompletableFuture<T>> method) {
    String text = use(key);
    Object near = store.peek(text);
    if (near != null) {
      counts.noteGet(true);
      return completedFuture(valueOf(near));
    }
    String caller = Caller.method();
    if (!loading.getOrDefault(text, caller).equals(caller)) {
      // The method that is loading may have called this one, on any thread, and wait for it.
      counts.noteGet(false);
      return method.get();
    }
    var hasRun = new AtomicBoolean();
    return store
        .getOrLoadLater(
            text,
            () -> {
              noteMiss(hasRun);
              loading.put(text, caller);
              return completedFuture(null)
                  .thenCompose(unused -> method.get())
                  .whenComplete((value, error) -> loading.remove(text, caller))
                  .thenApply(this::toStoreValue);
            })
        .thenApply(stored -> loadedValueOf(stored, hasRun));
  }

  @Override
  public void put(Object key, Object value) {
    Miss miss = annotationsMiss.getAndSet(null);
    isUsed = true;
    if (miss != null && miss.key == key) {
      store.fill(miss.text, toStoreValue(value), miss.read, Caller.mayBlock());
    } else {
      String text = Keys.of(name, key);
      store.put(text, toStoreValue(value), misses.take(text, System.nanoTime()), Caller.mayBlock());
    }
    counts.puts.increment();
  }

  @Override
  public ValueWrapper putIfAbsent(Object key, Object value) {
    long missedAt = misses.take(Keys.of(name, key), System.nanoTime());
    Object present = store.putIfAbsent(use(key), toStoreValue(value), missedAt);
    if (present == null) {
      counts.puts.increment();
    }
    return toValueWrapper(present);
  }

  @Override
  public void evict(Object key) {
    store.evict(use(key), Caller.mayBlock());
    counts.removals.increment();
  }

  @Override
  public boolean evictIfPresent(Object key) {
    // An annotation ignores the answer, so its event loop need not wait for one.
    if (Caller.isAnnotation()) {
      return super.evictIfPresent(key);
    }
    counts.removals.increment();
    return store.evictIfPresent(use(key));
  }

  @Override
  public void clear() {
    annotationsMiss.set(null);
    misses.forgetAll(Keys.tagOf(name));
    store.clear(Keys.tagOf(name), Caller.mayBlock());
  }

  /** Spells a key, and forgets the earlier misses that this call supersedes. */
  private String use(Object key) {
    if (!isUsed) {
      isUsed = true;
    } else if (annotationsMiss.get() != null) {
      annotationsMiss.set(null);
    }
    String text = Keys.of(name, key);
    misses.forget(text);
    return text;
  }

  /** The eviction also refuses a copy that Spring puts later, at the commit. */
  private void evictOnRollback(String text, Supplier<Boolean> mayBeCached) {
    Rollbacks.onRollback(
        () -> {
          if (mayBeCached.get()) {
            store.evictCopy(text, Caller.mayBlock());
          }
        });
  }

  private void noteMiss(AtomicBoolean hasRun) {
    hasRun.set(true);
    counts.noteGet(false);
  }

  /** Ends a get that has a method. If that ran its result was put, and otherwise it was a hit. */
  @SuppressWarnings("TypeParameterUnusedInFormals")
  private <T> T loadedValueOf(Object stored, AtomicBoolean hasRun) {
    (hasRun.get() ? counts.puts : counts.hits).increment();
    return valueOf(stored);
  }

  @SuppressWarnings({"unchecked", "TypeParameterUnusedInFormals"})
  private <T> T valueOf(Object stored) {
    return (T) fromStoreValue(stored);
  }
}
