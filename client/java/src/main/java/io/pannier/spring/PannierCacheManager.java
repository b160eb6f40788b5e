package io.pannier.spring;

import io.pannier.Codec;
import io.pannier.PannierClient;
import io.pannier.WriteOptions;
import java.time.Duration;
import java.util.Collection;
import java.util.Map;
import java.util.Objects;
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
  private final Map<String, Settings> ownSettings = new ConcurrentHashMap<>();
  private final Map<String, PannierCache.Shared> caches = new ConcurrentHashMap<>();

  /** They outlast a change of settings, since a cache's meters hold them. */
  private final Map<String, PannierCache.Counts> counts = new ConcurrentHashMap<>();

  private volatile Settings defaults =
      new Settings(null, serialization(ClassUtils.getDefaultClassLoader()));

  /** A null TTL is the namespace's, and a null codec is the default one. */
  private record Settings(Duration ttl, Codec<?> codec) {}

  /** Uses the namespace "default". */
  public PannierCacheManager(PannierClient client) {
    this(client, "default");
  }

  /** Uses a namespace from the sidecar's settings. */
  public PannierCacheManager(PannierClient client, String namespace) {
    this.client = client;
    this.namespace = namespace;
  }

  /**
   * Sets the TTL and the codec of every cache that has none of its own, as {@code cacheDefaults}
   * does. A null TTL is the namespace's, and zero or less means none.
   */
  public PannierCacheManager withDefaults(Duration ttl, Codec<?> codec) {
    defaults = new Settings(ttl, Objects.requireNonNull(codec, "codec"));
    caches.replaceAll((name, unused) -> open(name));
    return this;
  }

  /** Like {@link #withDefaults(Duration, Codec)}, but the default codec stays. */
  public PannierCacheManager withDefaults(Duration ttl) {
    return withDefaults(ttl, defaults.codec);
  }

  /** Gives one cache a TTL of its own, in place of the default. Zero or less means none. */
  public PannierCacheManager withCache(String name, Duration ttl) {
    return withSettings(name, new Settings(ttl, null));
  }

  /** Also gives it a codec, in place of the default. A null TTL is the namespace's. */
  public PannierCacheManager withCache(String name, Duration ttl, Codec<?> codec) {
    return withSettings(name, new Settings(ttl, Objects.requireNonNull(codec, "codec")));
  }

  /** Returns a new object each time. {@link PannierCache} says why. */
  @Override
  public Cache getCache(String name) {
    return new PannierCache(caches.computeIfAbsent(name, this::open));
  }

  @Override
  public Collection<String> getCacheNames() {
    return Set.copyOf(caches.keySet());
  }

  private PannierCacheManager withSettings(String name, Settings settings) {
    ownSettings.put(name, settings);
    caches.put(name, open(name));
    return this;
  }

  private PannierCache.Shared open(String name) {
    Settings settings = ownSettings.getOrDefault(name, defaults);
    Codec<?> codec = settings.codec == null ? defaults.codec : settings.codec;
    boolean neverExpires =
        settings.ttl != null && (settings.ttl.isZero() || settings.ttl.isNegative());
    Duration ttl = neverExpires ? WriteOptions.NO_EXPIRY : settings.ttl;
    var store =
        client.standIn(
            namespace,
            new NullableCodec(codec),
            key -> new WriteOptions(Keys.tagsOf(name, key), ttl));
    return new PannierCache.Shared(
        name,
        store,
        new Misses(namespace),
        new ConcurrentHashMap<>(),
        counts.computeIfAbsent(name, unused -> new PannierCache.Counts()));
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
