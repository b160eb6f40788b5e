package io.pannier.spring;

import io.pannier.Codec;
import io.pannier.PannierClient;
import io.pannier.WriteOptions;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.Collection;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.core.serializer.support.SerializationDelegate;
import org.springframework.util.ClassUtils;

/**
 * A stand-in for RedisCacheManager, with all of its caches in one namespace that has no origin.
 *
 * <p>With {@code @Cacheable(sync = true)}, one caller in the whole fleet runs the method. While the
 * sidecar is away, methods run uncached, and evictions are kept and sent later.
 */
public final class PannierCacheManager implements CacheManager {
  private final PannierClient client;
  private final String namespace;
  private final Codec<Object> serialization = serialization(ClassUtils.getDefaultClassLoader());
  private final Map<String, PannierCache.Shared> caches = new ConcurrentHashMap<>();

  /** Uses the namespace "default". */
  public PannierCacheManager(PannierClient client) {
    this(client, "default");
  }

  /** Uses a namespace from the sidecar's settings. */
  public PannierCacheManager(PannierClient client, String namespace) {
    this.client = client;
    this.namespace = namespace;
  }

  /** Gives one cache a TTL of its own, in place of the namespace's. Zero or less means none. */
  public PannierCacheManager withCache(String name, Duration ttl) {
    return withCache(name, ttl, serialization);
  }

  /** Also gives it a codec, in place of Java's serialization. A null TTL is the namespace's. */
  public PannierCacheManager withCache(String name, Duration ttl, Codec<?> codec) {
    caches.put(name, open(name, ttl, codec));
    return this;
  }

  /** Returns a new object each time. {@link PannierCache} says why. */
  @Override
  public Cache getCache(String name) {
    return new PannierCache(
        caches.computeIfAbsent(name, unused -> open(name, null, serialization)));
  }

  @Override
  public Collection<String> getCacheNames() {
    return Set.copyOf(caches.keySet());
  }

  private PannierCache.Shared open(String name, Duration ttl, Codec<?> codec) {
    boolean neverExpires = ttl != null && (ttl.isZero() || ttl.isNegative());
    var options =
        new WriteOptions(Keys.tagsOf(name), neverExpires ? ChronoUnit.FOREVER.getDuration() : ttl);
    var store = client.standIn(namespace, new NullableCodec(codec), options);
    return new PannierCache.Shared(name, store, new ConcurrentHashMap<>());
  }

  /** The application's classes may be out of sight of this library's class loader. */
  private static Codec<Object> serialization(ClassLoader classes) {
    var delegate = new SerializationDelegate(classes);
    return new Codec<>() {
      @Override
      public byte[] encode(Object value) throws Exception {
        byte[] bytes = delegate.serializeToByteArray(value);
        // A value that serializes may still be unreadable, and would then fail every read.
        var unused = decode(bytes);
        return bytes;
      }

      @Override
      public Object decode(byte[] bytes) throws Exception {
        return delegate.deserializeFromByteArray(bytes);
      }
    };
  }
}
