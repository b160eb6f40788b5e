package io.pannier.spring;

import static java.lang.System.Logger.Level.DEBUG;
import static java.lang.System.Logger.Level.WARNING;

import io.pannier.Invalidation;
import io.pannier.Loader;
import io.pannier.Lookup;
import io.pannier.Namespace;
import io.pannier.PannierException.CodecFailure;
import io.pannier.PannierException.DeadlineExceeded;
import io.pannier.PannierException.LimitExceeded;
import io.pannier.PannierException.Unavailable;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Supplier;
import org.springframework.cache.interceptor.AbstractCacheInvoker;
import org.springframework.cache.support.AbstractValueAdaptingCache;
import org.springframework.scheduling.concurrent.CustomizableThreadFactory;

/**
 * One use of a Spring cache.
 *
 * <p>Spring calls {@code put} both after a {@code @Cacheable} miss and for {@code @CachePut}, and
 * the two must differ. The first is a reader's, which is dropped if the key has changed since its
 * miss. The second is a writer's, which must end whatever is cached. Spring asks the manager for a
 * cache once for each annotation of each call, so a put is a reader's if this very object gave an
 * annotation its miss. Any other put is a writer's. Spring asks before it runs the method, so an
 * annotation's write is made as of the moment at which this object was made.
 */
final class PannierCache extends AbstractValueAdaptingCache {
  private static final System.Logger LOG = System.getLogger("io.pannier");

  /** Enough to see past this class and a decorator or two. */
  private static final int FRAMES_TO_CALLER = 8;

  /** A load holds its thread, and may wait for a nested one, so a bound could deadlock. */
  private static final Executor THREADS = Executors.newCachedThreadPool(daemons());

  /** For a program that calls get and put itself. Its moment spares the put a hold-off. */
  private static final ThreadLocal<Miss> THREADS_MISS = new ThreadLocal<>();

  /** The lookup is null if the sidecar was away. */
  private record Miss(CacheSettings cache, String key, Lookup<Object> lookup) {}

  private final CacheSettings settings;
  private final Namespace<Object> namespace;
  private final AtomicBoolean hasMissed = new AtomicBoolean();
  private final AtomicReference<Miss> readersMiss = new AtomicReference<>();

  /** It serves one put, in case this object is kept and shared. */
  private final AtomicLong madeAt;

  PannierCache(CacheSettings settings) {
    super(true);
    this.settings = settings;
    namespace = settings.namespace;
    madeAt = new AtomicLong(namespace.moment());
  }

  @Override
  public String getName() {
    return settings.name;
  }

  @Override
  public Object getNativeCache() {
    return namespace;
  }

  @Override
  protected Object lookup(Object key) {
    return read(textOf(key), PannierCache::isCalledByAnnotation);
  }

  @Override
  public <T> T get(Object key, Callable<T> method) {
    return getOrLoad(
        key,
        unused -> {
          try {
            return method.call();
          } catch (Exception error) {
            throw new ValueRetrievalException(key, method, error);
          }
        });
  }

  @Override
  public CompletableFuture<?> retrieve(Object key) {
    String text = textOf(key);
    boolean isAnnotation = isCalledByAnnotation();
    return CompletableFuture.supplyAsync(
        () -> toValueWrapper(read(text, () -> isAnnotation)), THREADS);
  }

  @Override
  public <T> CompletableFuture<T> retrieve(Object key, Supplier<CompletableFuture<T>> method) {
    return CompletableFuture.supplyAsync(
        () -> getOrLoad(key, unused -> method.get().join()), THREADS);
  }

  @Override
  public void put(Object key, Object value) {
    String text = textOf(key);
    Rollbacks.onRollback(() -> evictCopy(text));
    Miss miss = readersMiss.get();
    if (isOf(miss, text) && readersMiss.compareAndSet(miss, null)) {
      if (miss.lookup != null) {
        tolerate(() -> miss.lookup.fill(toStoreValue(value), settings.options));
      }
    } else {
      long moment = isCalledByAnnotation() ? madeAt.getAndSet(0) : 0;
      tolerate(() -> write(text, toStoreValue(value), moment));
    }
  }

  @Override
  public ValueWrapper putIfAbsent(Object key, Object value) {
    var wasAbsent = new AtomicBoolean();
    Object present =
        getOrLoad(
            key,
            unused -> {
              wasAbsent.set(true);
              return value;
            });
    return wasAbsent.get() ? null : toValueWrapper(toStoreValue(present));
  }

  @Override
  public void evict(Object key) {
    tolerate(() -> namespace.invalidate(textOf(key)));
  }

  @Override
  public void clear() {
    tolerate(() -> namespace.invalidate(Invalidation.ofTags(settings.prefix)));
  }

  private Object read(String key, Supplier<Boolean> isAnnotation) {
    Lookup<Object> lookup = null;
    try {
      lookup = namespace.lookup(key);
      if (lookup.value().isPresent()) {
        return lookup.value().get();
      }
    } catch (Unavailable | DeadlineExceeded error) {
      LOG.log(DEBUG, "a read of {0} counts as a miss: {1}", getName(), error.getMessage());
    }
    // If this object is kept and shared, a later miss must not stand in for an earlier one.
    if (!hasMissed.getAndSet(true) && isAnnotation.get()) {
      readersMiss.set(new Miss(settings, key, lookup));
    } else {
      THREADS_MISS.set(lookup == null ? null : new Miss(settings, key, lookup));
    }
    return null;
  }

  @SuppressWarnings("unchecked")
  private <T> T getOrLoad(Object key, Loader<T, RuntimeException> method) {
    Loader<Object, RuntimeException> loader =
        text -> {
          Rollbacks.onRollback(() -> evictCopy(text));
          return toStoreValue(method.load(text));
        };
    Optional<Object> value = namespace.getOrLoad(textOf(key), settings.options, loader);
    return (T) fromStoreValue(value.orElse(null));
  }

  private void write(String key, Object value, long moment) {
    Miss miss = THREADS_MISS.get();
    try {
      if (moment == 0 && isOf(miss, key)) {
        THREADS_MISS.remove();
        miss.lookup.set(value, settings.options);
      } else {
        namespace.set(key, value, settings.options, moment);
      }
    } catch (LimitExceeded | CodecFailure error) {
      // The source has changed all the same, so an old copy must go.
      evictCopy(key);
      throw error;
    }
  }

  private void evictCopy(String key) {
    tolerate(() -> namespace.invalidateCopy(key));
  }

  /** The method has run, and the client keeps any invalidation that the failure calls for. */
  private void tolerate(Runnable change) {
    try {
      change.run();
    } catch (Unavailable | DeadlineExceeded | LimitExceeded error) {
      LOG.log(WARNING, "a change to {0} did not get through: {1}", getName(), error.getMessage());
    }
  }

  private boolean isOf(Miss miss, String key) {
    return miss != null && miss.cache.equals(settings) && miss.key.equals(key);
  }

  private String textOf(Object key) {
    return Keys.of(settings.prefix, key);
  }

  private static boolean isCalledByAnnotation() {
    return StackWalker.getInstance()
        .walk(
            frames ->
                frames
                    .limit(FRAMES_TO_CALLER)
                    .anyMatch(
                        frame ->
                            frame.getClassName().equals(AbstractCacheInvoker.class.getName())));
  }

  private static CustomizableThreadFactory daemons() {
    var factory = new CustomizableThreadFactory("pannier-cache-");
    factory.setDaemon(true);
    return factory;
  }
}
